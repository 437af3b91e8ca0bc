/* The interface between core and a driver. Core decides what is computed and in what order; a
 * driver only enqueues kernels. docs/porting.md walks through a complete one.
 *
 * A driver NAME is a module libmoe_NAME.so that exports `const moe_driver moe_driver_NAME_v1`. It
 * does not link libmoe.
 *
 * What core promises of every descriptor:
 *  - It has been checked. No tensor in it is empty, and its types are among the device's.
 *  - "Vectors" (operands with a width: in, out, z, rows, logits) are rank 2 with a unit inner
 *    stride and any row stride. Arrays called dense have no gaps. The rest take any strides.
 *  - Addresses are aligned to their element and no further; scratch to MOE_BUFFER_ALIGNMENT.
 *  - The "storage" type is the one that the main vectors share. "Real" is fp64 if that is fp64 and
 *    else fp32. Operands marked "any float" are fp32, 16-bit, or fp64 where real is.
 *
 * What a driver promises:
 *  - It computes in the real type and rounds once, or twice if it adds to a bf16 output. The same
 *    descriptor at the same alignment gives the same bits, whatever optional outputs are asked for.
 *  - It writes only what the descriptor says, reads no row that does not exist, and does not wait.
 *  - A descriptor that `query` accepts runs at any address, in the scratch that it asked for. That
 *    scratch never shrinks as the number of tokens or rows grows. */
#ifndef MOE_DRIVER_H
#define MOE_DRIVER_H

#include "moe.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Parts of descriptors. These never grow. ------------------------------------------------- */

/* Starts every descriptor. Descriptors grow at their end, and each addition has a bit in `extras`:
 * a driver declines a descriptor with a bit that it does not know. */
typedef struct moe_desc {
    uint32_t extras;
    uint32_t flags; /* the context's, and perhaps MOE_SETTLED. A driver ignores those that it does
                       not know */
} moe_desc;

/* The launch before this row GEMM was of the same call, and wrote neither its weights nor its map.
 */
enum { MOE_SETTLED = 1 << 16 };

/* A further moe_place, for the right operand of a row dot: at the row's expert. */
enum { MOE_AT_EXPERT = 3 };

/* Which rows exist, and the expert and slot of each. It takes one of three forms.
 *  - Dense, with no arrays: all `rows` rows belong to expert 0, and row r holds slot r.
 *  - Planned, with offsets: expert e owns rows offsets[e] to offsets[e+1]. Without the two
 *    permutations, row r holds slot r. The arrays may be a caller's own, so before using a value as
 *    an address, clamp offsets to [0,rows] and row_to_slot to [0,rows), and take a slot_to_row
 *    outside [0,rows) as absent. offsets[0] need not be 0: rows before it do not exist either.
 *  - By ids (MOE_EXTRA_IDS; only a forward row GEMM, which may then ask for no scratch): slot s
 *    belongs to expert ids[s], and is skipped if that is outside [0,experts). Its row is
 *    slot_to_row[s] if that array is given, and else s. */
typedef struct moe_row_map {
    int64_t rows; /* the number of slots, T*k, which bounds the number of rows */
    int32_t experts;
    int32_t top_k;
    moe_tensor offsets;     /* dense int32 [E+1] */
    moe_tensor row_to_slot; /* dense int32 [rows] */
    moe_tensor slot_to_row; /* dense int32 [rows] */
    moe_tensor ids;         /* int32 or int64 [T,k] */
} moe_row_map;

/* moe_activation with its defaults filled in. `limit` is infinite if there is none. */
typedef struct moe_act {
    moe_function function;
    moe_gating gating;
    double alpha;
    double limit;
    double up_offset;
} moe_act;

/* What multiplies the codes of a quantised weight: element [e,out,in], as moe_projection has it, is
 * its code times scales[e, out / block_out, in / block_in]. */
