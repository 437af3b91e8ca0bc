/* Every operand of every call, spoilt in every way, is refused by name with nothing written. */
#include "calls.h"

enum { OPTIONAL = 1, OUT = 2, VECTORS = 4, DENSE = 8 };

typedef struct operand {
    call_kind call;
    unsigned traits;
    const char *name;
    moe_tensor *tensor;
} operand;

static const operand operands[] = {
    {ROUTE, VECTORS, "logits", &the.route.logits},
    {ROUTE, OUT, "ids", &the.route.ids},
    {ROUTE, OUT, "weights", &the.route.weights},
    {ROUTE_BACKWARD, 0, "ids", &the.route.ids},
    {ROUTE_BACKWARD, 0, "d_weights", &the.route_grads.d_weights},
    {ROUTE_BACKWARD, OUT | VECTORS, "d_logits", &the.route_grads.d_logits},
    {LOSSES, VECTORS, "logits", &the.losses.logits},
    {LOSSES, DENSE, "counts", &the.losses.counts},
    {LOSSES, OUT | OPTIONAL, "balance_loss", &the.losses.balance_loss},
    {LOSSES, OUT | OPTIONAL, "z_loss", &the.losses.z_loss},
    {LOSSES_BACKWARD, OPTIONAL, "d_z_loss", &the.losses_grads.d_z_loss},
    {LOSSES_BACKWARD, OUT | VECTORS, "d_logits", &the.losses_grads.d_logits},
    {BIAS, DENSE, "counts", &the.bias.counts},
    {BIAS, OUT | DENSE, "bias", &the.bias.bias},
    {PLAN, 0, "ids", &the.plan_args.ids},
    {PLAN, OUT | DENSE | OPTIONAL, "counts", &the.plan.counts},
    {PLAN, OUT | DENSE, "offsets", &the.plan.offsets},
    {PLAN, OUT | DENSE, "row_to_slot", &the.plan.row_to_slot},
    {PLAN, OUT | DENSE, "slot_to_row", &the.plan.slot_to_row},
    {TILES, DENSE, "offsets", &the.plan.offsets},
    {TILES, OUT | DENSE, "token_offs_pad", &the.tiles.token_offs_pad},
    {TILES, OUT | DENSE, "block_pid_map", &the.tiles.block_pid_map},
    {BLOCKS, DENSE, "row_to_slot", &the.plan.row_to_slot},
    {BLOCKS, OUT | DENSE, "sorted_token_ids", &the.blocks.sorted_token_ids},
    {BLOCKS, OUT | DENSE, "expert_ids", &the.blocks.expert_ids},
    {BLOCKS, OUT, "num_tokens_post_padded", &the.blocks.num_tokens_post_padded},
    {DISPATCH, DENSE, "row_to_slot", &the.plan.row_to_slot},
    {DISPATCH, VECTORS, "x", &the.dispatch.x},
    {DISPATCH, OUT | VECTORS, "rows", &the.dispatch.rows},
    {DISPATCH_BACKWARD, VECTORS, "d_rows", &the.dispatch_grads.d_rows},
    {DISPATCH_BACKWARD, OUT | VECTORS, "d_x", &the.dispatch_grads.d_x},
    {COMBINE, VECTORS, "rows", &the.combine.rows},
    {COMBINE, 0, "index", &the.combine.index},
    {COMBINE, OPTIONAL, "weights", &the.combine.weights},
    {COMBINE, OUT | VECTORS, "y", &the.combine.y},
    {COMBINE_BACKWARD, VECTORS, "d_y", &the.combine_grads.d_y},
    {COMBINE_BACKWARD, OUT | VECTORS | OPTIONAL, "d_rows", &the.combine_grads.d_rows},
    {COMBINE_BACKWARD, OUT | OPTIONAL, "d_weights", &the.combine_grads.d_weights},
    {PRODUCT, VECTORS, "d_y", &the.product.d_y},
    {PRODUCT, OUT | VECTORS, "product", &the.product.product},
    {GEMM, DENSE, "offsets", &the.plan.offsets},
    {GEMM, VECTORS, "in", &the.gemm.in},
    {GEMM, 0, "projection.weight", &the.down.weight},
    {GEMM, OPTIONAL, "projection.bias", &the.down.bias},
    {GEMM, OPTIONAL, "weights", &the.gemm.weights},
    {GEMM, OUT | VECTORS, "out", &the.gemm.out},
    {GEMM_BACKWARD, VECTORS, "d_out", &the.gemm_grads.d_out},
    {GEMM_BACKWARD, OUT | VECTORS | OPTIONAL, "d_in", &the.gemm_grads.d_in},
    {GEMM_BACKWARD, OUT | OPTIONAL, "projection.d_weight", &the.down_grads.d_weight},
    {ACTIVATION, VECTORS, "z", &the.activate.z},
    {ACTIVATION, OUT | VECTORS, "a", &the.activate.a},
    {ACTIVATION_BACKWARD, VECTORS, "d_a", &the.activate_grads.d_a},
    {ACTIVATION_BACKWARD, OUT | VECTORS, "d_z", &the.activate_grads.d_z},
    {EXPERTS, VECTORS, "x", &the.experts.x},
    {EXPERTS, 0, "ids", &the.experts.ids},
    {EXPERTS, 0, "weights", &the.experts.weights},
    {EXPERTS, 0, "experts.gate_up.weight", &the.gate_up.weight},
    {EXPERTS, 0, "experts.down.weight", &the.down.weight},
    {EXPERTS, OPTIONAL, "experts.down.bias", &the.down.bias},
    {EXPERTS, OUT | VECTORS, "y", &the.experts.y},
    {EXPERTS_BACKWARD, VECTORS, "d_y", &the.experts_grads.d_y},
    {EXPERTS_BACKWARD, OUT | VECTORS | OPTIONAL, "d_x", &the.experts_grads.d_x},
    {EXPERTS_BACKWARD, OUT | OPTIONAL, "d_weights", &the.experts_grads.d_weights},
    {EXPERTS_BACKWARD, OUT | OPTIONAL, "experts.gate_up.d_weight", &the.gate_up_grads.d_weight},
    {EXPERTS_BACKWARD, OUT | OPTIONAL, "experts.down.d_bias", &the.down_grads.d_bias},
    {LAYER, VECTORS, "x", &the.layer.x},
    {LAYER, 0, "router.weight", &the.router.weight},
    {LAYER, OPTIONAL, "router.bias", &the.router.bias},
    {LAYER, OUT | VECTORS, "y", &the.layer.y},
    {LAYER, OUT | VECTORS | OPTIONAL, "logits", &the.layer.logits},
    {LAYER, OUT | OPTIONAL, "ids", &the.layer.ids},
    {LAYER, OUT | OPTIONAL, "weights", &the.layer.weights},
    {LAYER, OUT | DENSE | OPTIONAL, "counts", &the.layer.counts},
    {LAYER_BACKWARD, VECTORS, "d_y", &the.layer_grads.d_y},
    {LAYER_BACKWARD, VECTORS | OPTIONAL, "d_logits", &the.layer_grads.d_logits},
    {LAYER_BACKWARD, OUT | VECTORS | OPTIONAL, "d_x", &the.layer_grads.d_x},
    {LAYER_BACKWARD, OUT | OPTIONAL, "router.d_weight", &the.router_grads.d_weight},
};

