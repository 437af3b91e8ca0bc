/* libmoe: Mixture-of-Experts kernels, forward and backward.
 *
 * Shapes use T tokens, E experts, k choices a token, model width H and expert width I. A *slot* is
 * a token's j-th choice, s = t*k + j. A *row* is a position in the order sorted by expert. The
 * maths is in docs/semantics.md.
 *
 * Rules for every call:
 *  - A struct with a `size` field only ever grows at its end. Set `size` to its sizeof and leave
 *    what you do not need zero: zero is always the default, or "absent".
 *  - The caller owns all memory, and nothing is remembered between calls.
 *  - A compute call enqueues kernels on the context's stream and returns. It never allocates device
 *    memory, waits, or reads device data on the host. On the CPU it returns when it is done.
 *  - Everything is checked before the first launch, so a refused call has written nothing.
 *  - An output may not overlap any other operand.
 *  - Any thread may call at any time, with its own workspace. */
#ifndef MOE_MOE_H
#define MOE_MOE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#if defined(__GNUC__)
#define MOE_API __attribute__((visibility("default")))
#else
#define MOE_API
#endif

#define MOE_VERSION_MAJOR 0
#define MOE_VERSION_MINOR 1
#define MOE_VERSION_PATCH 0

/* ---- Status ---------------------------------------------------------------------------------- */

typedef int32_t moe_status;
enum {
    MOE_OK = 0,
    MOE_ERROR_INVALID = 1,     /* a bad argument, a short workspace included */
    MOE_ERROR_UNSUPPORTED = 2, /* valid, but this device cannot do it */
    MOE_ERROR_UNAVAILABLE = 3, /* no such backend or device here */
    MOE_ERROR_MEMORY = 4,      /* an allocation failed */
    MOE_ERROR_DEVICE = 5       /* the device's runtime reported a failure */
};

/* Why this thread's last failed call failed. Valid until its next call into the library. */
MOE_API const char *moe_error_get(void);

/* The version of the library that is running, as "major.minor.patch". */
MOE_API const char *moe_version_get(void);

/* ---- Tensors --------------------------------------------------------------------------------- */

typedef int32_t moe_dtype;
enum { MOE_F32 = 1, MOE_F64 = 2, MOE_F16 = 3, MOE_BF16 = 4, MOE_I32 = 5, MOE_I64 = 6 };

#define MOE_MAX_RANK 4

/* A view of device memory. Dtype 0 means absent; an empty tensor may have a null handle.
 * Activations and logits need a unit inner stride, and the plan's arrays must be dense. Weights,
 * biases, ids and routing weights take any strides. No stride may be negative. */
typedef struct moe_tensor {
    void *memory;   /* a pointer, or a cl_mem under OpenCL */
    int64_t offset; /* of the first element, in bytes */
    moe_dtype dtype;
    int32_t rank;
    int64_t shape[MOE_MAX_RANK];
    int64_t stride[MOE_MAX_RANK]; /* in elements */
} moe_tensor;

static inline moe_tensor moe_tensor_1d(void *memory, moe_dtype dtype, int64_t a)
{
    const moe_tensor tensor = {memory, 0, dtype, 1, {a, 0, 0, 0}, {1, 0, 0, 0}};
    return tensor;
}

static inline moe_tensor moe_tensor_2d(void *memory, moe_dtype dtype, int64_t a, int64_t b)
{
    const moe_tensor tensor = {memory, 0, dtype, 2, {a, b, 0, 0}, {b, 1, 0, 0}};
    return tensor;
}

static inline moe_tensor moe_tensor_3d(void *memory, moe_dtype dtype, int64_t a, int64_t b,
                                       int64_t c)
{
    const moe_tensor tensor = {memory, 0, dtype, 3, {a, b, c, 0}, {b * c, c, 1, 0}};
    return tensor;
}

/* The same memory with its last two dimensions exchanged: how [E,in,out] weights are passed. */
static inline moe_tensor moe_tensor_transpose(moe_tensor tensor)
{
    moe_tensor result = tensor;
    if (tensor.rank >= 2 && tensor.rank <= MOE_MAX_RANK) {
        const int last = tensor.rank - 1;
        result.shape[last] = tensor.shape[last - 1];
        result.shape[last - 1] = tensor.shape[last];
        result.stride[last] = tensor.stride[last - 1];
        result.stride[last - 1] = tensor.stride[last];
    }
    return result;
}