typedef struct moe_scaling {
    moe_tensor scales; /* absent if they lie among the codes */
    int32_t block_out;
    int32_t block_in;
    int32_t is_transposed; /* the descriptor has the weight as [E,in,out] */
    int32_t reserved;
} moe_scaling;

/* The rest of a quantised weight, to be read only under MOE_EXTRA_ENCODING. A driver declines a
 * format that it does not know. Without that bit a weight is MXFP4 if it is MOE_E2M1, and else FP8
 * with fp32 scales, and two joined weights have the same format and blocks. */
typedef struct moe_encoding {
    moe_format format; /* never MOE_FORMAT_DEFAULT */
    int32_t reserved;
    moe_tensor zero_points;  /* optional, shaped as the scales */
    moe_tensor tensor_scale; /* optional fp32 [E] */
} moe_encoding;

/* ---- The two GEMMs --------------------------------------------------------------------------- */

/* A GEMM with none of these bits is plain: a dense or planned map, and every operand at its row. */
enum {
    MOE_EXTRA_PLACES = 1 << 0,      /* an operand lies at a slot or a token */
    MOE_EXTRA_BIAS = 1 << 1,        /* bias, bias2 or both */
    MOE_EXTRA_ADDEND = 1 << 2,      /* addend */
    MOE_EXTRA_SCALE = 1 << 3,       /* scale */
    MOE_EXTRA_JOIN_OUT = 1 << 4,    /* the weight is [weight; weight2], joined along N */
    MOE_EXTRA_JOIN_IN = 1 << 5,     /* the weight is [weight, weight2], joined along K */
    MOE_EXTRA_ACTIVATION = 1 << 6,  /* the activation epilogue */
    MOE_EXTRA_GRADIENT = 1 << 7,    /* the gradient epilogue */
    MOE_EXTRA_IDS = 1 << 8,         /* a map by ids, of at most MOE_MAX_IDS slots */
    MOE_EXTRA_QUANTIZED = 1 << 9,   /* the weights are codes; if declined, core calls `widen` */
    MOE_EXTRA_NORMALIZED = 1 << 10, /* beside fp16, a_scale or factors: see moe_normalize_desc */
    MOE_EXTRA_ENCODING = 1 << 11,   /* of a quantised weight, in `widen` too: see moe_encoding */
    MOE_EXTRA_FP8 = 1 << 12,        /* FP8 arithmetic: see in_scales */
    MOE_EXTRA_ADAPTER = 1 << 13     /* low_in and low_weight */
};

/* Under FP8 arithmetic, this many neighbouring elements of a vector share a scale. */
#define MOE_FP8_RUN 128

#define MOE_MAX_IDS 256

/* For each row r of expert e, holding slot s:  v = weight[e] * in + bias[e] + addend[r],  with
 * w = scale[s], or 1. Then one of three epilogues:
 *  - none:       out = w * v.
 *  - activation: z[r] = v rounded to the storage type, if z is given; out = act(that z). No scale.
 *  - gradient:   as moe_activation_grad_desc with out for d_z, and v, perhaps rounded, for d_a.
 * Places that belong to no row are left alone, but for d_scale. Under MOE_BATCH_INVARIANT the order
 * of each sum may depend on widths and types, never on the rows, their counts or addresses. */