typedef enum fault {
    MISSING,
    OTHER_KIND_OF_TYPE,
    UNKNOWN_TYPE,
    ONE_MORE_DIMENSION,
    IMPOSSIBLE_RANK,
    NEGATIVE_LENGTH,
    OVERFLOWING_LENGTH,
    NEGATIVE_STRIDE,
    OVERFLOWING_STRIDE,
    GAPS,
    SELF_OVERLAP,
    NULL_MEMORY,
    NEGATIVE_OFFSET,
    MISALIGNED,
    FAULTS
} fault;

static bool is_a_fault_for(fault kind, const operand *victim)
{
    const bool has_strides = victim->tensor->shape[victim->tensor->rank - 1] > 1;
    if (kind == MISSING)
        return !(victim->traits & OPTIONAL);
    if (kind == GAPS)
        return victim->traits & (VECTORS | DENSE);
    if (kind == SELF_OVERLAP)
        return has_strides && victim->traits & OUT;
    return has_strides || (kind != NEGATIVE_STRIDE && kind != OVERFLOWING_STRIDE);
}

static void spoil(fault kind, moe_tensor *t)
{
    const int last = t->rank - 1;
    /* clang-format off */
    switch (kind) {
    case MISSING: *t = (moe_tensor){0}; break;
    case OTHER_KIND_OF_TYPE: t->dtype = t->dtype == MOE_F32 ? MOE_I32 : MOE_F32; break;
    case UNKNOWN_TYPE: t->dtype = 99; break;
    case ONE_MORE_DIMENSION: t->shape[t->rank++] = 1; break;
    case IMPOSSIBLE_RANK: t->rank = 1000; break;
    case NEGATIVE_LENGTH: t->shape[0] = -3; break;
    case OVERFLOWING_LENGTH: t->shape[0] = INT64_MAX; break;
    case NEGATIVE_STRIDE: t->stride[last] = -1; break;
    case OVERFLOWING_STRIDE: t->stride[0] = INT64_MAX; break;
    case GAPS: t->stride[last] = 2; break;
    case SELF_OVERLAP: t->stride[0] = 0; break;
    case NULL_MEMORY: t->memory = NULL; break;
    case NEGATIVE_OFFSET: t->offset = -4; break;
    default: t->offset = 1;
    }
    /* clang-format on */
}

