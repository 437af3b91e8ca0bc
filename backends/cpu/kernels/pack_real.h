/* Packing for operands widened to moe_real. */
#ifndef MOE_CPU_KERNELS_PACK_REAL_H
#define MOE_CPU_KERNELS_PACK_REAL_H

typedef moe_real packed;
enum { PACKED_DEPTH = 1 };

#include "backends/cpu/kernels/block.h"

/* Elements `first` on of a line, with zeros past the block's edges. */
static vec load_edge(const source *from, int64_t line, int64_t first)
{
    moe_real lanes[LANES] = {0};
    if (line < from->lines && first < from->length)
        widen(lanes, from->line[line] + first * from->stride * moe_dtype_bytes(from->dtype),
              from->dtype, from->stride, host_min(LANES, from->length - first));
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

static void pack_left(packed *to, const source *from, int64_t line)
{
    if (!from->along_depth) {
        pack_transposed(to + line, LEFT_STRIDE, from, line);
        return;
    }
    for (int64_t i = line; i < host_min(line + PACK_LINES, from->lines); i++)
        widen(to + i * LEFT_STRIDE, from->line[i], from->dtype, from->stride, from->length);
}

static void pack_right(packed *block, const source *from, int64_t line)
{
    packed *to = packed_column(block, (uint64_t)from->first_column);
    if (from->along_depth) {
        pack_transposed(packed_column(to, (uint64_t)line), PANEL_COLUMNS, from, line);
        if (line + LANES >= from->lines && line % (2 * LANES) == 0) /* zeros end the panel */
            pack_transposed(packed_column(to, (uint64_t)line + LANES), PANEL_COLUMNS, from,
                            line + LANES);
        return;
    }
    const moe_dtype dtype = from->dtype;
    const int64_t whole = whole_vectors(dtype, from->stride, from->length);
    const int64_t padded = host_round_up(from->length, 2 * LANES);
    for (int64_t k = line; k < host_min(line + PACK_LINES, from->lines); k++) {
        const char *elements = from->line[k];
        packed *step = to + k * PANEL_COLUMNS;
        for (int64_t column = 0; column < whole; column += LANES)
            vec_store(packed_column(step, (uint64_t)column), vec_load_as(elements, column, dtype));
        for (int64_t column = whole; column < padded; column += LANES)
            vec_store(packed_column(step, (uint64_t)column), load_edge(from, k, column));
    }
}

INLINE vec multiply_add(const packed *left, vec right, vec sum)
{
    return vec_fma(vec_splat(*left), right, sum);
}

#endif