typedef struct moe_row_gemm_desc {
    moe_desc head;
    moe_row_map map;
    moe_place in_at;
    moe_place out_at;   /* row or slot; row under an epilogue */
    moe_tensor in;      /* vectors of K, the storage type */
    moe_tensor weight;  /* [E,N,K]; the storage type, or 16-bit beside fp32 (may be declined) */
    moe_tensor weight2; /* the same shape and type, with its own strides; then N or K is doubled */
    moe_tensor bias;    /* [E,N] of `weight`, any float */
    moe_tensor bias2;   /* [E,N] of `weight2` under MOE_EXTRA_JOIN_OUT, any float */
    moe_tensor addend;  /* vectors of N, the storage type */
    moe_tensor scale;   /* [T,k], any float */
    moe_tensor out;     /* vectors; the storage type, or the real type if there is no epilogue */
    moe_act act;
    moe_tensor z;         /* vectors at rows, the storage type */
    moe_tensor scaled_a;  /* gradient epilogue */
    moe_tensor d_scale;   /* gradient epilogue */
    moe_scaling scaling;  /* of a quantised `weight` */
    moe_scaling scaling2; /* of `weight2` */
    moe_tensor
        a_scale; /* gradient epilogue: dense fp32 [T,k], which scaled_a takes in place of `scale` */
    /* The shape of a MOE_U8 weight counts values here, and its strides bytes. */
    moe_encoding encoding;
    moe_encoding encoding2;
    /* Under MOE_EXTRA_FP8 the weights are FP8 or MXFP4, and are multiplied with `in` as FP8. With m
     * the largest magnitude in a run, or 2^-100 if that is more, a code is x * (448 / m) rounded to
     * E4M3, and the run's scale is m / 448. Under the activation epilogue, the driver quantises
     * `in`, and `out` is codes with out_scales. Otherwise `in` is codes with in_scales. Both are
     * dense fp32 [rows,runs]. The weights and the codes start on 16 bytes. */
    moe_tensor in_scales;
    moe_tensor out_scales;
    /* Under MOE_EXTRA_ADAPTER, v also has low_weight[e] * low_in[r], as further terms of the same
     * sum. Both are of the storage type. It never comes with a join, ids or an addend. */
    moe_tensor low_in;     /* vectors at rows, of the adapter's rank R */
    moe_tensor low_weight; /* [E,N,R] */
} moe_row_gemm_desc;

/* out[e] (+)= the sum over expert e's rows of left (x) right. An expert with no rows gives zeros.
 */
typedef struct moe_reduce_gemm_desc {
    moe_desc head;
    moe_row_map map;
    moe_place left_at;
    moe_place right_at;
    int32_t accumulate;
    int32_t reserved;
    moe_tensor left;  /* vectors of M, the storage type */
    moe_tensor right; /* vectors of N, the storage type */
    moe_tensor out;   /* [E,M,N]; the storage type, real, or 16-bit beside fp32 (may be declined) */
    moe_tensor
        factors; /* dense fp32 [E]: multiplies each expert's sum, before it is added or rounded */
} moe_reduce_gemm_desc;

/* ---- Routing and the losses. Storage is the logits' type. ------------------------------------ */

/* Forward writes ids and weights. Backward reads ids and d_weights, and writes d_logits. */
typedef struct moe_route_desc {
    moe_desc head;
    moe_score score;
    moe_weighting weighting;
    moe_order order;
    int32_t groups; /* 1 if there are none; else more than keep_groups */
    int32_t keep_groups;
    moe_group_score group_score;
    double scale;
    moe_tensor logits;      /* vectors [T,E] */
    moe_tensor bias;        /* optional, dense fp32 [E] */
    moe_tensor given_ids;   /* optional [T,k]; k is then not limited */
    moe_tensor live_tokens; /* optional int32 [1] */
    moe_tensor ids;         /* int32 or int64 [T,k]; -1 if absent or not live */
    moe_tensor weights;     /* [T,k], any float */
    moe_tensor d_weights;   /* [T,k], any float */
    moe_tensor addend;      /* optional vectors [T,E], any float: added to live tokens' d_logits */
    moe_tensor d_logits;    /* vectors [T,E], any float */
} moe_route_desc;

/* Forward writes the losses that are present. Backward reads those as the losses' gradients, and
 * writes d_logits. */
