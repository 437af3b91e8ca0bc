/* The micro-kernel on vector registers. A tile of TILE_ROWS rows by one panel stays in registers,
 * and each of its sums is one chain in depth order, whatever the tile's height. */
#ifndef MOE_CPU_KERNELS_MULTIPLY_VECTORS_H
#define MOE_CPU_KERNELS_MULTIPLY_VECTORS_H

#include "backends/cpu/kernels/block.h"

enum { STRIP_ROWS = TILE_ROWS, STRIP_UNIT = 1 };

/* Steps of depth to each turn of the loop. A small tile has too few multiplications in one to hide
 * the loop's own instructions. */
enum { TURN_DEPTH = LANES == 8 ? 2 : 1 };

INLINE void multiply_step(int rows, int vectors, vec tile[TILE_ROWS][TILE_VECTORS],
                          const packed *left, const packed *right)
{
    vec factors[TILE_VECTORS];
    UNROLL
    for (int j = 0; j < vectors; j++) {
        factors[j] = vec_load_as(right, j * LANES, REAL);
    }
    UNROLL
    for (int i = 0; i < rows; i++) {
        UNROLL
        for (int j = 0; j < vectors; j++)
            tile[i][j] = multiply_add(left + i * LEFT_STRIDE, factors[j], tile[i][j]);
    }
}

INLINE void multiply_tile(int rows, int vectors, const strip *now, int64_t column,
                          prefetch_queue *queue)
{
    moe_real *sums = now->sums + column;
    const packed *left = now->left;
    const packed *right = packed_column(now->right, (uint64_t)column);
    const int accumulate = now->accumulate;
    vec tile[TILE_ROWS][TILE_VECTORS];
    UNROLL
    for (int i = 0; i < rows; i++) {
        UNROLL
        for (int j = 0; j < vectors; j++) {
            tile[i][j] = (vec){0};
            __builtin_prefetch(sums + i * SUMS_STRIDE + j * LANES, 1);
        }
    }
    prefetch_queue ahead = *queue;
    const int64_t depth = now->depth;
    const packed *const end = left + depth;
#pragma GCC unroll 1
    for (; left + TURN_DEPTH <= end; left += TURN_DEPTH, right += TURN_DEPTH * PANEL_COLUMNS) {
        prefetch_turn(&ahead);
        UNROLL
        for (int k = 0; k < TURN_DEPTH; k++)
            multiply_step(rows, vectors, tile, left + k, right + k * PANEL_COLUMNS);
    }
#pragma GCC unroll 1
    for (; TURN_DEPTH > 1 && left < end; left++, right += PANEL_COLUMNS)
        multiply_step(rows, vectors, tile, left, right);
    queue->position = ahead.position;
    UNROLL
    for (int i = 0; i < rows; i++) {
        UNROLL
        for (int j = 0; j < vectors; j++) {
            moe_real *sum = sums + i * SUMS_STRIDE + j * LANES;
            vec_store(sum, accumulate ? vec_load(sum) + tile[i][j] : tile[i][j]);
        }
    }
}

static __attribute__((noinline)) void multiply_strip(const strip *now, prefetch_queue *queue)
{
    prefetch_over(queue, moe_divide_up(now->columns, PANEL_COLUMNS) * (now->depth / TURN_DEPTH));
    for (int64_t column = 0; column < now->columns; column += PANEL_COLUMNS) {
        const int is_narrow = TILE_VECTORS == 2 || now->columns - column <= 2 * LANES;
        /* One copy of the kernel for each height and width. */
        UNROLL
        for (int rows = 1; rows <= TILE_ROWS; rows++) {
            if (rows == now->rows && is_narrow)
                multiply_tile(rows, 2, now, column, queue);
            else if (rows == now->rows)
                multiply_tile(rows, TILE_VECTORS, now, column, queue);
        }
    }
}

static void multiply_begin(void)
{
}

static void multiply_end(void)
{
}

#endif
