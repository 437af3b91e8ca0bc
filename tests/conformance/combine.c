/* moe_combine_forward, moe_combine_backward and moe_product_build. */
#include "cases.h"

#include <moe/compat.h>

/* Shapes are T, H, R, k. */
/* clang-format off */
static const combine_case cases[] = {
    {{"distinct", ALL, SMALL}, {37, 72, 80, 2}, DISTINCT, .product = true},
    {{"repeats", ALL, SMALL}, {37, 40, 20, 3}, REPEATS, EACH_ALONE, .int64_ids = true},
    {{"paddle", ALL, SMALL, PACKED}, {37, 32, 80, 2}, DROPPED, EACH_ALONE, .narrow_weights = true, .product = true},
    {{"unweighted", ALL, SMALL}, {19, 24, 57, 3}, DISTINCT, .unweighted = true},
    {{"unweighted-repeats", COMMON, SMALL}, {19, 24, 9, 3}, REPEATS, .unweighted = true},
    {{"odd", ALL, SMALL, ODD}, {19, 97, 60, 3}, DROPPED, .slot_layout = COLUMNS, .product = true},
    {{"odd-repeats", ALL, SMALL, ODD}, {19, 7, 11, 5}, REPEATS, .slot_layout = SPREAD, .product = true},
    {{"width-1", ALL, SMALL, ODD}, {19, 1, 40, 2}, DISTINCT},
    {{"large-k", COMMON, SMALL}, {3, 24, 210, 70}, DISTINCT},
    {{"no-tokens", COMMON, SMALL}, {0, 8, 4, 2}, DISTINCT, .product = true},
    {{"no-rows", COMMON, SMALL}, {5, 8, 0, 2}, REPEATS, .product = true},

    {{"wide", ALL, NORMAL}, {40, 4104, 160, 4}, DISTINCT},
    {{"wide-repeats", COMMON, NORMAL}, {40, 2056, 30, 8}, REPEATS},
    {{"one-token", COMMON, NORMAL, PACKED}, {1, 2880, 8, 8}, DISTINCT},
    {{"paddle-layer", ALL, NORMAL, PACKED}, {512, 256, 1280, 2}, DROPPED, .narrow_weights = true, .product = true},
    {{"many-repeats", BF16 | F32, NORMAL}, {3000, 16, 700, 4}, REPEATS},
    {{"miles-sum", BF16, NORMAL, PACKED}, {64, 128, 128, 2}, DISTINCT, .unweighted = true},
    {{"many-tokens", BF16, NORMAL, PACKED}, {65600, 8, 131200, 2}, DISTINCT},
    {{"full-size", BF16, LARGE, PACKED}, {2048, 4096, 16384, 8}, DISTINCT},
};
/* clang-format on */

/* Under DROPPED, row 0 is named only by the dropped slots, as in Paddle. */
static void draw_index(check *c, const combine_case *row, operand index, operand weights)
{
    const int64_t *order = draw_permutation(c, row->shape.rows - (row->index == DROPPED));
    const ref_matrix w = ref_load(weights.host);
    const ref_matrix at = ref_zeros(row->shape.tokens, row->shape.top_k);
    if (row->index == REPEATS)
        draw_ids(c, index.host, row->shape.rows, row->shape.rows ? WILD : ABSENT);
    for (int64_t s = 0; s < at.rows * at.columns; s++) {
        const bool dropped = row->index != DISTINCT && draw_below(c, 5) == 0;
        if (row->index != REPEATS)
            at.value[s] = dropped ? 0 : (double)(order[s] + (row->index == DROPPED));
        if (dropped && w.value)
            w.value[s] = 0;
    }
    if (row->index != REPEATS)
        ref_store(index.host, at);
    if (w.value)
        ref_store(weights.host, w);
}

static void expect_product(check *c, const moe_combine_args *combine, operand d_y, ref_matrix want)
{
    const extent shape = dims3(want.rows, combine->index.shape[1], combine->rows.shape[1]);
    const operand product = output(c, "product", c->dtype, shape, ROWS);
    const moe_product_args args = {sizeof args, combine->rows, combine->index, d_y.device,
                                   product.device};
    RUN(c, moe_product_build(&c->context, &args));
    expect_close(c, product.name, product.host, want, BY_ROW);
}

void combine_run(check *c, const void *data)
{
    const combine_case *row = data;
    const extent tokens = dims2(row->shape.tokens, row->shape.hidden);
    const extent slots = dims2(row->shape.tokens, row->shape.top_k);
    const extent row_shape = dims2(row->shape.rows, row->shape.hidden);
    const moe_dtype weight_type = row->narrow_weights ? c->dtype : check_real(c);
    const operand rows = random_input(c, "rows", c->dtype, row_shape, ROWS, 2);
    const operand d_y = random_input(c, "d_y", c->dtype, tokens, ROWS, 2);
    const operand index =
        input(c, "index", row->int64_ids ? MOE_I64 : MOE_I32, slots, row->slot_layout);
    const operand weights =
        row->unweighted ? (operand){0}
                        : random_input(c, "weights", weight_type, slots, row->slot_layout, 1);
    const operand y = output(c, "y", c->dtype, tokens, ROWS);
    draw_index(c, row, index, weights);
    c->zeros_allowed = row->shape.tokens == 0 || row->shape.rows == 0;

    const ref_matrix source = ref_load(rows.host);
    const ref_matrix at = ref_load(index.host);
    const ref_matrix w = ref_load(weights.host);
    const moe_combine_args args = {sizeof args,  row->index != REPEATS, 0,       rows.device,
                                   index.device, weights.device,        y.device};
    RUN(c, moe_combine_forward(&c->context, &args));
    expect_close(c, y.name, y.host, ref_combine(source, at, w), BY_TOKEN);
    if (row->extras & FORWARD_ONLY)
        return;

    const ref_combine_grads want = ref_combine_backward(source, at, w, ref_load(d_y.host));
    for (gradient_picker picker = {ALL_GRADIENTS, 0}; next_gradients(c, &picker, row->extras);) {
        operand d_rows = {0};
        operand d_weights = {0};
        if (pick_gradient(&picker))
            d_rows = output(c, "d_rows", c->dtype, row_shape, ROWS);
        if (weights.name && pick_gradient(&picker))
            d_weights = output(c, "d_weights", weight_type, slots, row->slot_layout);
        const moe_combine_grads grads = {sizeof grads, d_y.device, d_rows.device, d_weights.device};
        RUN(c, moe_combine_backward(&c->context, &args, &grads));
        if (d_rows.name)
            expect_close(c, d_rows.name, d_rows.host, want.d_rows, BY_ROW);
        expect_tokens(c, d_weights, want.d_weights, false);
    }
    if (row->product)
        expect_product(c, &args, d_y, want.product);
}

const case_table combine_cases = CASE_TABLE("combine", combine_run, cases);
