/* The tables, and the rows that `moe bench` also fills in. */
#ifndef MOE_TESTS_CASES_H
#define MOE_TESTS_CASES_H

#include "parameters.h"

extern const case_table gemm_cases, experts_cases, layer_cases;

#define GPT_OSS_ACTIVATION                                                                         \
    {                                                                                              \
        .gating = MOE_GATE_INTERLEAVED, .alpha = 1.702, .limit = 7, .up_offset = 1                 \
    }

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

void experts_run(check *c, const void *row);
void layer_run(check *c, const void *row);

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

#endif
