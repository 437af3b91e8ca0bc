/* The blocks that both GEMMs work in: sums [rows,columns] += left [rows,depth] * right
 * [depth,columns]. Both operands are first copied into elements of type `packed`, each holding
 * PACKED_DEPTH steps of depth. The left block is row-major; the right is panels of
 * [depth,TILE_VECTORS vectors].
 *
 * A tier includes one pack_*.h, which defines those two names, pack_left and pack_right; then one
 * multiply_*.h, for STRIP_ROWS, STRIP_UNIT, multiply_strip, multiply_begin and multiply_end. */
#ifndef MOE_CPU_KERNELS_BLOCK_H
#define MOE_CPU_KERNELS_BLOCK_H

#include "backends/cpu/kernels/quant/formats.h"

enum {
    BLOCK_ROWS = 288,
    BLOCK_COLUMNS = 256,
    BLOCK_PACKS = 128, /* the depth, in packed elements */
    BLOCK_DEPTH = BLOCK_PACKS * PACKED_DEPTH,
    MAX_LINES = BLOCK_ROWS,
    PACK_LINES = LANES * PACKED_DEPTH, /* what one call of a packer takes */
    PANEL_COLUMNS = TILE_VECTORS * LANES,
    /* Strides are padded, so that rows do not share the cache's sets. */
    PANEL_SIZE = BLOCK_PACKS * PANEL_COLUMNS + CACHE_LINE / sizeof(packed),
    RIGHT_SIZE = BLOCK_COLUMNS / PANEL_COLUMNS * PANEL_SIZE,
    LEFT_STRIDE = BLOCK_PACKS + CACHE_LINE / sizeof(packed),
    LEFT_SIZE = BLOCK_ROWS * LEFT_STRIDE,
    SUMS_STRIDE = BLOCK_COLUMNS + CACHE_LINE / sizeof(moe_real)
};

_Static_assert(BLOCK_DEPTH <= MAX_LINES && BLOCK_COLUMNS <= MAX_LINES, "a source fits");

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
    int along_depth;   /* else each line is one step of depth */
    quant_lines quant; /* the same lines, if the type is a quantised one */
} source;

/* A few rows of the sums, by all their columns: what one call of the micro-kernel adds to. */
typedef struct strip {
    moe_real *sums;
    const packed *left;
    packed *right;
    int64_t rows; /* at most STRIP_ROWS */
    int64_t columns;
    int64_t depth; /* in packed elements */
    int accumulate;
} strip;

/* Cache lines to prefetch while multiplying. A burst of them would take the buffers that the
 * micro-kernel's own loads need, so they are spread evenly over a strip, in turns. */
typedef struct prefetch_queue {
    const char **lines;
    int64_t count;
    uint64_t position; /* in lines, with FRACTION_BITS more bits */
    uint64_t pace;     /* likewise, for each turn */
} prefetch_queue;

enum { QUEUE_LENGTH = 4096, FRACTION_BITS = 16 };

INLINE void prefetch_later(prefetch_queue *queue, const char *start, int64_t bytes)
{
    const int64_t count = (int64_t)(((uintptr_t)start % CACHE_LINE + bytes - 1) / CACHE_LINE) + 1;
    if (queue->count + count > QUEUE_LENGTH)
        return;
    const char **end = queue->lines + queue->count;
    const char *line = start - (uintptr_t)start % CACHE_LINE;
    for (int64_t i = 0; i < count; i++)
        end[i] = line + i * CACHE_LINE;
    queue->count += count;
}

/* With few turns, the last lines are left to the hardware's prefetcher. */
INLINE void prefetch_over(prefetch_queue *queue, int64_t turns)
{
    queue->pace =
        ((uint64_t)host_min(queue->count, turns) << FRACTION_BITS) / (uint64_t)(turns + 1);
}

/* Asking for a line again costs less than a branch would. */
INLINE void prefetch_turn(prefetch_queue *queue)
{
    __builtin_prefetch(queue->lines[queue->position >> FRACTION_BITS], 0, 2);
    queue->position += queue->pace;
}

#endif