typedef struct moe_losses_desc {
    moe_desc head;
    moe_score score;
    int32_t top_k;
    moe_tensor logits;       /* vectors [T,E] */
    moe_tensor counts;       /* dense int32 [E], given with balance_loss */
    moe_tensor live_tokens;  /* optional int32 [1] */
    moe_tensor balance_loss; /* optional [1], any float */
    moe_tensor z_loss;       /* optional [1], any float */
    moe_tensor d_logits;     /* vectors [T,E], any float */
} moe_losses_desc;

typedef struct moe_bias_desc {
    moe_desc head;
    double rate;
    moe_tensor counts; /* dense int32 or int64 [E] */
    moe_tensor bias;   /* dense fp32 [E] */
} moe_bias_desc;

/* ---- The plan and its tables. Outputs are dense int32, the same bits on every driver. -------- */

typedef struct moe_plan_desc {
    moe_desc head;
    int32_t experts;
    int32_t capacity; /* 0 if nothing is dropped */
    moe_keep keep;
    int32_t padded;
    moe_tensor ids;     /* int32 or int64 [T,k] */
    moe_tensor weights; /* [T,k] of any float type, ranked as logits are; only if keep needs it */
    moe_tensor expert_map;  /* optional, dense int32; a value outside [0,E) is absent too */
    moe_tensor live_tokens; /* optional int32 [1] */
    moe_tensor counts;      /* optional [E] */
    moe_tensor demand;      /* optional [E]: the counts before dropping */
    moe_tensor dropped;     /* optional [1] */
    moe_tensor offsets;     /* [E+1] */
    moe_tensor row_to_slot; /* [T*k], or [E*capacity] if padded */
    moe_tensor slot_to_row; /* [T*k] */
} moe_plan_desc;

/* See moe_tiles_args. The map is planned; the tables are dense. */
typedef struct moe_tiles_desc {
    moe_desc head;
    moe_row_map map;
    int64_t block;
    moe_tensor token_offs_pad;
    moe_tensor block_pid_map;
} moe_tiles_desc;

/* See moe_blocks_args. The map is planned, with row_to_slot. */
typedef struct moe_blocks_desc {
    moe_desc head;
    moe_row_map map;
    int64_t block;
    moe_tensor sorted_token_ids;
    moe_tensor expert_ids;
    moe_tensor num_tokens_post_padded;
} moe_blocks_desc;

/* ---- Row kernels ----------------------------------------------------------------------------- */

/* For each row: out = scale[s] * (in + bias[e] + addend[r]); other places are left alone. Each
 * operand is any float, and real is fp64 if `in` is. `addend` may be the very same as `out`. */
typedef struct moe_gather_desc {
    moe_desc head;
    moe_row_map map;
    moe_place in_at;
    moe_place out_at; /* row or slot */
    moe_tensor in;
    moe_tensor bias;   /* optional [E,N] */
    moe_tensor addend; /* optional */
    moe_tensor scale;  /* optional [T,k] */
    moe_tensor out;
} moe_gather_desc;

/* rows[r] = x[row_to_slot[r] / top_k], bit for bit, or zeros if that is not one of x's tokens. */
typedef struct moe_dispatch_desc {
    moe_desc head;
    int64_t top_k;
    moe_tensor row_to_slot; /* dense int32 [R] */
    moe_tensor x;           /* vectors [T,H] */
    moe_tensor rows;        /* vectors [R,H] */
} moe_dispatch_desc;

/* y[t] = the sum over ascending j of weights[t,j] * rows[index[t,j]], then plus addend[t]. A slot
 * is skipped if its weight is zero or its index is outside [0,limit). Tokens past the live count
 * read nothing and give zeros. */
typedef struct moe_combine_desc {
    moe_desc head;
    int64_t limit;
    int32_t by_slot; /* an unskipped slot s takes rows[s]: the index only tells which are present */
    int32_t reserved;
    moe_tensor rows;        /* vectors, the storage type */
    moe_tensor index;       /* int32 or int64 [T,k] */
    moe_tensor weights;     /* optional [T,k], any float */
    moe_tensor addend;      /* optional vectors [T,H], the storage type */
    moe_tensor live_tokens; /* optional int32 [1] */
    moe_tensor y;           /* vectors [T,H], the storage type */
} moe_combine_desc;

