/* The blocks that both GEMMs work in: sums [rows,columns] += left [rows,depth] * right
 * [depth,columns]. A tier packs them and multiplies the packed copies, by defining:
 *
 *   packed, PACK_LINES      the packed element, and how many lines it packs together
 *   LEFT_SIZE, RIGHT_SIZE   the elements in a packed block of each operand
 *   PANEL_COLUMNS           the columns that it multiplies at a time
 *   pack_left, pack_right, multiply_panel, multiply_begin and multiply_end */
#ifndef MOE_CPU_KERNELS_BLOCK_H
#define MOE_CPU_KERNELS_BLOCK_H

#include "backends/cpu/kernels/span.h"

enum {
    BLOCK_ROWS = 288,
    BLOCK_COLUMNS = 256,
    BLOCK_DEPTH = 256,
    MAX_LINES = BLOCK_ROWS,
    /* Padded, so that rows do not share the cache's sets. */
    SUMS_STRIDE = BLOCK_COLUMNS + CACHE_LINE / sizeof(moe_real)
};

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
