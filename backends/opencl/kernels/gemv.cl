/* The row GEMM for a few rows, where the work is reading weights. A work-group makes some columns
 * of one row, its items sharing the depth. There is a kernel for each way that a weight can lie. */
#include "backends/opencl/kernels/gemv.h"

#define IN_FLIGHT 8
#define LEVELS (GEMM_ITEMS / (ACROSS_COLUMNS / 4))

KERNEL(GEMM_ITEMS) void gemv_along(ROW_PRODUCT)
{
    local real parts[ALONG_COLUMNS][LANES + 1];
    OPEN_ROW_PRODUCT;
    /* Rows vary fastest, so that those of one expert meet its weights in the cache. */
    const row_info r = find_row(&p, group_index() % map.rows);
    const int corner = group_index() / map.rows * ALONG_COLUMNS, line = item_index() / LANES;
    real4 sum = 0;
    if (r.expert >= 0 && corner + line < out.columns) {
        global const storage *x = input_of(&p, r);
        global const storage *w = elements(weight) + at(weight, r.expert, corner + line);
        const int whole = packed ? in.columns / 4 : 0; /* quads */
        for (int first = item_index() % LANES; first < whole; first += IN_FLIGHT * LANES) {
            quad loaded[IN_FLIGHT];
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; i++)
                loaded[i] = ((global const quad *)w)[min(first + i * LANES, whole - 1)];
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; i++) {
                const quad input = ((global const quad *)x)[min(first + i * LANES, whole - 1)];
                sum = first + i * LANES < whole ? sum + widen(input) * widen(loaded[i]) : sum;
            }
        }
        for (int d = 4 * (whole + item_index() % LANES); d < in.columns; d += 4 * LANES)
            sum +=
                widen(load_quad(x + d, 1, in.columns - d, false)) *
                widen(load_quad(w + d * weight.stride[2], weight.stride[2], in.columns - d, false));
    }
    finish_along(&p, r, corner, parts, sum.x + sum.y + sum.z + sum.w);
}

KERNEL(GEMM_ITEMS) void gemv_across(ROW_PRODUCT)
{
    local real parts[LEVELS][ACROSS_COLUMNS];
    OPEN_ROW_PRODUCT;
    const row_info r = find_row(&p, group_index() % map.rows);
    const int corner = group_index() / map.rows * ACROSS_COLUMNS;
    const int level = item_index() / (ACROSS_COLUMNS / 4),
              within = item_index() % (ACROSS_COLUMNS / 4);
    const int count = out.columns - corner - 4 * within;
    real4 sum = 0;
    if (r.expert >= 0 && count > 0) {
        global const storage *x = input_of(&p, r);
        global const storage *w = elements(weight) + at(weight, r.expert, corner + 4 * within);
        int d = level;
#pragma unroll 8
        for (const int end = packed && count >= 4 ? in.columns : 0; d < end; d += LEVELS)
            sum += widen((quad)x[d]).x * widen(load_quad(w + d * weight.stride[2], 1, 4, true));
        for (; d < in.columns; d += LEVELS)
            sum +=
                widen((quad)x[d]).x * widen(load_quad(w + d * weight.stride[2], 1, count, false));
    }
    vstore4(sum, within, parts[level]);
    barrier(CLK_LOCAL_MEM_FENCE);
    if (r.expert >= 0 && item_index() < ACROSS_COLUMNS) {
        real total = 0;
        for (int i = 0; i < LEVELS; i++)
            total += parts[i][item_index()];
        finish(&p, r, load_weight(scale, r.slot), corner + item_index(), total);
    }
}
