/* moe_gemm_forward and moe_gemm_backward. */
#include "cases.h"

#include <math.h>

#define ROW MOE_AT_ROW
#define SLOT MOE_AT_SLOT
#define TOKEN MOE_AT_TOKEN

/* clang-format off */
static const gemm_case cases[] = {
    {{"rows", ALL, SMALL}, {150, 72, 40, 5, 2}, RAGGED},
    {{"rows-transposed", ALL, SMALL}, {150, 40, 72, 5, 2}, RAGGED, ROW, ROW, {COLUMNS}},
    {{"offsets-only", COMMON, SMALL}, {40, 24, 16, 4, 1}, WILD, .plan = OFFSETS_ONLY},
    {{"gather-bias", ALL, SMALL}, {37, 72, 24, 3, 3}, WILD, TOKEN, ROW, {ROWS, BIAS}},
    {{"scatter-weights", ALL, SMALL}, {37, 24, 72, 3, 3}, WILD, ROW, SLOT, {COLUMNS, BIAS}, .weights = true},
    {{"dense", ALL, SMALL}, {131, 72, 24, 1, 1}, .plan = NO_PLAN, .parameters = {ROWS, BIAS}},
    {{"each-alone", BF16 | F32, SMALL}, {20, 16, 24, 3, 2}, WILD, TOKEN, SLOT, {ROWS, BIAS}, .weights = true, .extras = EACH_ALONE},
    {{"accumulate", ALL, SMALL}, {9, 24, 16, 12, 1}, WILD, TOKEN, ROW, {ROWS, BIAS, .accumulate = true}},
    {{"odd", ALL, SMALL, ODD}, {45, 33, 7, 3, 2}, WILD, TOKEN, SLOT, {ROWS, BIAS}, .weights = true},
    {{"odd-transposed", ALL, SMALL, ODD}, {45, 7, 97, 3, 2}, WILD, SLOT, ROW, {COLUMNS, FP32_BIAS}},
    {{"no-unit-stride", ALL, SMALL, ODD}, {21, 16, 9, 3, 2}, WILD, TOKEN, SLOT, {SPREAD, BIAS}},
    {{"width-1", ALL, SMALL, ODD}, {21, 1, 1, 3, 2}, UNIFORM, TOKEN, ROW, {ROWS, BIAS}, .weights = true},
    {{"one-token", COMMON, SMALL}, {1, 200, 72, 8, 4}, UNIFORM, TOKEN, SLOT, {ROWS, BIAS}},
    {{"no-tokens", COMMON, SMALL}, {0, 16, 8, 3, 2}, UNIFORM, TOKEN, SLOT, {ROWS, BIAS}, .weights = true},
    {{"all-absent", COMMON, SMALL}, {5, 16, 8, 3, 2}, ABSENT, TOKEN, SLOT, {ROWS, BIAS}, .weights = true},
    {{"fp32-out", HALVES, SMALL}, {50, 72, 16, 1, 1}, .plan = NO_PLAN, .parameters = {ROWS, BIAS, .fp32_grads = true}, .fp32_out = true},
    {{"16-bit-weights", F32, SMALL}, {37, 40, 24, 3, 2}, WILD, TOKEN, SLOT, {ROWS, BIAS, MOE_BF16}},

    {{"tiles", ALL, NORMAL}, {300, 200, 328, 5, 2}, RAGGED},
    {{"tiles-transposed", COMMON, NORMAL}, {300, 200, 328, 5, 2}, RAGGED, ROW, ROW, {COLUMNS}},
    {{"tiles-gather", COMMON, NORMAL}, {200, 328, 264, 5, 3}, RAGGED, TOKEN, ROW, {ROWS, BIAS}},
    {{"tiles-gather-transposed", COMMON, NORMAL}, {200, 72, 704, 7, 3}, RAGGED, TOKEN, ROW, {COLUMNS, FP32_BIAS}},
    {{"tiles-scatter", COMMON, NORMAL}, {150, 704, 72, 5, 4}, RAGGED, ROW, SLOT, {ROWS, BIAS}, .weights = true},
    {{"tiles-slots", COMMON, NORMAL}, {300, 136, 200, 6, 2}, RAGGED, SLOT, SLOT, {COLUMNS, BIAS}, .weights = true, .narrow_weights = true},
    {{"tiles-whole", COMMON, NORMAL, PACKED}, {512, 256, 256, 2, 1}, UNIFORM, TOKEN, ROW},
    {{"tiles-accumulate", COMMON, NORMAL}, {300, 200, 136, 6, 2}, RAGGED, TOKEN, ROW, {ROWS, BIAS, .accumulate = true}},
    {{"tiles-fp32-grads-rows", BF16, NORMAL}, {300, 136, 392, 6, 2}, RAGGED, TOKEN, ROW, {ROWS, .fp32_grads = true, .accumulate = true}},
    {{"tiles-fp32-grads", HALVES, NORMAL}, {300, 264, 136, 6, 2}, RAGGED, TOKEN, ROW, {COLUMNS, BIAS, .fp32_grads = true, .accumulate = true}},
    {{"tiles-other-grad-layout", COMMON, NORMAL}, {150, 72, 200, 5, 2}, RAGGED, TOKEN, ROW, {.fp32_grads = true, .other_grad_layout = true}},
    {{"tiles-fp32-out", HALVES, NORMAL}, {150, 200, 264, 5, 2}, RAGGED, TOKEN, SLOT, {ROWS, BIAS}, .weights = true, .fp32_out = true},
    {{"tiles-dense", COMMON, NORMAL}, {391, 200, 264, 1, 1}, .plan = NO_PLAN, .parameters = {COLUMNS, BIAS}},
    {{"tiles-odd", COMMON, NORMAL, ODD}, {300, 97, 261, 5, 2}, RAGGED, TOKEN, SLOT, {ROWS, BIAS}, .weights = true},
    {{"tiles-misaligned", COMMON, NORMAL, ODD}, {150, 72, 136, 5, 2}, RAGGED, TOKEN, ROW, {COLUMNS}},
    {{"tiles-invariant", COMMON, NORMAL}, {150, 200, 72, 5, 2}, RAGGED, TOKEN, SLOT, .flags = MOE_BATCH_INVARIANT},
    {{"tiles-tf32", F32, NORMAL}, {150, 200, 136, 5, 2}, RAGGED, TOKEN, ROW, .flags = MOE_ALLOW_TF32},
    {{"tiles-16-bit-weights", F32, NORMAL}, {150, 200, 136, 5, 2}, RAGGED, TOKEN, SLOT, {COLUMNS, BIAS, MOE_F16, .fp32_grads = true}},
    {{"many-tiles", BF16 | F32, NORMAL}, {5000, 16, 24, 300, 8}, HOT, TOKEN, ROW, {ROWS, BIAS}},
    {{"many-experts", BF16 | F32, NORMAL}, {200, 24, 16, 1025, 4}, WILD, TOKEN, SLOT},
    {{"deep", COMMON, NORMAL}, {24, 8200, 24, 2, 1}, UNIFORM, TOKEN, ROW},
    {{"long-dense", COMMON, NORMAL}, {9001, 72, 8, 1, 1}, .plan = NO_PLAN, .parameters = {ROWS, BIAS}, .fp32_out = true},
    {{"long-accumulate", COMMON, NORMAL}, {5000, 24, 16, 2, 1}, HOT, TOKEN, ROW, {ROWS, BIAS, .accumulate = true}},
    {{"decode-3", COMMON, NORMAL}, {3, 704, 200, 6, 4}, WILD, TOKEN, SLOT, {COLUMNS, BIAS}, .weights = true},
    {{"decode-wide", BF16, NORMAL}, {2, 136, 4201, 2, 2}, UNIFORM, TOKEN, SLOT, {COLUMNS}},
    {{"decode-many", F32, NORMAL}, {110, 9, 4104, 170, 4}, UNIFORM, TOKEN, SLOT, {COLUMNS}},
    {{"decode-16", COMMON, NORMAL}, {16, 328, 200, 6, 2}, UNIFORM, TOKEN, ROW, {ROWS, BIAS}},
    {{"decode-31", COMMON, NORMAL}, {31, 200, 328, 6, 4}, HOT, SLOT, SLOT, .weights = true},

    /* The two projections as SGLang-based trainers call them. */
    {{"miles-gate-up", BF16, NORMAL, PACKED}, {64, 128, 512, 4, 2}, UNIFORM, TOKEN, SLOT, {.fp32_grads = true, .accumulate = true}},
    {{"miles-down", BF16, NORMAL, PACKED}, {64, 256, 128, 4, 2}, UNIFORM, SLOT, SLOT, {.fp32_grads = true, .accumulate = true}, .weights = true, .narrow_weights = true},
    {{"miles-long-gate-up", BF16, LARGE, PACKED}, {65600, 32, 64, 4, 2}, UNIFORM, TOKEN, SLOT, {.fp32_grads = true}},
    {{"miles-long-down", BF16, LARGE, PACKED}, {65600, 32, 32, 4, 2}, UNIFORM, SLOT, SLOT, {.fp32_grads = true}, .weights = true, .narrow_weights = true},
    {{"long-sum", F32, LARGE}, {70000, 16, 16, 2, 2}, HOT, TOKEN, ROW, {ROWS, BIAS}},
};
/* clang-format on */

