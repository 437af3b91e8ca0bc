/* What the decoding kernels share, for plain weights and for quantised ones. */
#ifndef MOE_OPENCL_GEMV_H
#define MOE_OPENCL_GEMV_H

#include "backends/opencl/kernels/row_product.h"

/* The items that share a line which runs along the depth. */
#define LANES (GEMM_ITEMS / ALONG_COLUMNS)

/* Row i, or by ids slot i. Its expert is negative if there is none. */
FUNCTION row_info find_row(const row_product *p, int i)
{
    row_info r = {-1, i, i};
    if (p->ids.dtype) {
        r.row = p->map.slot_to_row ? p->map.slot_to_row[i] : i;
        if (r.row >= 0 && r.row < p->map.rows)
            r.expert = load_below(p->ids, at_slot(p->ids, i), p->map.experts);
    } else if (row_exists(p->map, i)) {
        r.expert = expert_of(p->map, i);
        r.slot = slot_of(p->map, i);
    }
    return r;
}

/* Every item calls this with its part of its line's sum. */
FUNCTION void finish_along(const row_product *p, row_info r, int corner,
                           local real (*parts)[LANES + 1], real sum)
{
    parts[item_index() / LANES][item_index() % LANES] = sum;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (r.expert >= 0 && item_index() < ALONG_COLUMNS) {
        real total = 0;
        for (int i = 0; i < LANES; i++)
            total += parts[item_index()][i];
        finish(p, r, load_weight(p->scale, r.slot), corner + item_index(), total);
    }
}

#endif
