/* The oracle: docs/semantics.md in naive fp64. It takes types and enumerators from moe.h, and no
 * code from the library. Tensors here lie in host memory and are read as stored, through their
 * strides, so a sample of tokens or of hidden units is only another view. */
#ifndef MOE_TESTS_REFERENCE_H
#define MOE_TESTS_REFERENCE_H

#include <moe/moe.h>
#include <stdbool.h>

/* ---- Memory: one stack for one thread. Running out ends the program. ------------------------- */

void *ref_allocate(int64_t bytes); /* zeroed */
int64_t ref_mark(void);
void ref_release(int64_t mark); /* frees what was allocated since the mark */

/* ---- Stored tensors -------------------------------------------------------------------------- */

int64_t ref_element_bytes(moe_dtype dtype);
double ref_round(moe_dtype dtype, double value);
double ref_get(const moe_tensor *tensor, int64_t element);
void ref_set(const moe_tensor *tensor, int64_t element, double value);

/* Views. Each leaves an absent tensor absent. */
moe_tensor ref_slice(moe_tensor tensor, int dimension, int64_t start, int64_t count, int64_t step);
moe_tensor ref_stack(moe_tensor tensor);                 /* with a new first dimension of 1 */
moe_tensor ref_select(moe_tensor tensor, int64_t index); /* without its first dimension */
moe_tensor ref_as_3d(moe_tensor tensor);                 /* with leading dimensions of 1 */

/* ---- Matrices -------------------------------------------------------------------------------- */

/* Beside each value lies the sum of the squares of the products that formed it, which says how
 * much of it may be cancellation. Integers are held the same way. A null `value` means absent. */
typedef struct ref_matrix {
    int64_t rows;
    int64_t columns;
    double *value;
    double *square;
} ref_matrix;

static inline double ref_at(ref_matrix m, int64_t row, int64_t column)
{
    return m.value[row * m.columns + column];
}

static inline void ref_put(ref_matrix m, int64_t row, int64_t column, double value)
{
    m.value[row * m.columns + column] = value;
    m.square[row * m.columns + column] = value * value;
}

/* to[i] += factor * from[j], counting elements. */
static inline void ref_add_term(ref_matrix to, int64_t i, double factor, ref_matrix from, int64_t j)
{
    to.value[i] += factor * from.value[j];
    to.square[i] += factor * factor * from.square[j];
}

ref_matrix ref_zeros(int64_t rows, int64_t columns);
ref_matrix ref_constant(int64_t rows, int64_t columns, double value);
/* A row for each index of the first dimension; rank 1 gives one row. */
ref_matrix ref_load(moe_tensor tensor);
void ref_store(moe_tensor tensor, ref_matrix m);
ref_matrix ref_reshape(ref_matrix m, int64_t rows, int64_t columns); /* a view */
ref_matrix ref_transpose(ref_matrix m);
ref_matrix ref_product(ref_matrix a, ref_matrix b); /* a times b transposed */
ref_matrix ref_times(ref_matrix a, ref_matrix b);   /* by element; one column in b scales rows */
ref_matrix ref_row_dots(ref_matrix a, ref_matrix b);
ref_matrix ref_rounded(ref_matrix m, moe_dtype dtype); /* in place; the squares stay */
void ref_add(ref_matrix to, ref_matrix from);
ref_matrix ref_take_rows(ref_matrix from, const int64_t *index, int64_t count);
void ref_add_rows(ref_matrix to, const int64_t *index, ref_matrix from);

/* ---- Routing and the losses ------------------------------------------------------------------ */

ref_matrix ref_scores(moe_score score, ref_matrix logits);
double ref_score_slope(moe_score score, double logit); /* any score but softmax */
bool ref_ranks_before(double a, int64_t a_id, double b, int64_t b_id);
ref_matrix ref_route_ids(const moe_routing *routing, ref_matrix logits);
/* The first token whose ids are no right choice even if near ties may go either way, or -1. */
int64_t ref_route_dispute(const moe_routing *routing, ref_matrix logits, ref_matrix ids,
                          double margin);
ref_matrix ref_route_weights(const moe_routing *routing, ref_matrix logits, ref_matrix ids);
ref_matrix ref_route_backward(const moe_routing *routing, ref_matrix logits, ref_matrix ids,
                              ref_matrix d_weights);