static ref_plan draw_plan(check *c, const gemm_case *row)
{
    const int64_t tokens = row->shape.tokens;
    if (row->plan == NO_PLAN)
        return ref_plan_dense(tokens);
    const operand drawn = input(c, "ids", MOE_I32, dims2(tokens, row->shape.top_k), DENSE);
    draw_ids(c, drawn.host, row->shape.experts, row->ids);
    return ref_plan_build(
        &(ref_plan_args){.ids = ref_load(drawn.host), .experts = row->shape.experts});
}

/* Random vectors, with NaN in every place that belongs to no row. */
static operand vectors_new(check *c, const char *name, const ref_plan *plan, moe_place at,
                           int64_t width)
{
    const int64_t count = at == TOKEN ? plan->slot_to_row.rows : plan->row_to_slot.columns;
    const operand made = random_input(c, name, c->dtype, dims2(count, width), ROWS, 2);
    bool *used = ref_allocate(count);
    for (int64_t e = 0; e < plan->experts; e++) {
        const int64_t *places = ref_plan_places(plan, e, at);
        for (int64_t i = 0; i < (int64_t)plan->counts.value[e]; i++)
            used[places[i]] = true;
    }
    for (int64_t i = 0; i < count; i++)
        if (!used[i])
            fill_with(ref_select(made.host, i), NAN);
    return made;
}

