/* What kernels/int8/panel.h asks for in 16 lanes. */
#ifndef MOE_CPU_TIERS_INT8_AVX512_H
#define MOE_CPU_TIERS_INT8_AVX512_H

#include "backends/cpu/tiers/avx512.h"

#include <moe/formats.h>
#include <string.h>

typedef uint32_t words __attribute__((vector_size(sizeof(vec))));
enum { TILE_VECTORS = 2 };

static inline __m256i load_two(const uint8_t *const *line, int64_t offset)
{
    return _mm256_loadu2_m128i((const void *)(line[4] + offset), (const void *)(line[0] + offset));
}

static inline __attribute__((always_inline)) void
vec_load_lines(words to[4], const uint8_t *const line[LANES], int64_t offset)
{
    __m512i fours[4];
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++)
        fours[i] = _mm512_inserti64x4(_mm512_castsi256_si512(load_two(line + i, offset)),
                                      load_two(line + i + 8, offset), 1);
    const __m512i low = _mm512_unpacklo_epi32(fours[0], fours[1]);
    const __m512i high = _mm512_unpackhi_epi32(fours[0], fours[1]);
    const __m512i next_low = _mm512_unpacklo_epi32(fours[2], fours[3]);
    const __m512i next_high = _mm512_unpackhi_epi32(fours[2], fours[3]);
    to[0] = (words)_mm512_unpacklo_epi64(low, next_low);
    to[1] = (words)_mm512_unpackhi_epi64(low, next_low);
    to[2] = (words)_mm512_unpacklo_epi64(high, next_high);
    to[3] = (words)_mm512_unpackhi_epi64(high, next_high);
}

static inline words vec_look_up_bytes(const int8_t table[16], words indices)
{
    return (words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table)),
                                      (__m512i)indices);
}

static inline vec vec_from_halves(words bits)
{
    return _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)bits));
}

/* VNNI's micro-kernel, to which AMX's leaves bands of few rows. */
struct panel;
void moe_cpu_multiply_panel_vnni(moe_format format, const struct panel *p, vec *sums);

#endif