typedef struct ref_loss {
    ref_matrix loss;
    ref_matrix d_logits;
} ref_loss;

ref_loss ref_balance_loss(moe_score score, int64_t top_k, ref_matrix logits, ref_matrix counts,
                          double d_loss);
ref_loss ref_z_loss(ref_matrix logits, double d_loss);
ref_matrix ref_bias_update(ref_matrix bias, ref_matrix counts, double rate);

/* ---- The plan and its tables ----------------------------------------------------------------- */

typedef struct ref_plan_args {
    ref_matrix ids;
    int64_t experts;
    ref_matrix expert_map; /* optional */
    ref_matrix weights;    /* for MOE_KEEP_LARGEST_WEIGHT */
    int64_t capacity;      /* 0 drops nothing */
    moe_keep keep;
    bool padded;
} ref_plan_args;

typedef struct ref_plan {
    int64_t experts;
    int64_t top_k;
    ref_matrix demand; /* the counts before dropping */
    ref_matrix dropped;
    ref_matrix counts;
    ref_matrix offsets;
    ref_matrix row_to_slot;
    ref_matrix slot_to_row;
} ref_plan;

typedef struct ref_tiles {
    ref_matrix token_offs_pad;
    ref_matrix block_pid_map;
} ref_tiles;

typedef struct ref_blocks {
    ref_matrix sorted_token_ids;
    ref_matrix expert_ids;
    ref_matrix num_tokens_post_padded;
} ref_blocks;

ref_plan ref_plan_build(const ref_plan_args *args);
ref_plan ref_plan_dense(int64_t tokens); /* every token goes to the only expert */
/* Where each row of an expert lies in an operand. */
int64_t *ref_plan_places(const ref_plan *plan, int64_t expert, moe_place place);
ref_tiles ref_tiles_build(const ref_plan *plan, int64_t block, int64_t sizes);
ref_blocks ref_blocks_build(const ref_plan *plan, int64_t block);

/* ---- Dispatch and combine. Absent weights are ones. ------------------------------------------ */

typedef struct ref_combine_grads {
    ref_matrix d_rows;
    ref_matrix d_weights;
    ref_matrix product; /* [T, k*H] */
} ref_combine_grads;

ref_matrix ref_dispatch(const ref_plan *plan, ref_matrix x);
ref_matrix ref_combine(ref_matrix rows, ref_matrix index, ref_matrix weights);
ref_combine_grads ref_combine_backward(ref_matrix rows, ref_matrix index, ref_matrix weights,
                                       ref_matrix d_y);

/* ---- Activations ----------------------------------------------------------------------------- */

typedef struct ref_activated {
    ref_matrix a;
    ref_matrix by_gate; /* the partial derivatives */
    ref_matrix by_up;
} ref_activated;

/* `up` is absent if there is no gating. */
ref_activated ref_activate(const moe_activation *activation, ref_matrix gate, ref_matrix up);
/* The gate (0) or up (1) part of a dimension that holds both. */
moe_tensor ref_gated_part(moe_tensor both, int dimension, moe_gating gating, int part);

/* ---- Projections, experts and the layer ------------------------------------------------------ */

/* Always [E,out,in] and [E,out]: E is 1 for the router and the shared expert. */
typedef struct ref_projection {
    moe_tensor weight;
    moe_tensor bias;
    moe_tensor lora_a; /* optional [E,rank,in] */
    moe_tensor lora_b; /* optional [E,out,rank] */
} ref_projection;

/* A row for each expert. */
typedef struct ref_projection_grads {
    ref_matrix d_weight;
    ref_matrix d_bias;
} ref_projection_grads;

ref_matrix ref_project(const ref_projection *projection, int64_t expert, ref_matrix in);
ref_matrix ref_project_back(const ref_projection *projection, int64_t expert, ref_matrix d_out);
/* <d_out, the output> for each row, given `back`, what ref_project_back made of d_out. */
ref_matrix ref_output_dots(const ref_projection *projection, int64_t expert, ref_matrix in,
                           ref_matrix d_out, ref_matrix back);