/* Combine's backward. Every element of each output that is present is written. */
typedef struct moe_combine_grad_desc {
    moe_desc head;
    int32_t distinct; /* see moe_combine_args */
    int32_t reserved;
    moe_tensor rows;      /* vectors [R,H] */
    moe_tensor index;     /* int32 or int64 [T,k] */
    moe_tensor weights;   /* optional [T,k], any float */
    moe_tensor d_y;       /* vectors [T,H] */
    moe_tensor d_rows;    /* optional vectors [R,H] */
    moe_tensor d_weights; /* optional [T,k], any float */
    moe_tensor product;   /* optional [T,k,H] with a unit inner stride: see moe_product_args */
} moe_combine_grad_desc;

/* For every slot s: out[s] = <left, right> + addend[s] if it has a row, and else 0. */
typedef struct moe_row_dot_desc {
    moe_desc head;
    moe_row_map map;
    moe_place left_at;
    moe_place right_at;
    moe_tensor left;   /* vectors, the storage type */
    moe_tensor right;  /* likewise; at MOE_AT_EXPERT it is [E,N], any float and any strides */
    moe_tensor addend; /* optional [T,k], real */
    moe_tensor out;    /* [T,k], any float */
} moe_row_dot_desc;

/* out[e] (+)= the sum over expert e's rows of scale[s] * in: a bias's gradient. */
typedef struct moe_column_sum_desc {
    moe_desc head;
    moe_row_map map;
    moe_place in_at;
    int32_t accumulate;
    moe_tensor in;    /* vectors of N, the storage type */
    moe_tensor scale; /* optional [T,k], any float */
    moe_tensor out;   /* [E,N], any float */
} moe_column_sum_desc;

/* For each row: a[r] = act(z[r]). Both are vectors of the storage type. */
typedef struct moe_activation_desc {
    moe_desc head;
    moe_row_map map;
    moe_act act;
    moe_tensor z;
    moe_tensor a;
} moe_activation_desc;

/* For each row, with w = scale[s] or 1, the outputs that are present. */
typedef struct moe_activation_grad_desc {
    moe_desc head;
    moe_row_map map;
    moe_act act;
    moe_tensor z;        /* vectors at rows, the storage type, as are the next three */
    moe_tensor d_a;      /* unweighted */
    moe_tensor d_z;      /* optional: z's gradient, given w * d_a */
    moe_tensor scaled_a; /* optional: w * act(z) */
    moe_tensor scale;    /* optional [T,k], any float */
    moe_tensor d_scale; /* optional [T,k], any float: <d_a, act(z)>, and 0 for a slot with no row */
} moe_activation_grad_desc;

/* Sets `out`, of any type, to `value`. With a planned map, `out` is vectors at `at`, and only the
 * places that belong to no row are set. Otherwise it has rank 3 and any strides. */
typedef struct moe_fill_desc {
    moe_desc head;
    moe_row_map map;
    moe_place at;  /* row or slot */
    int32_t value; /* zero, unless `out` holds integers */
    moe_tensor out;
} moe_fill_desc;

/* Dequantises: out = the values of a weight, made in fp32 and then rounded. An expert that has no
 * rows may be left out. */
typedef struct moe_widen_desc {
    moe_desc head;
    moe_row_map map;
    moe_tensor weight; /* [E,out,in], or MOE_U8 [E,out,bytes], with a unit inner stride */
    moe_scaling scaling;
    moe_tensor out; /* dense [E,out,in]; 16-bit, or fp32 on a CPU */
    moe_encoding encoding;
} moe_widen_desc;