#define MOE_BUFFER_ALIGNMENT 256

/* Untyped device memory, aligned to MOE_BUFFER_ALIGNMENT. It needs no zeroing. Zero bytes means
 * absent. */
typedef struct moe_buffer {
    void *memory;
    int64_t offset;
    int64_t bytes;
} moe_buffer;

/* ---- Devices --------------------------------------------------------------------------------- */

typedef struct moe_device moe_device;

typedef struct moe_backend_info {
    uint64_t size;
    int64_t devices;  /* opened as "name:0", "name:1" and so on */
    char name[32];    /* "cpu", "cuda", ... */
    char reason[512]; /* why there are no devices, if there are none */
} moe_backend_info;

typedef struct moe_device_info {
    uint64_t size;
    int64_t memory_bytes;
    uint64_t dtypes; /* bit d is set if the device computes in dtype d */
    int32_t index;   /* within its backend */
    int32_t is_gpu;
    int32_t compute_units; /* multiprocessors, or threads on a CPU */
    int32_t warp_width;    /* 0 where there are no warps */
    char backend[32];
    char name[128];
    char tiers[128]; /* the kernel tiers in use, best first, comma-separated */
} moe_device_info;

/* How much work is fused into the GEMMs. Less is slower: it is for testing drivers. */
typedef int32_t moe_fusion;
enum { MOE_FUSE_ALL = 0, MOE_FUSE_NO_EPILOGUE = 1, MOE_FUSE_NOTHING = 2 };

typedef struct moe_device_options {
    uint64_t size;
    const char *tier;     /* the best kernel tier to use; default: MOE_KERNELS, else the best */
    void *native_context; /* OpenCL: a cl_context to adopt; the index then counts its devices */
    moe_fusion fusion;
    int32_t reserved;
} moe_device_options;

/* The backends: the built-in names, then any other driver found or registered. Describing one
 * loads it; one that does not load is described with no devices and a reason. */
MOE_API int32_t moe_backend_count(void);
MOE_API moe_status moe_backend_describe(int32_t index, moe_backend_info *info);

/* Opens `name` ("cuda", "cuda:1"). NULL means MOE_BACKEND, else the best device present. A named
 * backend that cannot open is an error, never a fall back. `options` may be NULL. */
MOE_API moe_status moe_device_open(const char *name, const moe_device_options *options,
                                   moe_device **device);
MOE_API void moe_device_close(moe_device *device);
MOE_API moe_status moe_device_describe(const moe_device *device, moe_device_info *info);

/* Waits for the work on `stream`, and reports a failure in it. */
MOE_API moe_status moe_device_synchronize(moe_device *device, void *stream);

/* For programs with no vendor header; memory from the vendor's own allocator works as well. The
 * copies are ordered on `stream` and return when they are done. */
MOE_API moe_status moe_memory_allocate(moe_device *device, int64_t bytes, void **memory);
MOE_API void moe_memory_free(moe_device *device, void *memory);
MOE_API moe_status moe_memory_upload(moe_device *device, void *stream, void *memory, int64_t offset,
                                     const void *host, int64_t bytes);
MOE_API moe_status moe_memory_download(moe_device *device, void *stream, void *host, void *memory,
                                       int64_t offset, int64_t bytes);

/* ---- The context of a compute call ----------------------------------------------------------- */

/* What calls need. The workspace for T tokens serves every smaller T; `saved` is exactly a + b*T.
 */
typedef struct moe_sizes {
    int64_t workspace;
    int64_t saved;
} moe_sizes;

enum {
    MOE_BATCH_INVARIANT = 1, /* a token's output has the same bits alone or in any batch */
    MOE_ALLOW_TF32 = 2       /* fp32 products may be less exact, down to TF32's 11 bits */
};