ref_projection_grads ref_projection_zeros(const ref_projection *projection);
void ref_projection_add(const ref_projection_grads *grads, int64_t expert, ref_matrix in,
                        ref_matrix d_out);

double ref_code_value(moe_dtype dtype, unsigned code);

/* A line of a quantised weight is blocks of `values` codes, each in `bytes`. */
typedef struct ref_format {
    moe_format format;
    const char *name;
    int values;
    int bytes;
    /* Code i's value, before any scale that lies outside the block. `zero` may be null. The
     * function is null for GGUF's formats, which ref_gguf_value decodes. */
    double (*decode)(const uint8_t *block, int i, const uint8_t *zero);
} ref_format;

double ref_gguf_value(moe_format format, const uint8_t *block, int i);

/* Up to one with no name. */
extern const ref_format ref_formats[];
const ref_format *ref_format_of(moe_format format);

/* The weight's values. A quantised one is given as bytes, with its format and blocks filled in. */
moe_tensor ref_decoded_weight(moe_projection projection);

typedef struct ref_adapter_grads {
    ref_matrix d_lora_a;
    ref_matrix d_lora_b;
} ref_adapter_grads;

/* From the gradient of some of that weight's outputs, and the rows of lora_b that make them: adds
 * to lora_a's gradient, and gives those rows'. */
void ref_adapter_add(ref_adapter_grads *grads, moe_tensor lora_a, moe_tensor lora_b,
                     ref_matrix d_weight);

typedef struct ref_gemm_args {
    const ref_plan *plan;
    ref_projection projection;
    moe_place in_at;
    moe_place out_at;
    ref_matrix in;
    ref_matrix weights; /* optional */
    ref_matrix d_out;
} ref_gemm_args;

typedef struct ref_gemm_result {
    ref_matrix out;
    ref_matrix d_in;
    ref_matrix d_weights;
    ref_projection_grads grads;
} ref_gemm_result;

ref_gemm_result ref_gemm(const ref_gemm_args *args);

enum { REF_GATE, REF_UP, REF_DOWN, REF_PARTS };

typedef struct ref_mlp {
    ref_projection part[REF_PARTS]; /* no up if there is no gating */
    moe_activation activation;
    /* Before it is rounded, z may be off by `slack` times the root of its terms' squares. What that
     * does to a result, divided by `bound`, counts as one more of the result's terms. */
    double slack;
    double bound;
} ref_mlp;

/* Each kind of result can be left out: at full size, they are checked on different samples. */
typedef enum ref_wanted { REF_BY_TOKEN = 1, REF_BY_EXPERT = 2, REF_EVERYTHING = 3 } ref_wanted;

typedef struct ref_experts_args {
    const ref_plan *plan;
    const ref_mlp *mlp;
    moe_dtype storage; /* what z and w*x are rounded to */
    bool weight_on_input;
    ref_wanted wanted;
    ref_matrix x;
    ref_matrix weights;
    ref_matrix d_y;
    bool in_fp8; /* y is that of FP8 arithmetic */
} ref_experts_args;

typedef struct ref_experts_result {
    ref_matrix y;
    ref_matrix d_x;
    ref_matrix d_weights;
    ref_projection_grads grads[REF_PARTS];
} ref_experts_result;

ref_experts_result ref_experts(const ref_experts_args *args);

/* The choices are given, in `ids` and in the plan of `routed`, whose weights are ignored. */
typedef struct ref_layer_args {
    ref_experts_args routed;
    const moe_routing *routing;
    ref_projection router;
    const ref_mlp *shared;      /* optional */
    ref_projection shared_gate; /* optional */
    ref_matrix ids;
    ref_matrix d_logits; /* optional */
} ref_layer_args;

/* The gradients of the router and of the shared gate need REF_EVERYTHING. */
typedef struct ref_layer_result {
    ref_matrix logits;
    ref_matrix weights;
    ref_matrix y;
    ref_matrix d_x;
    ref_projection_grads router;
    ref_projection_grads experts[REF_PARTS];
    ref_projection_grads shared[REF_PARTS];
    ref_projection_grads shared_gate;
} ref_layer_result;

ref_layer_result ref_layer(const ref_layer_args *args);

#endif