static void every_unspoilt_call_runs_and_writes(void **state)
{
    (void)state;
    for (call_kind kind = ROUTE; kind < CALL_KINDS; kind++) {
        calls_reset();
        if (kind == EXPERTS_BACKWARD || kind == LAYER_BACKWARD)
            assert_int_equal(calls_make(kind - 1), MOE_OK);
        const uint64_t before = calls_checksum();
        if (calls_make(kind) != MOE_OK)
            fail_msg("call %d: %s", kind, moe_error_get());
        assert_true(calls_checksum() != before);
    }
}

static void every_fault_is_refused(void **state)
{
    (void)state;
    calls_reset();
    for (size_t i = 0; i < COUNT(operands); i++)
        for (fault kind = MISSING; kind < FAULTS; kind++) {
            const moe_tensor sound = *operands[i].tensor;
            if (!is_a_fault_for(kind, &operands[i]))
                continue;
            spoil(kind, operands[i].tensor);
            expect_refusal(operands[i].call, operands[i].name);
            *operands[i].tensor = sound;
        }
}

/* Inputs are left out, as one of them is what the others' shapes are held to. */
static void an_output_of_another_shape_is_refused(void **state)
{
    (void)state;
    calls_reset();
    for (size_t i = 0; i < COUNT(operands); i++) {
        moe_tensor *t = operands[i].tensor;
        if (!(operands[i].traits & OUT) || t == &the.plan.offsets)
            continue;
        t->shape[t->rank - 1]--;
        expect_refusal(operands[i].call, operands[i].name);
        t->shape[t->rank - 1]++;
    }
}

static void an_output_may_overlap_nothing(void **state)
{
    (void)state;
    calls_reset();
    for (size_t i = 0; i < COUNT(operands); i++)
        for (size_t j = 0; j < COUNT(operands) && operands[i].traits & OUT; j++) {
            if (i == j || operands[i].call != operands[j].call)
                continue;
            /* The smaller moves onto the larger, so that it reaches no third operand. */
            moe_tensor *a = operands[i].tensor;
            moe_tensor *b = operands[j].tensor;
            moe_tensor *moved = a->shape[0] * a->stride[0] <= b->shape[0] * b->stride[0] ? a : b;
            void *own = moved->memory;
            moved->memory = (moved == a ? b : a)->memory;
            expect_refusal(operands[i].call, operands[i].name);
            expect_refusal(operands[i].call, operands[j].name);
            moved->memory = own;
        }
    the.experts.y.memory = the.context.workspace.memory;
    expect_refusal(EXPERTS, "workspace");
    the.experts.y.memory = the.experts.saved.memory;
    expect_refusal(EXPERTS, "saved");
}

static void two_halves_of_one_buffer_do_not_overlap(void **state)
{
    (void)state;
    calls_reset();
    moe_tensor *x = &the.experts.x;
    moe_tensor *y = &the.experts.y;
    x->memory = y->memory = the.dispatch.rows.memory;
    x->stride[0] = y->stride[0] = 2 * x->shape[1];
    y->offset = x->shape[1] * (int64_t)sizeof(float);
    assert_int_equal(calls_make(EXPERTS), MOE_OK);
    y->offset -= (int64_t)sizeof(float);
    expect_refusal(EXPERTS, "y: overlaps x");
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(every_unspoilt_call_runs_and_writes),
                                       cmocka_unit_test(every_fault_is_refused),
                                       cmocka_unit_test(an_output_of_another_shape_is_refused),
                                       cmocka_unit_test(an_output_may_overlap_nothing),
                                       cmocka_unit_test(two_halves_of_one_buffer_do_not_overlap)};
    return cmocka_run_group_tests(tests, calls_open, calls_close);
}