typedef struct moe_context {
    uint64_t size;
    moe_device *device;
    void *stream; /* cudaStream_t, hipStream_t or cl_command_queue; NULL is the default one */
    moe_buffer workspace;
    /* If set, the call only checks its shapes and raises these sizes to what it needs. Handles may
     * then be null. A forward call's answer holds with and without `saved`. */
    moe_sizes *measure;
    uint32_t flags;
    int32_t threads; /* on the CPU; default: OpenMP's count */
    /* If set, called after each kernel is enqueued, with the step it serves and its name. */
    void (*trace)(void *user, const char *step, const char *kernel);
    void *trace_user;
} moe_context;

/* ---- Routing --------------------------------------------------------------------------------- */

typedef int32_t moe_score;
enum {
    MOE_SCORE_SOFTMAX = 0,
    MOE_SCORE_SIGMOID = 1,
    MOE_SCORE_SQRT_SOFTPLUS = 2,
    MOE_SCORE_IDENTITY = 3
};

typedef int32_t moe_weighting;
enum { MOE_WEIGHTS_RENORMALIZED = 0, MOE_WEIGHTS_AS_SCORED = 1 };

typedef int32_t moe_order;
enum { MOE_ORDER_SCORE = 0, MOE_ORDER_ID = 1 };

typedef int32_t moe_group_score;
enum { MOE_GROUP_TOP2 = 0, MOE_GROUP_MAX = 1 };

typedef struct moe_routing {
    uint64_t size;
    int32_t top_k; /* at most min(E, 1024), unless ids are given */
    moe_score score;
    moe_weighting weighting;
    moe_order order;
    int32_t groups;      /* equal runs of experts; default 1 */
    int32_t keep_groups; /* how many of them may supply choices; default 1 */
    moe_group_score group_score;
    int32_t reserved;
    double scale;         /* multiplies the weights; not zero; default 1 */
    moe_tensor bias;      /* optional fp32 [E]: sways the choice, never the weight */
    moe_tensor given_ids; /* optional [T,k]: take these choices; an id outside [0,E) is absent */
} moe_routing;

typedef struct moe_route_args {
    uint64_t size;
    const moe_routing *routing;
    moe_tensor logits;      /* [T,E] */
    moe_tensor live_tokens; /* optional int32 [1]: later tokens are never read */
    moe_tensor ids;         /* out [T,k], int32 or int64, -1 if absent; backward reads it */
    moe_tensor weights;     /* out [T,k], fp32 or the logits' type; backward ignores it */
} moe_route_args;

typedef struct moe_route_grads {
    uint64_t size;
    moe_tensor d_weights; /* [T,k] */
    moe_tensor d_logits;  /* out [T,E] */
} moe_route_grads;

MOE_API moe_status moe_route_forward(const moe_context *context, const moe_route_args *args);
MOE_API moe_status moe_route_backward(const moe_context *context, const moe_route_args *args,
                                      const moe_route_grads *grads);

/* ---- Load balancing -------------------------------------------------------------------------- */

typedef struct moe_losses_args {
    uint64_t size;
    int32_t top_k; /* for the balance loss */
    moe_score score;
    moe_tensor logits;       /* [T,E] */
    moe_tensor counts;       /* int32 [E], before any dropping; for the balance loss */
    moe_tensor live_tokens;  /* optional int32 [1] */
    moe_tensor balance_loss; /* optional out [1], fp32 (fp64 for fp64); backward ignores it */
    moe_tensor z_loss;       /* optional out [1], likewise */
} moe_losses_args;

typedef struct moe_losses_grads {
    uint64_t size;
    moe_tensor d_balance_loss; /* optional [1] */
    moe_tensor d_z_loss;       /* optional [1] */
    moe_tensor d_logits;       /* out [T,E] */
} moe_losses_grads;

MOE_API moe_status moe_losses_forward(const moe_context *context, const moe_losses_args *args);
MOE_API moe_status moe_losses_backward(const moe_context *context, const moe_losses_args *args,
                                       const moe_losses_grads *grads);

typedef struct moe_bias_args {
    uint64_t size;
    double rate;
    moe_tensor counts; /* int32 or int64 [E] */
    moe_tensor bias;   /* fp32 [E], updated: bias += rate * sign(mean(counts) - counts) */
} moe_bias_args;

