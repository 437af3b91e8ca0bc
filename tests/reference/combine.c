/* Dispatch and combine. */
#include "reference.h"

ref_matrix ref_dispatch(const ref_plan *plan, ref_matrix x)
{
    const ref_matrix rows = ref_zeros(plan->row_to_slot.columns, x.columns);
    for (int64_t r = 0; r < rows.rows; r++) {
        const int64_t slot = (int64_t)plan->row_to_slot.value[r];
        for (int64_t h = 0; slot >= 0 && h < x.columns; h++)
            ref_put(rows, r, h, ref_at(x, slot / plan->top_k, h));
    }
    return rows;
}

static int64_t row_of(ref_matrix rows, ref_matrix index, int64_t slot)
{
    const double row = index.value[slot];
    return row >= 0 && row < (double)rows.rows ? (int64_t)row : -1;
}

ref_matrix ref_combine(ref_matrix rows, ref_matrix index, ref_matrix weights)
{
    const int64_t width = rows.columns;
    const ref_matrix y = ref_zeros(index.rows, width);
    for (int64_t s = 0; s < index.rows * index.columns; s++) {
        const int64_t row = row_of(rows, index, s);
        const double w = weights.value ? weights.value[s] : 1;
        for (int64_t h = 0; row >= 0 && w != 0 && h < width; h++)
            ref_add_term(y, s / index.columns * width + h, w, rows, row * width + h);
    }
    return y;
}

ref_combine_grads ref_combine_backward(ref_matrix rows, ref_matrix index, ref_matrix weights,
                                       ref_matrix d_y)
{
    const int64_t width = rows.columns;
    const ref_combine_grads out = {ref_zeros(rows.rows, width),
                                   ref_zeros(index.rows, index.columns),
                                   ref_zeros(index.rows, index.columns * width)};
    for (int64_t s = 0; s < index.rows * index.columns; s++) {
        const int64_t row = row_of(rows, index, s);
        const double w = weights.value ? weights.value[s] : 1;
        for (int64_t h = 0; row >= 0 && h < width; h++) {
            const int64_t at = s / index.columns * width + h;
            if (w != 0)
                ref_add_term(out.d_rows, row * width + h, w, d_y, at);
            ref_add_term(out.d_weights, s, ref_at(rows, row, h), d_y, at);
            ref_add_term(out.product, s * width + h, ref_at(rows, row, h), d_y, at);
        }
    }
    return out;
}
