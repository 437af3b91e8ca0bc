/* Packing and the micro-kernel for operands widened to moe_real. The left block is row-major. The
 * right block is panels of [depth,2 vectors]. A tile of TILE_ROWS rows by one panel stays in
 * registers, and each of its sums is one chain in depth order, whatever the tile's height. */
#ifndef MOE_CPU_KERNELS_MULTIPLY_REAL_H
#define MOE_CPU_KERNELS_MULTIPLY_REAL_H

#include "backends/cpu/kernels/block.h"

typedef moe_real packed;

enum {
    PACK_LINES = LANES,
    PANEL_COLUMNS = 2 * LANES,
    PANEL_SIZE = BLOCK_DEPTH * PANEL_COLUMNS + CACHE_LINE / sizeof(packed),
    RIGHT_SIZE = BLOCK_COLUMNS / PANEL_COLUMNS * PANEL_SIZE,
    LEFT_STRIDE = BLOCK_DEPTH + CACHE_LINE / sizeof(packed),
    LEFT_SIZE = BLOCK_ROWS * LEFT_STRIDE
};

/* Elements `first` on of a line, with zeros past the block's edges. */
static vec load_edge(const source *from, int64_t line, int64_t first)
{
    moe_real lanes[LANES] = {0};
    if (line < from->lines && first < from->length)
        widen(lanes, from->line[line] + first * from->stride * host_bytes(from->dtype), from->dtype,
              from->stride, host_min(LANES, from->length - first));
    return vec_load(lanes);
}

INLINE void store_transposed(packed *to, int64_t stride, vec square[LANES])
{
    vec_transpose(square);
    UNROLL
    for (int i = 0; i < LANES; i++)
        vec_store(to + i * stride, square[i]);
}

INLINE void transpose_whole(packed *to, int64_t stride, const char *const *lines, int64_t length,
                            moe_dtype dtype)
{
    for (int64_t first = 0; first < length; first += LANES) {
        vec square[LANES];
        UNROLL
        for (int i = 0; i < LANES; i++)
            square[i] = vec_load_as(lines[i], first, dtype);
        store_transposed(to + first * stride, stride, square);
    }
}

/* to[j * stride + i] = element j of line `line + i`, for LANES lines. */
static void pack_transposed(packed *to, int64_t stride, const source *from, int64_t line)
{
    const int64_t whole =
        line + LANES <= from->lines ? whole_vectors(from->dtype, from->stride, from->length) : 0;
    if (from->dtype == MOE_BF16)
        transpose_whole(to, stride, from->line + line, whole, MOE_BF16);
    else if (from->dtype == MOE_F16)
        transpose_whole(to, stride, from->line + line, whole, MOE_F16);
    else
        transpose_whole(to, stride, from->line + line, whole, REAL);
    for (int64_t first = whole; first < from->length; first += LANES) {
        vec square[LANES];
        for (int i = 0; i < LANES; i++)
            square[i] = load_edge(from, line + i, first);
        store_transposed(to + first * stride, stride, square);
    }
}

/* The two packers take PACK_LINES lines, from `line` on. */
static void pack_left(packed *to, const source *from, int64_t line)
{
    if (!from->along_depth) {
        pack_transposed(to + line, LEFT_STRIDE, from, line);
        return;
    }
    for (int64_t i = line; i < host_min(line + PACK_LINES, from->lines); i++)
        widen(to + i * LEFT_STRIDE, from->line[i], from->dtype, from->stride, from->length);
}

INLINE packed *packed_column(packed *block, uint64_t column)
{
    return block + column / PANEL_COLUMNS * PANEL_SIZE + column % PANEL_COLUMNS;
}

static void pack_right(packed *block, const source *from, int64_t line)
{
    packed *to = packed_column(block, (uint64_t)from->first_column);
    if (from->along_depth) {
        pack_transposed(packed_column(to, (uint64_t)line), PANEL_COLUMNS, from, line);
        if (line + LANES >= from->lines && line % PANEL_COLUMNS == 0) /* zeros end the panel */
            pack_transposed(packed_column(to, (uint64_t)line + LANES), PANEL_COLUMNS, from,
                            line + LANES);
        return;
    }
    const moe_dtype dtype = from->dtype;
    const int64_t whole = whole_vectors(dtype, from->stride, from->length);
    const int64_t padded = host_round_up(from->length, PANEL_COLUMNS);
    for (int64_t k = line; k < host_min(line + PACK_LINES, from->lines); k++) {
        const char *elements = from->line[k];
        packed *step = to + k * PANEL_COLUMNS;
        for (int64_t column = 0; column < whole; column += LANES)
            vec_store(packed_column(step, (uint64_t)column), vec_load_as(elements, column, dtype));
        for (int64_t column = whole; column < padded; column += LANES)
            vec_store(packed_column(step, (uint64_t)column), load_edge(from, k, column));
    }
}

INLINE void multiply_step(int rows, vec tile[TILE_ROWS][2], const packed *left, const packed *right)
{
    const vec low = vec_load(right);
    const vec high = vec_load(right + LANES);
    UNROLL
    for (int64_t i = 0; i < rows; i++) {
        const vec factor = vec_splat(left[i * LEFT_STRIDE]);
        tile[i][0] = vec_fma(factor, low, tile[i][0]);
        tile[i][1] = vec_fma(factor, high, tile[i][1]);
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
        UNROLL
        for (int fixed = 1; fixed <= TILE_ROWS;
             fixed++) /* one copy of the kernel for each height */
            if (fixed == height)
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
