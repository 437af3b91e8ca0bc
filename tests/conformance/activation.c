/* moe_activation_forward and moe_activation_backward. */
#include "cases.h"

typedef struct activation_case {
    case_head head;
    int64_t rows;
    int64_t width;
    moe_activation activation;
    double centre; /* if z is to lie within 1 of this */
} activation_case;

#define UNGATED .gating = MOE_GATE_NONE

static const activation_case cases[] = {
    {{"swiglu", ALL, SMALL}, 19, 72},
    {{"gpt-oss", ALL, SMALL}, 19, 72, GPT_OSS_ACTIVATION},
    {{"clamped", ALL, SMALL}, 19, 40, {.limit = 10}},
    {{"geglu", ALL, SMALL}, 19, 40, {.function = MOE_GELU}},
    {{"geglu-tanh", ALL, SMALL}, 19, 40, {.function = MOE_GELU_TANH, .up_offset = -0.5}},
    {{"reglu", ALL, SMALL}, 19, 40, {.function = MOE_RELU, .gating = MOE_GATE_INTERLEAVED}},
    {{"gated-relu-squared", ALL, SMALL}, 19, 40, {.function = MOE_RELU_SQUARED, .limit = 3}},
    {{"silu", ALL, SMALL}, 19, 40, {UNGATED, .alpha = 1.702}},
    {{"gelu", ALL, SMALL}, 19, 40, {.function = MOE_GELU, UNGATED}},
    {{"gelu-tail", BF16, SMALL}, 19, 40, {.function = MOE_GELU, UNGATED}, -6},
    {{"gelu-tanh", ALL, SMALL}, 19, 40, {.function = MOE_GELU_TANH, UNGATED}},
    {{"gelu-tanh-tail", F64, SMALL}, 19, 40, {.function = MOE_GELU_TANH, UNGATED}, -6},
    {{"relu", ALL, SMALL}, 19, 40, {.function = MOE_RELU, UNGATED}},
    {{"relu-squared", ALL, SMALL}, 19, 40, {.function = MOE_RELU_SQUARED, UNGATED}},
    {{"odd", ALL, SMALL, ODD}, 19, 33},
    {{"odd-gpt-oss", ALL, SMALL, ODD}, 19, 97, GPT_OSS_ACTIVATION},
    {{"no-rows", COMMON, SMALL}, 0, 8},
    {{"wide", COMMON, NORMAL}, 9, 14344},
    {{"miles", BF16, NORMAL, PACKED}, 128, 256},
    {{"many-rows", BF16, NORMAL, PACKED}, 131200, 8},
};

static void run(check *c, const void *data)
{
    const activation_case *row = data;
    moe_activation activation = row->activation;
    activation.size = sizeof activation;
    const moe_gating gating = activation.gating;
    const extent narrow = dims2(row->rows, row->width);
    const extent wide = dims2(row->rows, gating == MOE_GATE_NONE ? row->width : 2 * row->width);
    const operand z = input(c, "z", c->dtype, wide, ROWS);
    const operand d_a = random_input(c, "d_a", c->dtype, narrow, ROWS, 2);
    const operand a = output(c, "a", c->dtype, narrow, ROWS);
    /* In quarters, some values fall exactly on zero and on the limit. */
    const double reach = activation.limit != 0 ? 1.25 * activation.limit : 4;
    draw_between(c, z.host, -reach, reach, 0);
    draw_between(c, first_rows(z.host, row->rows / 2), -reach, reach, 0.25);
    if (row->centre != 0)
        draw_between(c, z.host, row->centre - 1, row->centre + 1, 0);
    c->zeros_allowed = row->rows == 0;

    const ref_activated want =
        ref_activate(&activation, ref_load(ref_gated_part(z.host, 1, gating, 0)),
                     ref_load(ref_gated_part(z.host, 1, gating, 1)));
    if (activation.limit == 7) /* the oracle has had gpt-oss's numbers from the table */
        activation = moe_activation_gpt_oss();
    const moe_activation_args args = {sizeof args, &activation, z.device, a.device};
    RUN(c, moe_activation_forward(&c->context, &args));
    expect_close(c, a.name, a.host, want.a, BY_ROW);

    const operand d_z = output(c, "d_z", c->dtype, wide, ROWS);
    const moe_activation_grads grads = {sizeof grads, d_a.device, d_z.device};
    RUN(c, moe_activation_backward(&c->context, &args, &grads));
    const ref_matrix both = ref_zeros(wide.size[0], wide.size[1]);
    const moe_tensor view = moe_tensor_2d(both.value, MOE_F64, both.rows, both.columns);
    ref_store(ref_gated_part(view, 1, gating, 0), ref_times(ref_load(d_a.host), want.by_gate));
    if (gating != MOE_GATE_NONE)
        ref_store(ref_gated_part(view, 1, gating, 1), ref_times(ref_load(d_a.host), want.by_up));
    expect_close(c, d_z.name, d_z.host, both, BY_ROW);
}

const case_table activation_cases = CASE_TABLE("activation", run, cases);
