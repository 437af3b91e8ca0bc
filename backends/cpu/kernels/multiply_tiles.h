/* The micro-kernel on AMX. Every tile register is 16 by 16 elements: 0 to 3 hold 32 rows by one
 * panel of sums, 4 and 5 the left operand, and 6 and 7 the right. The strip's left rows stay in the
 * first-level cache while the right block streams past. Rows past the last give unread sums. */
#ifndef MOE_CPU_KERNELS_MULTIPLY_TILES_H
#define MOE_CPU_KERNELS_MULTIPLY_TILES_H

#include "backends/cpu/kernels/block.h"
#include "backends/cpu/kernels/tiles.h"

enum {
    STRIP_ROWS = 2 * LANES,
    STRIP_UNIT = LANES,
    SUMS_BYTES = SUMS_STRIDE * sizeof(moe_real),
    LEFT_BYTES = LEFT_STRIDE * sizeof(packed),
    PANEL_BYTES = PANEL_COLUMNS * sizeof(packed)
};

INLINE void multiply_tiles(int is_tall, moe_real *sums, const packed *left, const packed *right,
                           int64_t depth, int accumulate, prefetch_queue *queue, int64_t prefetches)
{
    moe_real *lower = sums + LANES * SUMS_STRIDE;
    if (accumulate) {
        _tile_loadd(0, sums, SUMS_BYTES);
        _tile_loadd(1, sums + LANES, SUMS_BYTES);
    } else {
        _tile_zero(0);
        _tile_zero(1);
    }
    if (is_tall && accumulate) {
        _tile_loadd(2, lower, SUMS_BYTES);
        _tile_loadd(3, lower + LANES, SUMS_BYTES);
    } else if (is_tall) {
        _tile_zero(2);
        _tile_zero(3);
    }
    for (int64_t k = 0; k < depth; k += LANES) {
        _tile_loadd(4, left + k, LEFT_BYTES);
        _tile_stream_loadd(6, right + k * PANEL_COLUMNS, PANEL_BYTES);
        _tile_dpbf16ps(0, 4, 6);
        _tile_stream_loadd(7, right + k * PANEL_COLUMNS + LANES, PANEL_BYTES);
        _tile_dpbf16ps(1, 4, 7);
        if (is_tall) {
            _tile_loadd(5, left + LANES * LEFT_STRIDE + k, LEFT_BYTES);
            _tile_dpbf16ps(2, 5, 6);
            _tile_dpbf16ps(3, 5, 7);
        }
        for (int64_t i = 0; i < prefetches; i++)
            prefetch_turn(queue);
    }
    _tile_stored(0, sums, SUMS_BYTES);
    _tile_stored(1, sums + LANES, SUMS_BYTES);
    if (is_tall) {
        _tile_stored(2, lower, SUMS_BYTES);
        _tile_stored(3, lower + LANES, SUMS_BYTES);
    }
}

static void multiply_strip(const strip *part, prefetch_queue *queue)
{
    const strip now = *part;
    const int64_t turns =
        moe_divide_up(now.columns, PANEL_COLUMNS) * moe_divide_up(now.depth, LANES);
    const int64_t prefetches = turns ? moe_divide_up(queue->count, turns) : 0;
    prefetch_queue ahead = *queue;
    prefetch_over(&ahead, turns * prefetches);
    finish_stores();
    for (int64_t column = 0; column < now.columns; column += PANEL_COLUMNS)
        multiply_tiles(now.rows > LANES, now.sums + column, now.left,
                       packed_column(now.right, (uint64_t)column), now.depth, now.accumulate,
                       &ahead, prefetches);
    finish_stores();
}

static void multiply_begin(void)
{
    const tile_shape whole = {TILE_LINES, sizeof(vec)};
    set_tile_shapes((tile_shape[]){whole, whole, whole, whole, whole, whole, whole, whole});
}

static void multiply_end(void)
{
    restore_tile_shapes();
}

#endif
