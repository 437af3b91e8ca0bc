/* The micro-kernel on vector registers. A tile of TILE_ROWS rows by one panel stays in registers,
 * and each of its sums is one chain in depth order, whatever the tile's height. */
#ifndef MOE_CPU_KERNELS_MULTIPLY_VECTORS_H
#define MOE_CPU_KERNELS_MULTIPLY_VECTORS_H

#include "backends/cpu/kernels/block.h"

INLINE void multiply_step(int rows, vec tile[TILE_ROWS][2], const packed *left, const packed *right)
{
    const vec low = vec_load_as(right, 0, REAL);
    const vec high = vec_load_as(right, LANES, REAL);
    UNROLL
    for (int64_t i = 0; i < rows; i++) {
        tile[i][0] = multiply_add(left + i * LEFT_STRIDE, low, tile[i][0]);
        tile[i][1] = multiply_add(left + i * LEFT_STRIDE, high, tile[i][1]);
    }
}

INLINE void multiply_tile(int rows, moe_real *sums, const packed *left, const packed *right,
                          int64_t depth, int accumulate, prefetch_queue *queue)
{
    vec tile[TILE_ROWS][2];
    UNROLL
    for (int64_t i = 0; i < rows; i++) {
        tile[i][0] = tile[i][1] = (vec){0};
        __builtin_prefetch(sums + i * SUMS_STRIDE, 1);
        __builtin_prefetch(sums + i * SUMS_STRIDE + LANES, 1);
    }
    prefetch_queue ahead = *queue;
    int64_t k = 0;
    for (; k + 2 <= depth; k += 2) {
        prefetch_one(&ahead);
        multiply_step(rows, tile, left + k, right + k * PANEL_COLUMNS);
        multiply_step(rows, tile, left + k + 1, right + (k + 1) * PANEL_COLUMNS);
    }
    if (k < depth)
        multiply_step(rows, tile, left + k, right + k * PANEL_COLUMNS);
    *queue = ahead;
    UNROLL
    for (int64_t i = 0; i < rows; i++) {
        moe_real *row = sums + i * SUMS_STRIDE;
        vec_store(row, accumulate ? vec_load(row) + tile[i][0] : tile[i][0]);
        vec_store(row + LANES, accumulate ? vec_load(row + LANES) + tile[i][1] : tile[i][1]);
    }
}

/* One panel of the sums, from `column` on. The rows are shared evenly among its tiles. */
static void multiply_panel(moe_real *sums, const packed *left, packed *right, int64_t column,
                           int64_t rows, int64_t depth, int accumulate, prefetch_queue *queue)
{
    const packed *panel = packed_column(right, (uint64_t)column);
    int64_t row = 0;
    for (int tiles = (int)host_divide_up(rows, TILE_ROWS); tiles > 0; tiles--) {
        const int height = (int)(rows - row) / tiles;
        UNROLL /* one copy of the kernel for each height */
            for (int fixed = 1; fixed <= TILE_ROWS; fixed++) if (fixed == height)
                multiply_tile(fixed, sums + row * SUMS_STRIDE + column, left + row * LEFT_STRIDE,
                              panel, depth, accumulate, queue);
        row += height;
    }
}

static void multiply_begin(void)
{
}

static void multiply_end(void)
{
}

#endif
