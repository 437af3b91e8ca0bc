/* Hard inputs that each need a few lines of their own. */
#include "cases.h"

#include <math.h>

static operand combine_of(check *c, operand rows, extent slots, const double *index,
                          const double *w)
{
    const operand y = output(c, "y", c->dtype, dims2(slots.size[0], rows.host.shape[1]), ROWS);
    moe_combine_args args = {.size = sizeof args, .rows = rows.device, .y = y.device};
    args.index = input_of(c, "index", MOE_I32, slots, ROWS, index).device;
    args.weights = input_of(c, "weights", c->dtype, slots, ROWS, w).device;
    RUN(c, moe_combine_forward(&c->context, &args));
    return y;
}

/* Added up in bf16, the ones would be lost. */
static void combine_sums_wide(check *c)
{
    const operand rows = input_of(c, "rows", c->dtype, dims2(2, 1), ROWS, VALUES(256, 1));
    const operand y =
        combine_of(c, rows, dims2(1, 7), VALUES(0, 1, 1, 1, 1, 1, 1), VALUES(1, 1, 1, 1, 1, 1, 1));
    expect_values(c, y, VALUES(262), 0);
}

/* Truncation would stay within the bounds, and bias every step of training. From `base` on, the
 * type holds only even numbers. */
static void rounds_to_nearest_even(check *c)
{
    enum { ROWS_IN_ALL = 150, WIDTH = 8 };
    const double base = c->dtype == MOE_BF16 ? 256 : 2048;
    const double small[] = {1, 1.5, 3}, sums[] = {base, base + 2, base + 4};
    const operand rows = input_of(c, "rows", c->dtype, dims2(2, 1), ROWS, VALUES(base, 1));
    const operand y = combine_of(c, rows, dims2(3, 2), VALUES(0, 1, 0, 1, 0, 1),
                                 VALUES(1, small[0], 1, small[1], 1, small[2]));
    expect_values(c, y, sums, 0);

    const ref_matrix terms = ref_zeros(ROWS_IN_ALL, WIDTH), want = ref_zeros(ROWS_IN_ALL, WIDTH);
    for (int64_t i = 0; i < (int64_t)ROWS_IN_ALL * WIDTH; i++) {
        terms.value[i] = i % WIDTH == 0 ? base : i % WIDTH == 1 ? small[i / WIDTH % 3] : 0;
        want.value[i] = sums[i / WIDTH % 3];
    }
    const extent shape = dims2(ROWS_IN_ALL, WIDTH);
    const operand ones = input(c, "ones", c->dtype, dims2(WIDTH, WIDTH), ROWS);
    const operand out = output(c, "out", c->dtype, shape, ROWS);
    const moe_projection matrix = {sizeof matrix, ones.device};
    moe_gemm_args args = {.size = sizeof args, .projection = &matrix, .out = out.device};
    args.in = input_of(c, "in", c->dtype, shape, ROWS, terms.value).device;
    fill_with(ones.host, 1);
    RUN(c, moe_gemm_forward(&c->context, &args));
    expect_exact(c, out, want, 0);
}

/* Some matrix units take fp16 values under 6.1e-5 for zero. Here they are the weight of a forward
 * GEMM, and then an operand of the weight's gradient. */
static void subnormals_count(check *c)
{
    enum { TOKENS = 70, WIDTH = 16 };
    const extent shape = dims2(TOKENS, WIDTH);
    const operand in = input(c, "in", c->dtype, shape, ROWS);
    const operand small = input(c, "small", c->dtype, shape, ROWS);
    const operand weight = input(c, "weight", c->dtype, dims2(WIDTH, WIDTH), ROWS);
    const operand out = output(c, "out", c->dtype, shape, ROWS);
    const moe_projection matrix = {sizeof matrix, weight.device};
    const moe_gemm_args args = {
        .size = sizeof args, .projection = &matrix, .in = in.device, .out = out.device};
    fill_with(in.host, 1024);
    fill_with(small.host, 0x1p-16);
    fill_with(weight.host, 0x1p-18);
    RUN(c, moe_gemm_forward(&c->context, &args));
    expect_exact(c, out, ref_constant(TOKENS, WIDTH, WIDTH * 0x1p-8), 0);

    const operand d_weight = output(c, "d_weight", c->dtype, dims2(WIDTH, WIDTH), ROWS);
    const moe_projection_grads parameters = {.size = sizeof parameters,
                                             .d_weight = d_weight.device};
    const moe_gemm_grads grads = {sizeof grads, &parameters, small.device};
    RUN(c, moe_gemm_backward(&c->context, &args, &grads));
    expect_exact(c, d_weight, ref_constant(WIDTH, WIDTH, TOKENS * 0x1p-6), 0);
}

