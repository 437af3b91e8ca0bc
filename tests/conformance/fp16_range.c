/* fp16 gradients that are well within range, though a routing weight times one of their factors is
 * not. */
#include "cases.h"

enum { WIDTH = 8, EXPERTS = 3 };

typedef struct range_case {
    case_head head;
    double a, weight, d_y;
    int64_t rows; /* of each expert */
    parameter_options gradient;
} range_case;

/* clang-format off */
static const range_case cases[] = {
    {{"large-activation", F16, SMALL}, 1e4, 16, 1e-3, 1},
    {{"large-gradient", F16, SMALL}, 1e-3, -16, 1e4, 1, {COLUMNS}},
    {{"small-activation", F16, SMALL}, 1e-4, 1e-3, 2e4, 1, {SPREAD, .accumulate = true}},
    {{"tiles", F16, SMALL}, 1e4, 100, 1e-4, 70, {.accumulate = true}},
    {{"fp32-gradient", F16, SMALL}, 3e4, 1e3, 3e4, 70, {.fp32_grads = true}},
};
/* clang-format on */

/* The rows of expert 1 have the case's routing weight. Its neighbours' are far larger and smaller,
 * with gradients to match, and must not cost it any accuracy. */
typedef struct fixture {
    const range_case *row;
    operand ids, weights, a, d_y;
} fixture;

static fixture prepare(check *c, const range_case *row)
{
    static const double spread[EXPERTS] = {1. / 1024, 1, 1024};
    const int64_t tokens = EXPERTS * row->rows;
    const fixture f = {row, input(c, "ids", MOE_I32, dims2(tokens, 1), ROWS),
                       input(c, "weights", MOE_F32, dims2(tokens, 1), ROWS),
                       input(c, "a", c->dtype, dims2(tokens, WIDTH), ROWS),
                       input(c, "d_y", c->dtype, dims2(tokens, WIDTH), ROWS)};
    fill_with(f.a.host, row->a);
    for (int64_t t = 0; t < tokens; t++) {
        fill_with(ref_select(f.ids.host, t), (double)(t % EXPERTS));
        fill_with(ref_select(f.weights.host, t), row->weight * spread[t % EXPERTS]);
        fill_with(ref_select(f.d_y.host, t), t % EXPERTS == 1 ? row->d_y : 0);
    }
    return f;
}

static operand gradient_new(check *c, const range_case *row, moe_projection_grads *grads)
{
    const operand d_weight = output(c, "d_weight", row->gradient.fp32_grads ? MOE_F32 : c->dtype,
                                    dims3(EXPERTS, WIDTH, WIDTH), row->gradient.layout);
    if (row->gradient.accumulate)
        fill_with(d_weight.host, 0x1p-9);
    *grads = (moe_projection_grads){
        .size = sizeof *grads, .accumulate = row->gradient.accumulate, .d_weight = d_weight.device};
    return d_weight;
}

static void expect_gradient(check *c, const range_case *row, operand d_weight)
{
    const double initial = row->gradient.accumulate ? 0x1p-9 : 0;
    const double sum = (double)row->rows * row->weight * ref_round(c->dtype, row->a) *
                       ref_round(c->dtype, row->d_y);
    const ref_matrix want = ref_constant(EXPERTS, (int64_t)WIDTH * WIDTH, initial);
    for (int64_t i = 0; i < want.columns; i++)
        ref_put(want, 1, i, initial + sum);
    expect_close(c, d_weight.name, d_weight.host, want, BY_ROW);
}

/* So steep a SiLU leaves the gate as it is, and the ups are a over it. So the activation is a. */
static void run_experts(check *c, const fixture *f, const moe_projection *down, bool wants_d_x)
{
    const operand first =
        input(c, "gate_up", c->dtype, dims3(EXPERTS, 2 * (int64_t)WIDTH, WIDTH), ROWS);
    const operand bias = input(c, "bias", c->dtype, dims2(EXPERTS, 2 * (int64_t)WIDTH), ROWS);
    const double gate = f->row->a > 1 ? 32 : 1. / 32;
    const moe_activation activation = {.size = sizeof activation, .alpha = 1024};
    const moe_projection gate_up = {sizeof gate_up, first.device, bias.device};
    const moe_mlp experts = {sizeof experts, &gate_up, NULL, down, &activation};
    const extent shape = dims2(f->a.host.shape[0], WIDTH);
    fill_with(first.host, 0);
    fill_with(bias.host, gate);
    fill_with(ref_slice(bias.host, 1, WIDTH, WIDTH, 1), f->row->a / gate);
    moe_experts_args args = {.size = sizeof args,
                             .experts = &experts,
                             .x = f->a.device,
                             .ids = f->ids.device,
                             .weights = f->weights.device,
                             .y = output(c, "y", c->dtype, shape, ROWS).device};
    MEASURE(c, moe_experts_forward(&c->context, &args));
    args.saved = saved_output(c);
    RUN(c, moe_experts_forward(&c->context, &args));

    moe_projection_grads of_down;
    const operand d_weight = gradient_new(c, f->row, &of_down);
    const moe_mlp_grads of_experts = {.size = sizeof of_experts, .down = &of_down};
    moe_experts_grads grads = {sizeof grads, &of_experts, f->d_y.device};
    if (wants_d_x)
        grads.d_x = output(c, "d_x", c->dtype, shape, ROWS).device;
    RUN(c, moe_experts_backward(&c->context, &args, &grads));
    expect_gradient(c, f->row, d_weight);
}

static void run_gemm(check *c, const fixture *f, const moe_projection *matrix)
{
    const built_plan plan = plan_both_sides(c, f->ids, EXPERTS, (plan_options){0});
    const moe_gemm_args args = {sizeof args, &plan.device, matrix,           MOE_AT_TOKEN,
                                MOE_AT_SLOT, f->a.device,  f->weights.device};
    moe_projection_grads of_matrix;
    const operand d_weight = gradient_new(c, f->row, &of_matrix);
    const moe_gemm_grads grads = {sizeof grads, &of_matrix, f->d_y.device};
    RUN(c, moe_gemm_backward(&c->context, &args, &grads));
    expect_gradient(c, f->row, d_weight);
}

static void run(check *c, const void *row)
{
    const fixture f = prepare(c, row);
    const operand weight = input(c, "down", c->dtype, dims3(EXPERTS, WIDTH, WIDTH), ROWS);
    const moe_projection down = {sizeof down, weight.device};
    fill_with(weight.host, 0);
    c->stage = "experts";
    run_experts(c, &f, &down, true);
    c->stage = "experts, without d_x";
    run_experts(c, &f, &down, false);
    c->stage = "grouped GEMM";
    run_gemm(c, &f, &down);
}

const case_table fp16_range_cases = CASE_TABLE("fp16-range", run, cases);
