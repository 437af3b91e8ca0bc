/* The blocks that both GEMMs work in: sums [rows,columns] += left [rows,depth] * right
 * [depth,columns]. Both operands are first copied into elements of type `packed`, each holding
 * PACKED_DEPTH steps of depth. The left block is row-major; the right is panels of [depth,2
 * vectors].
 *
 * A tier includes one pack_*.h, which defines those two names, pack_left and pack_right; then one
 * multiply_*.h, for multiply_panel, multiply_begin and multiply_end. */
#ifndef MOE_CPU_KERNELS_BLOCK_H
#define MOE_CPU_KERNELS_BLOCK_H

#include "backends/cpu/kernels/span.h"

enum {
    BLOCK_ROWS = 288,
    BLOCK_COLUMNS = 256,
    BLOCK_PACKS = 256, /* the depth, in packed elements */
    BLOCK_DEPTH = BLOCK_PACKS * PACKED_DEPTH,
    MAX_LINES = BLOCK_ROWS > BLOCK_DEPTH ? BLOCK_ROWS : BLOCK_DEPTH,
    PACK_LINES = LANES * PACKED_DEPTH, /* what one call of a packer takes */
    PANEL_COLUMNS = 2 * LANES,
    /* Strides are padded, so that rows do not share the cache's sets. */
    PANEL_SIZE = BLOCK_PACKS * PANEL_COLUMNS + CACHE_LINE / sizeof(packed),
    RIGHT_SIZE = BLOCK_COLUMNS / PANEL_COLUMNS * PANEL_SIZE,
    LEFT_STRIDE = BLOCK_PACKS + CACHE_LINE / sizeof(packed),
    LEFT_SIZE = BLOCK_ROWS * LEFT_STRIDE,
    SUMS_STRIDE = BLOCK_COLUMNS + CACHE_LINE / sizeof(moe_real)
};

INLINE packed *packed_column(packed *block, uint64_t column)
{
    return block + column / PANEL_COLUMNS * PANEL_SIZE + column % PANEL_COLUMNS;
}

/* Where an operand's block lies: `lines` runs of `length` elements. A gather is a choice of lines.
 */
typedef struct source {
    const char *line[MAX_LINES];
    int64_t lines;
    int64_t length;
    int64_t stride;       /* between a line's elements */
    int64_t first_column; /* in the sums, for a right operand: a multiple of PANEL_COLUMNS */
    moe_dtype dtype;
    int along_depth; /* else each line is one step of depth */
} source;

/* Addresses to prefetch while multiplying, one cache line each. */
typedef struct prefetch_queue {
    const char **next;
    const char **end;
} prefetch_queue;

INLINE void prefetch_one(prefetch_queue *queue)
{
    if (queue->next < queue->end)
        __builtin_prefetch(*queue->next++, 0, 2);
}

#endif