void gemm_run(check *c, const void *data)
{
    const gemm_case *row = data;
    const int64_t slots = row->shape.tokens * row->shape.top_k;
    const extent slot_shape = dims2(row->shape.tokens, row->shape.top_k);
    const ref_plan plan = draw_plan(c, row);
    moe_plan call_plan = plan_input(c, &plan);
    if (row->plan == OFFSETS_ONLY)
        call_plan = (moe_plan){.size = sizeof call_plan, .offsets = call_plan.offsets};
    projection p = projection_new(c, "projection", row->parameters,
                                  row->plan == NO_PLAN
                                      ? dims2(row->shape.out, row->shape.in)
                                      : dims3(row->shape.experts, row->shape.out, row->shape.in),
                                  1, 0);
    const operand in = vectors_new(c, "in", &plan, row->in_at, row->shape.in);
    const operand d_out = vectors_new(c, "d_out", &plan, row->out_at, row->shape.out);
    const moe_dtype weights_dtype = row->narrow_weights ? c->dtype : check_real(c);
    const operand weights = row->weights
                                ? random_input(c, "weights", weights_dtype, slot_shape, ROWS, 1)
                                : (operand){0};
    const operand out =
        output(c, "out", row->fp32_out ? MOE_F32 : c->dtype, dims2(slots, row->shape.out), ROWS);
    c->context.flags = row->flags;
    check_width(c, row->shape.in);
    check_width(c, row->shape.out);
    c->zeros_allowed = slots == 0 || row->ids == ABSENT;
    const double bound = accuracy_bound(row->flags & MOE_ALLOW_TF32 ? MOE_F16 : c->dtype);

    const ref_gemm_result want =
        ref_gemm(&(ref_gemm_args){&plan, projection_view(&p), row->in_at, row->out_at,
                                  ref_load(in.host), ref_load(weights.host), ref_load(d_out.host)});
    const moe_gemm_args args = {.size = sizeof args,
                                .plan = row->plan == NO_PLAN ? NULL : &call_plan,
                                .projection = &p.call,
                                .in_at = row->in_at,
                                .out_at = row->out_at,
                                .in = in.device,
                                .weights = weights.device,
                                .out = out.device};
    RUN(c, moe_gemm_forward(&c->context, &args));
    expect_within(c, out.name, out.host, want.out, BY_ROW,
                  row->fp32_out ? product_bound(c, row->parameters) : bound);

    for (gradient_picker picker = {ALL_GRADIENTS, 0}; next_gradients(c, &picker, row->extras);) {
        const operand d_in =
            pick_gradient(&picker)
                ? output(c, "d_in", c->dtype, dims2(in.host.shape[0], row->shape.in), ROWS)
                : (operand){0};
        const operand d_weights = row->weights && pick_gradient(&picker)
                                      ? output(c, "d_weights", weights_dtype, slot_shape, ROWS)
                                      : (operand){0};
        const moe_gemm_grads grads = {sizeof grads, projection_ask(c, &p, &picker), d_out.device,
                                      d_in.device, d_weights.device};
        RUN(c, moe_gemm_backward(&c->context, &args, &grads));
        if (d_in.name)
            expect_within(c, d_in.name, d_in.host, want.d_in,
                          row->in_at == TOKEN ? BY_TOKEN : BY_ROW, bound);
        if (d_weights.name)
            expect_within(c, d_weights.name, d_weights.host, want.d_weights, BY_TOKEN, bound);
        projection_expect(c, &p, want.grads, bound);
    }
}

const case_table gemm_cases = CASE_TABLE("gemm", gemm_run, cases);