/* Where slots go under expert parallelism. An id outside [0,E) is on no rank.
 *  - Without row_to_slot, `out` is [T,k]: each slot's rank, or -1 if it has none or if an earlier
 *    slot of its token has the same.
 *  - With it, `out` is [R,k]. For row r, which holds slot s or -1: the number of each of that
 *    token's experts that is on s's rank, and -1 for the rest. */
typedef struct moe_homes_desc {
    moe_desc head;
    moe_tensor ids;         /* int32 or int64 [T,k] */
    moe_tensor homes;       /* dense int32 [E,2]: each expert's rank, and its number there */
    moe_tensor row_to_slot; /* optional, dense int32 [R] */
    moe_tensor out;         /* dense int32 */
} moe_homes_desc;

/* Writes scale[s] as factors[e] * normalized[s], for each row's slot s and expert e. The factor is
 * the least power of two, from 2^-126 to 2^127, that is no smaller than the magnitude of any finite
 * scale of that expert. A vector times its normalized scale then stays within fp16's range. */
typedef struct moe_normalize_desc {
    moe_desc head;
    moe_row_map map;
    moe_tensor scale;      /* [T,k], fp32 or 16-bit */
    moe_tensor normalized; /* dense fp32 [T,k] */
    moe_tensor factors;    /* dense fp32 [E] */
} moe_normalize_desc;

/* ---- The vtable ------------------------------------------------------------------------------ */

/* Names a kernel slot, and so the type of its descriptor, to `query`. */
typedef int32_t moe_op;
enum {
    MOE_OP_ROW_GEMM = 0,
    MOE_OP_REDUCE_GEMM = 1,
    MOE_OP_ROUTE = 2,
    MOE_OP_ROUTE_GRAD = 3,
    MOE_OP_LOSSES = 4,
    MOE_OP_LOSSES_GRAD = 5,
    MOE_OP_BIAS = 6,
    MOE_OP_PLAN = 7,
    MOE_OP_TILES = 8,
    MOE_OP_BLOCKS = 9,
    MOE_OP_GATHER = 10,
    MOE_OP_DISPATCH = 11,
    MOE_OP_COMBINE = 12,
    MOE_OP_COMBINE_GRAD = 13,
    MOE_OP_ROW_DOT = 14,
    MOE_OP_COLUMN_SUM = 15,
    MOE_OP_ACTIVATION = 16,
    MOE_OP_ACTIVATION_GRAD = 17,
    MOE_OP_FILL = 18,
    MOE_OP_WIDEN = 19,
    MOE_OP_HOMES = 20,
    MOE_OP_NORMALIZE = 21
};

/* A slot that fails says why here. */
typedef struct moe_message {
    char text[512];
} moe_message;

typedef struct moe_answer {
    const char *kernel; /* a static string: tier and kernel, as in "sm90/row_gemm" */
    int64_t scratch_bytes;
} moe_answer;

typedef struct moe_launch {
    void *device; /* what `open` made */
    void *stream;
    moe_buffer scratch;
    moe_message *why;
    const char *kernel; /* query's answer; a driver that takes another kernel puts its name here */
    int32_t threads;    /* the context's */
    int32_t reserved;
    moe_run_threads *run_threads; /* likewise; for the built-in CPU driver, as 0.1.0 lacks both */
    void *run_threads_user;
    int64_t multiprocessors; /* if positive, the most that a persistent kernel should hold */
} moe_launch;

typedef struct moe_open_args {
    int32_t index;
    int32_t log;           /* MOE_LOG is set: the driver may print to stderr */
    const char *tier;      /* one of the device's tiers: use it and those after it */
    void *native_context;  /* see moe_device_options */
    moe_device_info *info; /* as described; a driver that gives up a tier takes it out of `tiers` */
} moe_open_args;

enum { MOE_DRIVER_ADDRESSES = 1 /* memory handles are addresses in one space, not opaque */ };