MOE_API moe_status moe_bias_update(const moe_context *context, const moe_bias_args *args);

/* ---- The plan -------------------------------------------------------------------------------- */

/* The stable sort of slots by expert, as dense int32 arrays. A call needs only the arrays that it
 * uses, so a GEMM from rows to rows takes a plan of nothing but your own offsets. Arrays that are
 * not such a sort give unspecified values, but never an access out of bounds. */
typedef struct moe_plan {
    uint64_t size;
    int32_t padded; /* expert e's rows start at e*C, and row_to_slot is [E*C]; not for GEMMs */
    int32_t reserved;
    moe_tensor counts;      /* [E]; optional */
    moe_tensor offsets;     /* [E+1]: the exclusive running sum of counts */
    moe_tensor row_to_slot; /* [T*k]; -1 where there is no row */
    moe_tensor slot_to_row; /* [T,k]; -1 for an absent or dropped slot */
} moe_plan;

/* Which slots an over-full expert keeps. */
typedef int32_t moe_keep;
enum { MOE_KEEP_LOWEST_SLOT = 0, MOE_KEEP_FIRST_CHOICES = 1, MOE_KEEP_LARGEST_WEIGHT = 2 };

typedef struct moe_capacity {
    uint64_t size;
    int32_t rows; /* C, at least 1 */
    moe_keep keep;
    moe_tensor dropped; /* optional out, int32 [1]: how many slots were dropped */
} moe_capacity;

typedef struct moe_plan_args {
    uint64_t size;
    const moe_plan *plan;         /* out; its offsets give E, at most 65535 */
    const moe_capacity *capacity; /* optional; by default nothing is dropped */
    moe_tensor ids;               /* [T,k], int32 or int64; an id outside [0,E) is absent */
    moe_tensor weights;           /* [T,k], for MOE_KEEP_LARGEST_WEIGHT */
    moe_tensor expert_map;        /* optional int32 [ids' range]: id -> expert, or -1 */
    moe_tensor live_tokens;       /* optional int32 [1] */
} moe_plan_args;

MOE_API moe_status moe_plan_build(const moe_context *context, const moe_plan_args *args);

/* ---- Dispatch and combine -------------------------------------------------------------------- */

typedef struct moe_dispatch_args {
    uint64_t size;
    const moe_plan *plan; /* row_to_slot [R] and slot_to_row */
    moe_tensor x;         /* [T,H]; backward ignores it */
    moe_tensor rows;      /* out [R,H]: each row's token, or zeros; backward ignores it */
} moe_dispatch_args;

typedef struct moe_dispatch_grads {
    uint64_t size;
    moe_tensor d_rows; /* [R,H] */
    moe_tensor d_x;    /* out [T,H] */
} moe_dispatch_grads;

MOE_API moe_status moe_dispatch_forward(const moe_context *context, const moe_dispatch_args *args);
MOE_API moe_status moe_dispatch_backward(const moe_context *context, const moe_dispatch_args *args,
                                         const moe_dispatch_grads *grads);

/* y[t] = sum over j of weights[t,j] * rows[index[t,j]]. A slot whose index is outside [0,R) or
 * whose weight is zero is skipped. */
typedef struct moe_combine_args {
    uint64_t size;
    int32_t distinct; /* a promise that no two unskipped slots name one row: a faster backward */
    int32_t reserved;
    moe_tensor rows;    /* [R,H] */
    moe_tensor index;   /* [T,k], int32 or int64 */
    moe_tensor weights; /* optional [T,k]; default ones */
    moe_tensor y;       /* out [T,H]; backward ignores it */
} moe_combine_args;

typedef struct moe_combine_grads {
    uint64_t size;
    moe_tensor d_y;       /* [T,H] */
    moe_tensor d_rows;    /* optional out [R,H] */
    moe_tensor d_weights; /* optional out [T,k] */
} moe_combine_grads;

MOE_API moe_status moe_combine_forward(const moe_context *context, const moe_combine_args *args);
MOE_API moe_status moe_combine_backward(const moe_context *context, const moe_combine_args *args,
                                        const moe_combine_grads *grads);