static void zero_weight_hides_nan(check *c)
{
    const operand rows = input_of(c, "rows", c->dtype, dims2(2, 1), ROWS, VALUES(NAN, 3));
    const operand y =
        combine_of(c, rows, dims2(3, 2), VALUES(0, 1, 0, 0, 0, 1), VALUES(0, 2, 0, -0., 1, 1));
    expect_values(c, y, VALUES(6, 0, NAN), 0);
}

static void bias_sums_wide(check *c)
{
    const operand ones = input(c, "ones", c->dtype, dims2(1024, 8), ROWS);
    const operand d_bias = output(c, "d_bias", c->dtype, dims1(8), ROWS);
    const projection p =
        projection_new(c, "projection", (parameter_options){ROWS, BIAS}, dims2(8, 8), 1, 0);
    const moe_gemm_args args = {.size = sizeof args, .projection = &p.call, .in = ones.device};
    const moe_projection_grads parameters = {.size = sizeof parameters, .d_bias = d_bias.device};
    const moe_gemm_grads grads = {sizeof grads, &parameters, ones.device};
    fill_with(ones.host, 1);
    RUN(c, moe_gemm_backward(&c->context, &args, &grads));
    expect_exact(c, d_bias, ref_constant(1, 8, 1024), 0);
}

static void nan_through_the_clamp(check *c)
{
    const moe_activation activation = {sizeof activation, MOE_RELU, MOE_GATE_INTERLEAVED, 0, 7, 1};
    const operand z = input_of(c, "z", c->dtype, dims2(1, 8), ROWS,
                               VALUES(NAN, 1, 1, NAN, INFINITY, -INFINITY, 7, 7));
    const operand a = output(c, "a", c->dtype, dims2(1, 4), ROWS);
    const moe_activation_args args = {sizeof args, &activation, z.device, a.device};
    RUN(c, moe_activation_forward(&c->context, &args));
    expect_values(c, a, VALUES(NAN, NAN, -42, 56), 0);
}

/* Saturated gates must give zero or the gate itself, not infinity over infinity. */
static void huge_gates(check *c)
{
    const operand z =
        input_of(c, "z", c->dtype, dims2(1, 4), ROWS, VALUES(-4096, -1024, 1024, 4096));
    const operand d_a = input_of(c, "d_a", c->dtype, dims2(1, 4), ROWS, VALUES(1, 1, 1, 1));
    for (moe_function function = MOE_SILU; function <= MOE_RELU; function++) {
        const moe_activation activation = {sizeof activation, function, MOE_GATE_NONE};
        const operand a = output(c, "a", c->dtype, dims2(1, 4), ROWS);
        const moe_activation_args args = {sizeof args, &activation, z.device, a.device};
        RUN(c, moe_activation_forward(&c->context, &args));
        expect_close(c, a.name, a.host,
                     (ref_matrix){1, 4, (double[]){0, 0, 1024, 4096}, (double[4]){0}}, BY_ROW);
        const operand d_z = output(c, "d_z", c->dtype, dims2(1, 4), ROWS);
        const moe_activation_grads grads = {sizeof grads, d_a.device, d_z.device};
        RUN(c, moe_activation_backward(&c->context, &args, &grads));
        expect_close(c, d_z.name, d_z.host,
                     (ref_matrix){1, 4, (double[]){0, 0, 1, 1}, (double[4]){0}}, BY_ROW);
    }
}

static int64_t count_nan(moe_tensor host)
{
    const ref_matrix m = ref_load(host);
    int64_t count = 0;
    for (int64_t i = 0; i < m.rows * m.columns; i++)
        count += isnan(m.value[i]) != 0;
    return count;
}

/* NaN must fill the one entry of the first dimension, and reach no other. */
static void expect_nan_only_in(check *c, operand got, int64_t index)
{
    const ref_matrix own = ref_load(ref_select(got.host, index));
    c->comparisons++;
    if (count_nan(got.host) != own.rows * own.columns ||
        count_nan(ref_select(got.host, index)) != own.rows * own.columns)
        check_fail(c, "%s has %lld NaN, not just the %lld of row %lld", got.name,
                   (long long)count_nan(got.host), (long long)own.rows * own.columns,
                   (long long)index);
}

