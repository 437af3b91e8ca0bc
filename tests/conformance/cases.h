/* The tables, and the rows that `moe bench` and the random cases also fill in. */
#ifndef MOE_TESTS_CASES_H
#define MOE_TESTS_CASES_H

#include "parameters.h"

extern const case_table route_cases, exchange_cases, losses_cases, bias_cases, plan_cases,
    tiles_cases, blocks_cases, combine_cases, activation_cases, gemm_cases, experts_cases,
    layer_cases, quantised_experts_cases, quantised_layer_cases, quantised_code_cases,
    fp8_weight_cases, format_cases, format_value_cases, adapter_cases, fast_format_cases,
    fast_value_cases, int8_gemm_cases, int8_experts_cases, hard_routing_cases, hard_toy_cases,
    hard_cases, hard_call_cases, long_sum_cases, fp16_range_cases, sizes_cases, huge_cases;

#define VALUES(...) ((const double[]){__VA_ARGS__})

#define GPT_OSS_ACTIVATION                                                                         \
    {                                                                                              \
        .gating = MOE_GATE_INTERLEAVED, .alpha = 1.702, .limit = 7, .up_offset = 1                 \
    }
#define GPT_OSS_LAYER .mlp = {{COLUMNS, BIAS}, GPT_OSS_ACTIVATION}, .router = {ROWS, BIAS}
#define AS_SCORED .weighting = MOE_WEIGHTS_AS_SCORED
#define SIGMOID .score = MOE_SCORE_SIGMOID

typedef struct model_shape {
    int64_t tokens;
    int64_t hidden;
    int64_t width;
    int64_t experts;
    int32_t top_k;
} model_shape;

typedef struct experts_case {
    case_head head;
    model_shape shape;
    id_pattern ids;
    unsigned extras;
    mlp_options mlp;
    bool int64_ids;
    moe_dtype weights_dtype; /* default fp32, or fp64 for fp64 */
    layout slot_layout;      /* of ids and weights */
    bool weight_on_input;
    bool expert_map;
    int32_t capacity;
    moe_keep keep;
    int64_t live;
} experts_case;

typedef struct layer_case {
    case_head head;
    model_shape shape;
    unsigned extras;
    moe_routing routing; /* but for its size, top_k and tensors */
    mlp_options mlp;
    parameter_options router;
    bool selection_bias;
    bool given_ids;
    bool int64_ids;
    bool weight_on_input;
    bool d_logits;
    int64_t shared_width;
    bool shared_gate;
    int32_t capacity;
    moe_keep keep;
    int64_t live;
} layer_case;

typedef struct routing_shape {
    int64_t tokens;
    int64_t experts;
    int32_t top_k;
} routing_shape;

typedef struct route_case {
    case_head head;
    routing_shape shape;
    moe_routing routing; /* but for its size, top_k and tensors */
    bool selection_bias;
    bool given_ids;
    bool int64_ids;
    bool narrow_weights; /* in the logits' type */
    bool forward_only;
    layout slot_layout;
    double step; /* of the logits: a coarse one makes ties */
    int64_t live;
} route_case;

typedef struct plan_options {
    int32_t capacity;
    moe_keep keep;
    bool padded;
    operand weights;
    operand expert_map;
    operand live;
} plan_options;

typedef struct plan_case {
    case_head head; /* the type is that of the weights and of the tokens dispatched */
    routing_shape shape;
    id_pattern ids;
    int64_t hidden; /* 0 dispatches nothing */
    plan_options options;
    bool int64_ids;
    bool expert_map;
    layout slot_layout;
    int64_t live;
} plan_case;

typedef enum plan_kind { FULL_PLAN, OFFSETS_ONLY, NO_PLAN } plan_kind;

typedef struct gemm_case {
    case_head head;
    struct {
        int64_t tokens, in, out, experts, top_k;
    } shape;
    id_pattern ids;
    moe_place in_at;
    moe_place out_at;
    parameter_options parameters;
    plan_kind plan;
    bool weights;
    bool narrow_weights; /* in the case's type, not fp32 */
    bool fp32_out;
    unsigned extras;
    uint32_t flags;
} gemm_case;

typedef enum index_pattern {
    DISTINCT, /* each slot has its own row */
    DROPPED,  /* likewise, but some slots have index 0 and weight 0 */
    REPEATS   /* rows named many times, zero weights, and indices out of range */
} index_pattern;

typedef struct combine_case {
    case_head head;
    struct {
        int64_t tokens, hidden, rows, top_k;
    } shape;
    index_pattern index;
    unsigned extras;
    bool int64_ids;
    bool unweighted;
    bool narrow_weights;
    bool product; /* also the unreduced weight gradient */
    layout slot_layout;
} combine_case;

/* A case that is one function. */
typedef struct single_case {
    case_head head;
    void (*run)(check *c);
} single_case;

void single_run(check *c, const void *row);
void route_run(check *c, const void *row);
void plan_run(check *c, const void *data);
void gemm_run(check *c, const void *data);
void combine_run(check *c, const void *data);
void experts_run(check *c, const void *data);
void layer_run(check *c, const void *data);
void random_run(check *c, const void *row); /* the row is only a case_head */

/* ---- Steps that several operations' cases take ----------------------------------------------- */

typedef struct chosen_ids {
    operand ids;
    operand live;
} chosen_ids;

chosen_ids route_both_ways(check *c, const route_case *row);

typedef struct built_plan {
    moe_plan device;
    ref_plan want;
} built_plan;

/* Builds the plan with the library and with the oracle, and compares them. */
built_plan plan_both_sides(check *c, operand ids, int64_t experts, plan_options options);

typedef struct routing_pair {
    moe_routing device;
    moe_routing host;
} routing_pair;

/* `given_ids` is their type, or zero. */
routing_pair routing_new(check *c, moe_routing options, model_shape shape, bool selection_bias,
                         moe_dtype given_ids);
/* `logits` has the live tokens only. Wrong ids end the case, as all else follows from them. */
void expect_choices(check *c, const moe_routing *routing, ref_matrix logits, operand ids,
                    operand weights, bool own_logits);

/* Parts of a batch whose outputs MOE_BATCH_INVARIANT must not change. */
enum { BATCH_PARTS = 3 };
static inline moe_tensor batch_part(moe_tensor tensor, int part)
{
    const int64_t counts[BATCH_PARTS] = {1, 3, 17};
    return ref_slice(tensor, 0, tensor.shape[0] / 2 - part, counts[part], 1);
}

/* Each follows a backward call that gave every gradient, and makes it again as several. */
void experts_in_stages(check *c, const experts_case *row, moe_experts_args args, mlp *m,
                       operand d_y, operand d_x, operand d_weights);
void layer_in_stages(check *c, const layer_case *row, moe_layer_args args, mlp *m,
                     moe_layer_grads given, operand d_x);

#endif
