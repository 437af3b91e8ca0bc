/* What kernels/int8/panel.h asks for in 8 lanes, but for the dot products. */
#ifndef MOE_CPU_TIERS_INT8_AVX2_H
#define MOE_CPU_TIERS_INT8_AVX2_H

#include "backends/cpu/tiers/avx2.h"

#include <string.h>

typedef uint32_t words __attribute__((vector_size(sizeof(vec))));

static inline __attribute__((always_inline)) void
vec_load_lines(words to[4], const uint8_t *const line[LANES], int64_t offset)
{
    __m256i pairs[4];
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++)
        pairs[i] = _mm256_loadu2_m128i((const void *)(line[i + 4] + offset),
                                       (const void *)(line[i] + offset));
    const __m256i low = _mm256_unpacklo_epi32(pairs[0], pairs[1]);
    const __m256i high = _mm256_unpackhi_epi32(pairs[0], pairs[1]);
    const __m256i next_low = _mm256_unpacklo_epi32(pairs[2], pairs[3]);
    const __m256i next_high = _mm256_unpackhi_epi32(pairs[2], pairs[3]);
    to[0] = (words)_mm256_unpacklo_epi64(low, next_low);
    to[1] = (words)_mm256_unpackhi_epi64(low, next_low);
    to[2] = (words)_mm256_unpacklo_epi64(high, next_high);
    to[3] = (words)_mm256_unpackhi_epi64(high, next_high);
}

static inline words vec_look_up_bytes(const int8_t table[16], words indices)
{
    return (words)_mm256_shuffle_epi8(
        _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table)), (__m256i)indices);
}

static inline vec vec_from_halves(words bits)
{
    const __m256i low = (__m256i)(bits & 0xffff);
    return _mm256_cvtph_ps(
        _mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}

static inline __m256i four_inputs(const int8_t *in)
{
    int32_t four = 0;
    memcpy(&four, in, sizeof four);
    return _mm256_set1_epi32(four);
}

#endif