/* Slots are called from any thread. Everything down to reduce_gemm is required, though the GEMMs
 * need accept only plain descriptors. Core runs any later kernel that is null, or that `query`
 * declines, on the CPU driver through copies. The struct grows at its end. */
typedef struct moe_driver {
    uint64_t size;
    const char *name;
    uint64_t flags;

    /* `count` fails, with the reason, if there is no device. `describe` fills all but size, index
     * and backend, and lists every tier that the device can run. native_context may be null. */
    moe_status (*count)(void *native_context, int32_t *devices, moe_message *why);
    moe_status (*describe)(void *native_context, int32_t index, moe_device_info *info,
                           moe_message *why);
    moe_status (*open)(const moe_open_args *args, void **device, moe_message *why);
    void (*close)(void *device);

    /* As in moe.h; `bytes` is positive. Memory is aligned to MOE_BUFFER_ALIGNMENT. */
    moe_status (*allocate)(void *device, int64_t bytes, void **memory, moe_message *why);
    void (*free)(void *device, void *memory);
    moe_status (*upload)(moe_launch *launch, void *memory, int64_t offset, const void *host,
                         int64_t bytes);
    moe_status (*download)(moe_launch *launch, void *host, void *memory, int64_t offset,
                           int64_t bytes);
    moe_status (*synchronize)(moe_launch *launch);

    /* Nonzero if the slot for `op` runs this descriptor. It has no side effects, and ignores every
     * tensor's memory and offset. */
    int32_t (*query)(void *device, moe_op op, const moe_desc *desc, moe_answer *answer);
    moe_status (*row_gemm)(moe_launch *launch, const moe_row_gemm_desc *desc);
    moe_status (*reduce_gemm)(moe_launch *launch, const moe_reduce_gemm_desc *desc);

    /* Zero if the device certainly cannot use these bytes. Null means that it cannot tell. */
    int32_t (*can_address)(void *device, void *memory, int64_t offset, int64_t bytes);

    moe_status (*route)(moe_launch *launch, const moe_route_desc *desc);
    moe_status (*route_grad)(moe_launch *launch, const moe_route_desc *desc);
    moe_status (*losses)(moe_launch *launch, const moe_losses_desc *desc);
    moe_status (*losses_grad)(moe_launch *launch, const moe_losses_desc *desc);
    moe_status (*bias)(moe_launch *launch, const moe_bias_desc *desc);
    moe_status (*plan)(moe_launch *launch, const moe_plan_desc *desc);
    moe_status (*tiles)(moe_launch *launch, const moe_tiles_desc *desc);
    moe_status (*blocks)(moe_launch *launch, const moe_blocks_desc *desc);
    moe_status (*gather)(moe_launch *launch, const moe_gather_desc *desc);
    moe_status (*dispatch)(moe_launch *launch, const moe_dispatch_desc *desc);
    moe_status (*combine)(moe_launch *launch, const moe_combine_desc *desc);
    moe_status (*combine_grad)(moe_launch *launch, const moe_combine_grad_desc *desc);
    moe_status (*row_dot)(moe_launch *launch, const moe_row_dot_desc *desc);
    moe_status (*column_sum)(moe_launch *launch, const moe_column_sum_desc *desc);
    moe_status (*activation)(moe_launch *launch, const moe_activation_desc *desc);
    moe_status (*activation_grad)(moe_launch *launch, const moe_activation_grad_desc *desc);
    moe_status (*fill)(moe_launch *launch, const moe_fill_desc *desc);
    moe_status (*widen)(moe_launch *launch, const moe_widen_desc *desc);
    moe_status (*homes)(moe_launch *launch, const moe_homes_desc *desc);
    moe_status (*normalize)(moe_launch *launch, const moe_normalize_desc *desc);
} moe_driver;

/* Makes a driver that is linked into the program known by its name. It must outlive its devices. */
MOE_API moe_status moe_driver_register(const moe_driver *driver);

#ifdef __cplusplus
}
#endif
#endif