/* ---- Grouped GEMMs --------------------------------------------------------------------------- */

/* out = weight * in + bias, for each expert. The router and the shared expert have no E dimension.
 * The weight has the activations' type, though the CPU also takes 16-bit weights beside fp32. */
typedef struct moe_projection {
    uint64_t size;
    moe_tensor weight; /* [E,out,in] */
    moe_tensor bias;   /* optional [E,out], in the weight's type or fp32 */
} moe_projection;

typedef struct moe_projection_grads {
    uint64_t size;
    int32_t accumulate; /* add to what is there */
    int32_t reserved;
    moe_tensor d_weight; /* optional out, in the weight's type or fp32 */
    moe_tensor d_bias;   /* optional out, likewise */
} moe_projection_grads;

/* Where the vector for row r, holding slot s, lies in an operand. */
typedef int32_t moe_place;
enum {
    MOE_AT_ROW = 0,  /* at r */
    MOE_AT_SLOT = 1, /* at s */
    MOE_AT_TOKEN = 2 /* at s / k; inputs only */
};

/* For each row of expert e: out = weights[s] * (weight[e] * in + bias[e]). The places of absent
 * slots and of rows past the last come out as zeros. Backward runs the two GEMMs that give the
 * input's gradient and the weight's. */
typedef struct moe_gemm_args {
    uint64_t size;
    const moe_plan *plan; /* NULL: one dense group, and a projection with no E dimension */
    const moe_projection *projection;
    moe_place in_at;
    moe_place out_at;
    moe_tensor in;      /* [rows, slots or tokens, in] */
    moe_tensor weights; /* optional [T,k] */
    moe_tensor out;     /* out [rows or slots, out], in's type or fp32; backward ignores it */
} moe_gemm_args;

typedef struct moe_gemm_grads {
    uint64_t size;
    const moe_projection_grads *projection; /* optional */
    moe_tensor d_out;                       /* shaped as out, in in's type */
    moe_tensor d_in;                        /* optional out */
    moe_tensor d_weights;                   /* optional out [T,k] */
} moe_gemm_grads;

MOE_API moe_status moe_gemm_forward(const moe_context *context, const moe_gemm_args *args);
MOE_API moe_status moe_gemm_backward(const moe_context *context, const moe_gemm_args *args,
                                     const moe_gemm_grads *grads);

/* ---- Activations ----------------------------------------------------------------------------- */

typedef int32_t moe_function;
enum {
    MOE_SILU = 0, /* g * sigmoid(alpha * g) */
    MOE_GELU = 1,
    MOE_GELU_TANH = 2,
    MOE_RELU = 3,
    MOE_RELU_SQUARED = 4
};

/* Where gate and up lie in z. The gate comes first. */
typedef int32_t moe_gating;
enum { MOE_GATE_HALVES = 0, MOE_GATE_INTERLEAVED = 1, MOE_GATE_NONE = 2 };

/* Gated: f(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset). Ungated: f(z).
 * A null pointer to this struct means SwiGLU. */
typedef struct moe_activation {
    uint64_t size;
    moe_function function;
    moe_gating gating;
    double alpha;     /* MOE_SILU only; positive; default 1 */
    double limit;     /* gated only; positive; default none */
    double up_offset; /* gated only */
} moe_activation;

static inline moe_activation moe_activation_gpt_oss(void)
{
    const moe_activation activation = {
        sizeof(moe_activation), MOE_SILU, MOE_GATE_INTERLEAVED, 1.702, 7.0, 1.0};
    return activation;
}

typedef struct moe_activation_args {
    uint64_t size;
    const moe_activation *activation;
    moe_tensor z; /* [R,2I], or [R,I] if ungated */
    moe_tensor a; /* out [R,I]; backward ignores it */
} moe_activation_args;

typedef struct moe_activation_grads {
    uint64_t size;
    moe_tensor d_a; /* [R,I] */
    moe_tensor d_z; /* out, shaped as z */
} moe_activation_grads;

MOE_API moe_status moe_activation_forward(const moe_context *context,
                                          const moe_activation_args *args);
MOE_API moe_status moe_activation_backward(const moe_context *context,
                                           const moe_activation_args *args,
                                           const moe_activation_grads *grads);

