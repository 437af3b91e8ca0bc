/* The small kernels that several lowerings share. Each copes with having no rows, which drivers
 * never see. */
#ifndef MOE_CORE_RUNTIME_KERNELS_H
#define MOE_CORE_RUNTIME_KERNELS_H

#include "core/runtime/call.h"

/* One group of `rows` rows. */
static inline moe_row_map moe_dense_map(int64_t rows)
{
    return (moe_row_map){.rows = rows, .experts = 1, .top_k = 1};
}

/* Where a place is the row itself under `map`, says so: that keeps descriptors plain. */
moe_place moe_simplest_place(const moe_row_map *map, moe_place at);

/* Sets every element of `out`, if it is present. */
void moe_fill(moe_call *call, moe_tensor out, int32_t value);

/* Zeroes the places of `out` that belong to no row. */
void moe_fill_absent(moe_call *call, const moe_row_map *map, moe_place at, moe_tensor out);

void moe_gather(moe_call *call, moe_gather_desc desc);

/* `in` in row order, times `scale` if that is present: `in` itself, or a copy on the workspace. */
moe_tensor moe_gather_rows(moe_call *call, const moe_row_map *map, moe_tensor in, moe_place at,
                           moe_tensor scale);

void moe_dispatch(moe_call *call, moe_dispatch_desc desc);
void moe_combine(moe_call *call, moe_combine_desc desc);
void moe_row_dot(moe_call *call, moe_row_dot_desc desc);
void moe_column_sum(moe_call *call, const char *step, moe_column_sum_desc desc);
void moe_activate(moe_call *call, moe_activation_desc desc);
void moe_activate_grad(moe_call *call, moe_activation_grad_desc desc);

#endif