/* One token is NaN, and alone on an expert whose rows lie between two others' in one tile. */
static void nan_stays_in_its_expert(check *c)
{
    enum { TOKENS = 41, HIDDEN = 72, POISONED = 17 };
    mlp *m = mlp_new(c, false, (mlp_options){{COLUMNS, BIAS}, GPT_OSS_ACTIVATION}, 3, HIDDEN, 24);
    const operand x = tokens_new(c, TOKENS, HIDDEN);
    const operand d_y = random_input(c, "d_y", c->dtype, dims2(TOKENS, HIDDEN), ROWS, 2);
    const operand ids = input(c, "ids", MOE_I32, dims2(TOKENS, 1), ROWS);
    const operand weights = random_input(c, "weights", check_real(c), dims2(TOKENS, 1), ROWS, 1);
    const operand y = output(c, "y", c->dtype, dims2(TOKENS, HIDDEN), ROWS);
    draw_between(c, ids.host, 0, 2, 2);
    fill_with(ref_select(ids.host, POISONED), 1);
    fill_with(ref_select(x.host, POISONED), NAN);
    fill_with(ref_select(d_y.host, POISONED), NAN);
    moe_experts_args args = {.size = sizeof args,
                             .experts = &m->call,
                             .x = x.device,
                             .ids = ids.device,
                             .weights = weights.device,
                             .y = y.device};
    MEASURE(c, moe_experts_forward(&c->context, &args));
    args.saved = saved_output(c);
    RUN(c, moe_experts_forward(&c->context, &args));
    expect_nan_only_in(c, y, POISONED);

    const operand d_x = output(c, "d_x", c->dtype, dims2(TOKENS, HIDDEN), ROWS);
    const operand d_weights = output(c, "d_weights", check_real(c), dims2(TOKENS, 1), ROWS);
    const moe_experts_grads grads = {sizeof grads,
                                     mlp_ask(c, m, &(gradient_picker){ALL_GRADIENTS, 0}),
                                     d_y.device, d_x.device, d_weights.device};
    RUN(c, moe_experts_backward(&c->context, &args, &grads));
    expect_nan_only_in(c, d_x, POISONED);
    expect_nan_only_in(c, d_weights, POISONED);
    expect_nan_only_in(c, m->gate_up.d_weight, 1);
    expect_nan_only_in(c, m->gate_up.d_bias, 1);
    expect_nan_only_in(c, m->down.d_weight, 1);
    expect_nan_only_in(c, m->down.d_bias, 1);
}

/* A caller's own arrays may be no sort at all. Then only the guards are of interest. */
static void garbled_plan(check *c)
{
    enum { TOKENS = 20, TOP_K = 2, SLOTS = TOKENS * TOP_K };
    const operand forth = input(c, "row_to_slot", MOE_I32, dims1(SLOTS), DENSE);
    const operand back = input(c, "slot_to_row", MOE_I32, dims2(TOKENS, TOP_K), DENSE);
    const operand offsets =
        input_of(c, "offsets", MOE_I32, dims1(4), DENSE, VALUES(-9, 7, 90000, 90000));
    const moe_plan plan = {.size = sizeof plan,
                           .offsets = offsets.device,
                           .row_to_slot = forth.device,
                           .slot_to_row = back.device};
    projection p =
        projection_new(c, "projection", (parameter_options){ROWS, BIAS}, dims3(3, 16, 16), 1, 0);
    draw_between(c, forth.host, -1000, 1000, 1);
    draw_between(c, back.host, -1000, 1000, 1);
    const operand out = output(c, "out", c->dtype, dims2(SLOTS, 16), ROWS);
    const moe_gemm_args args = {.size = sizeof args,
                                .plan = &plan,
                                .projection = &p.call,
                                .in_at = MOE_AT_TOKEN,
                                .in = tokens_new(c, TOKENS, 16).device,
                                .out = out.device};
    c->unrepeatable = true;
    RUN(c, moe_gemm_forward(&c->context, &args));
    const moe_gemm_grads grads = {
        sizeof grads, projection_ask(c, &p, &(gradient_picker){ALL_GRADIENTS, 0}), out.device,
        output(c, "d_in", c->dtype, dims2(TOKENS, 16), ROWS).device};
    RUN(c, moe_gemm_backward(&c->context, &args, &grads));
    c->comparisons++; /* of the guards, in each RUN */
}

/* clang-format off */
static const single_case cases[] = {
    {{"combine-sums-wide", HALVES, SMALL}, combine_sums_wide},
    {{"bias-sums-wide", HALVES, SMALL}, bias_sums_wide},
    {{"rounds-to-nearest-even", HALVES, SMALL}, rounds_to_nearest_even},
    {{"subnormals-count", F16, SMALL}, subnormals_count},
    {{"zero-weight-hides-nan", ALL, SMALL}, zero_weight_hides_nan},
    {{"nan-through-the-clamp", ALL, SMALL}, nan_through_the_clamp},
    {{"huge-gates", ALL, SMALL}, huge_gates},
    {{"nan-stays-in-its-expert", ALL, SMALL}, nan_stays_in_its_expert},
    {{"garbled-plan", COMMON, SMALL}, garbled_plan},
};
/* clang-format on */

void single_run(check *c, const void *row)
{
    ((const single_case *)row)->run(c);
}

const case_table hard_cases = CASE_TABLE("hard", single_run, cases);