/* ---- Experts --------------------------------------------------------------------------------- */

/* down(activation(gate_up(x))): a stack of experts, or the shared expert. */
typedef struct moe_mlp {
    uint64_t size;
    const moe_projection *gate_up; /* [E,2I,H]; [E,I,H] if ungated or if `up` is given */
    const moe_projection *up;      /* optional [E,I,H], for checkpoints that keep it apart */
    const moe_projection *down;    /* [E,H,I] */
    const moe_activation *activation;
} moe_mlp;

typedef struct moe_mlp_grads {
    uint64_t size;
    const moe_projection_grads *gate_up; /* each is optional */
    const moe_projection_grads *up;
    const moe_projection_grads *down;
} moe_mlp_grads;

typedef struct moe_experts_args {
    uint64_t size;
    const moe_mlp *experts;
    const moe_capacity *capacity; /* optional; by default nothing is dropped */
    int32_t weight_on_input;      /* weight the experts' input, not their output (Llama-4) */
    int32_t reserved;
    moe_tensor x;           /* [T,H] */
    moe_tensor ids;         /* [T,k], int32 or int64; an id outside [0,E) is absent */
    moe_tensor weights;     /* [T,k], in x's type, fp32 or 16-bit */
    moe_tensor expert_map;  /* optional int32 [ids' range]: id -> expert, or -1 */
    moe_tensor live_tokens; /* optional int32 [1]: later tokens are never read, and give zeros */
    moe_tensor y;           /* out [T,H]; backward ignores it */
    moe_buffer saved;       /* forward writes it and backward reads it; absent for inference */
} moe_experts_args;

typedef struct moe_experts_grads {
    uint64_t size;
    const moe_mlp_grads *experts; /* optional */
    moe_tensor d_y;               /* [T,H] */
    moe_tensor d_x;               /* optional out [T,H] */
    moe_tensor d_weights;         /* optional out [T,k] */
} moe_experts_grads;

MOE_API moe_status moe_experts_forward(const moe_context *context, const moe_experts_args *args);
MOE_API moe_status moe_experts_backward(const moe_context *context, const moe_experts_args *args,
                                        const moe_experts_grads *grads);

/* ---- The layer: router, routing, experts and shared expert ----------------------------------- */

/* Backward ignores the outputs. Logits and weights are fp32, or fp64 for fp64. */
typedef struct moe_layer_args {
    uint64_t size;
    const moe_projection *router; /* [E,H] */
    const moe_routing *routing;
    const moe_mlp *experts;
    const moe_mlp *shared;             /* optional, with no E dimension and its own I */
    const moe_projection *shared_gate; /* optional [1,H]: the shared expert's sigmoid gate */
    const moe_capacity *capacity;      /* optional */
    int32_t weight_on_input;
    int32_t reserved;
    moe_tensor x;           /* [T,H] */
    moe_tensor live_tokens; /* optional int32 [1] */
    moe_tensor y;           /* out [T,H] */
    moe_tensor logits;      /* optional out [T,E] */
    moe_tensor ids;         /* optional out [T,k], int32 or int64 */
    moe_tensor weights;     /* optional out [T,k] */
    moe_tensor counts;      /* optional out, int32 [E], before any dropping: for the losses */
    moe_buffer saved;       /* forward writes it and backward reads it; absent for inference */
} moe_layer_args;

typedef struct moe_layer_grads {
    uint64_t size;
    const moe_projection_grads *router; /* each is optional */
    const moe_mlp_grads *experts;
    const moe_mlp_grads *shared;
    const moe_projection_grads *shared_gate;
    moe_tensor d_y;      /* [T,H] */
    moe_tensor d_logits; /* optional [T,E]: a further gradient of the logits, from the losses */
    moe_tensor d_x;      /* optional out [T,H] */
} moe_layer_grads;

MOE_API moe_status moe_layer_forward(const moe_context *context, const moe_layer_args *args);
MOE_API moe_status moe_layer_backward(const moe_context *context, const moe_layer_args *args,
                                      const moe_layer_grads *grads);

#ifdef __cplusplus
}
#endif
#endif
