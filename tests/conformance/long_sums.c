/* Sums over very many equal terms, whose rounding errors all fall the same way. */
#include "cases.h"

#include <math.h>

enum { MANY = 524288, WIDTH = 8 };

static operand filled(check *c, const char *name, extent shape, double value)
{
    const operand made = input(c, name, c->dtype, shape, DENSE);
    fill_with(made.host, value);
    return made;
}

/* The gradients of one expert's weight and bias. */
static void sum_rows(check *c, int64_t rows, double term)
{
    const operand in = filled(c, "in", dims2(rows, WIDTH), 1);
    const operand d_out = filled(c, "d_out", dims2(rows, WIDTH), term);
    const operand d_weight = output(c, "d_weight", MOE_F32, dims2(WIDTH, WIDTH), ROWS);
    const operand d_bias = output(c, "d_bias", MOE_F32, dims1(WIDTH), ROWS);
    const projection p =
        projection_new(c, "projection", (parameter_options){ROWS, BIAS}, dims2(WIDTH, WIDTH), 1, 0);
    const moe_gemm_args args = {.size = sizeof args, .projection = &p.call, .in = in.device};
    const moe_projection_grads parameters = {
        .size = sizeof parameters, .d_weight = d_weight.device, .d_bias = d_bias.device};
    const moe_gemm_grads grads = {sizeof grads, &parameters, d_out.device};
    RUN(c, moe_gemm_backward(&c->context, &args, &grads));
    const double sum = (double)rows * ref_round(c->dtype, term);
    expect_close(c, d_bias.name, d_bias.host, ref_constant(1, WIDTH, sum), BY_ROW);
    expect_close(c, d_weight.name, d_weight.host, ref_constant(WIDTH, WIDTH, sum), BY_ROW);
}

static void some_rows(check *c)
{
    sum_rows(c, 20000, 0.1);
}

static void many_rows(check *c)
{
    sum_rows(c, MANY, 0.1);
}

static void millions_of_rows(check *c)
{
    sum_rows(c, 3000000, 0.7);
}

/* The part that rounding loses is carried along, and must not turn infinity into NaN. */
static void infinite_term(check *c)
{
    const operand d_out = filled(c, "d_out", dims2(1500, 2), 1);
    const operand d_bias = output(c, "d_bias", MOE_F32, dims1(2), ROWS);
    const projection p =
        projection_new(c, "projection", (parameter_options){ROWS, BIAS}, dims2(2, 2), 1, 0);
    const moe_gemm_args args = {.size = sizeof args, .projection = &p.call, .in = d_out.device};
    const moe_projection_grads parameters = {.size = sizeof parameters, .d_bias = d_bias.device};
    const moe_gemm_grads grads = {sizeof grads, &parameters, d_out.device};
    ref_set(&d_out.host, 0, INFINITY);
    RUN(c, moe_gemm_backward(&c->context, &args, &grads));
    expect_values(c, d_bias, VALUES(INFINITY, 1500), 0);
}

/* Every token of a combine names the same row. */
static void one_row_for_all(check *c)
{
    enum { TOKENS = 5000 };
    const operand index = input(c, "index", MOE_I32, dims2(TOKENS, 1), DENSE);
    const operand d_rows = output(c, "d_rows", c->dtype, dims2(1, WIDTH), ROWS);
    const moe_combine_args args = {.size = sizeof args,
                                   .rows = filled(c, "rows", dims2(1, WIDTH), 1).device,
                                   .index = index.device};
    const moe_combine_grads grads = {.size = sizeof grads,
                                     .d_y = filled(c, "d_y", dims2(TOKENS, WIDTH), 0.1).device,
                                     .d_rows = d_rows.device};
    fill_with(index.host, 0);
    RUN(c, moe_combine_backward(&c->context, &args, &grads));
    expect_close(c, d_rows.name, d_rows.host,
                 ref_constant(1, WIDTH, TOKENS * ref_round(c->dtype, 0.1)), BY_ROW);
}

/* clang-format off */
static const single_case cases[] = {
    {{"some-rows", F32, SMALL}, some_rows},
    {{"infinite-term", F32, SMALL}, infinite_term},
    {{"one-row-for-all", F32, NORMAL}, one_row_for_all},
    {{"many-rows", COMMON, NORMAL, PACKED}, many_rows},
    {{"millions-of-rows", F32, LARGE, PACKED}, millions_of_rows},
};
/* clang-format on */

const case_table long_sum_cases = CASE_TABLE("long-sums", single_run, cases);
