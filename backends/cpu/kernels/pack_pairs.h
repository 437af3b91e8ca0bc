/* Packing for the bf16 dot-product instructions, whose 32-bit element is two steps of depth. Blocks
 * move in squares of 16 by 16 pairs, and depth is filled up with zeros to a whole square. */
#ifndef MOE_CPU_KERNELS_PACK_PAIRS_H
#define MOE_CPU_KERNELS_PACK_PAIRS_H

#include "backends/cpu/tiers/avx512.h"

typedef uint32_t packed;
enum { PACKED_DEPTH = 2 };

#include "backends/cpu/kernels/block.h"

static __m512i load_strided(const uint16_t *from, int64_t stride, int64_t count)
{
    uint16_t elements[PACK_LINES] = {0};
    for (int64_t i = 0; i < count; i++)
        elements[i] = from[i * stride];
    return _mm512_loadu_si512(elements);
}

/* 32 elements of a line from `first` on, with zeros past the block's edges. */
INLINE __m512i load_run(const source *from, int64_t line, int64_t first, int is_whole)
{
    if (!is_whole && line >= from->lines)
        return _mm512_setzero_si512();
    const uint16_t *elements = (const uint16_t *)from->line[line];
    if (is_whole)
        return _mm512_loadu_si512(elements + first);
    const int64_t count = host_min(PACK_LINES, from->length - first);
    if (from->stride != 1)
        return load_strided(elements + first * from->stride, from->stride, count);
    return _mm512_maskz_loadu_epi16((__mmask32)((1ULL << count) - 1), elements + first);
}

/* One of the two squares in 32 lines by 32 elements. If lines run along the depth, vector i is the
 * pairs of one line. If not, it is pair i of 16 elements, woven from two lines. */
INLINE void load_square(vec square[LANES], const source *from, int64_t line, int64_t first,
                        int half, int along_depth, int is_whole)
{
    const __m512i lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    const __m512i own = _mm512_add_epi32(lanes, _mm512_set1_epi32(half * LANES));
    const __m512i other = _mm512_add_epi32(own, _mm512_set1_epi32(PACK_LINES));
    const __m512i weave = _mm512_or_si512(own, _mm512_slli_epi32(other, 16));
    UNROLL
    for (int i = 0; i < LANES; i++)
        if (along_depth)
            square[i] = (vec)load_run(from, line + half * LANES + i, first, is_whole);
        else
            square[i] =
                (vec)_mm512_permutex2var_epi16(load_run(from, line + 2 * i, first, is_whole), weave,
                                               load_run(from, line + 2 * i + 1, first, is_whole));
}

INLINE void pack_squares(packed *block, const source *from, int64_t line, int64_t first,
                         int is_left, int along_depth, int is_whole)
{
    const int64_t pair = (along_depth ? first : line) / PACKED_DEPTH;
    const int64_t stride = is_left ? LEFT_STRIDE : PANEL_COLUMNS;
    for (int half = 0; half < 2; half++) {
        const int64_t across = (along_depth ? line : first) + half * LANES;
        packed *to = is_left ? block + across * stride + pair
                             : packed_column(block, from->first_column + across) + pair * stride;
        vec square[LANES];
        load_square(square, from, line, first, half, along_depth, is_whole);
        if (along_depth != is_left)
            vec_transpose(square);
        UNROLL
        for (int i = 0; i < LANES; i++)
            _mm512_store_ps(to + i * stride, square[i]);
    }
}

static void pack_edge(packed *block, const source *from, int64_t line, int64_t first, int is_left)
{
    pack_squares(block, from, line, first, is_left, from->along_depth, 0);
}

INLINE void pack_lines(packed *block, const source *from, int64_t line, int is_left)
{
    const int has_squares = line + PACK_LINES <= from->lines && from->stride == 1;
    for (int64_t first = 0; first < from->length; first += PACK_LINES)
        if (!has_squares || first + PACK_LINES > from->length)
            pack_edge(block, from, line, first, is_left);
        else if (from->along_depth)
            pack_squares(block, from, line, first, is_left, 1, 1);
        else
            pack_squares(block, from, line, first, is_left, 0, 1);
}

static void pack_left(packed *block, const source *from, int64_t line)
{
    pack_lines(block, from, line, 1);
}

static void pack_right(packed *block, const source *from, int64_t line)
{
    pack_lines(block, from, line, 0);
}

INLINE vec multiply_add(const packed *left, vec right, vec sum)
{
    return _mm512_dpbf16_ps(sum, (__m512bh)_mm512_set1_epi32((int)*left), (__m512bh)right);
}

#endif
