/* The vector operations that kernels/all.h asks for, in AVX-512: 16 lanes. */
#ifndef MOE_CPU_TIERS_AVX512_H
#define MOE_CPU_TIERS_AVX512_H

#include <immintrin.h>
#include <stdint.h>

typedef float moe_real;
typedef float vec __attribute__((vector_size(64)));
enum { LANES = 16 };

static inline float real_fma(float a, float b, float c)
{
    return __builtin_fmaf(a, b, c);
}

static inline vec vec_fma(vec a, vec b, vec c)
{
    return _mm512_fmadd_ps(a, b, c);
}

static inline vec vec_load_bf16(const uint16_t *from)
{
    const __m512i wide = _mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)from));
    return _mm512_castsi512_ps(_mm512_slli_epi32(wide, 16));
}

static inline vec vec_load_f16(const uint16_t *from)
{
    return _mm512_cvtph_ps(_mm256_loadu_si256((const void *)from));
}

static inline void vec_store_bf16(uint16_t *to, vec value)
{
#ifdef __AVX512BF16__
    _mm256_storeu_si256((void *)to, (__m256i)_mm512_cvtneps_pbh(value));
#else
    const __m512i bits = _mm512_castps_si512(value);
    const __m512i odd = _mm512_and_si512(_mm512_srli_epi32(bits, 16), _mm512_set1_epi32(1));
    const __m512i rounded =
        _mm512_add_epi32(_mm512_add_epi32(bits, odd), _mm512_set1_epi32(0x7fff));
    const __mmask16 is_nan = _mm512_cmp_ps_mask(value, value, _CMP_UNORD_Q);
    const __m512i result = _mm512_mask_or_epi32(rounded, is_nan, bits, _mm512_set1_epi32(0x400000));
    _mm256_storeu_si256((void *)to, _mm512_cvtepi32_epi16(_mm512_srli_epi32(result, 16)));
#endif
}

static inline void vec_store_f16(uint16_t *to, vec value)
{
    _mm256_storeu_si256((void *)to, _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

#define TIER_DECODES
typedef __m512i vec_ints;

static inline vec_ints vec_load_bytes(const uint8_t *from)
{
    return _mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)from));
}

static inline __attribute__((always_inline)) vec vec_look_up(const signed char table[16],
                                                             vec_ints indices)
{
    vec values = {0};
#pragma GCC unroll 16
    for (int i = 0; i < 16; i++)
        values[i] = table[i];
    return _mm512_permutexvar_ps(indices, values);
}

static inline float real_from_half(uint16_t bits)
{
    return _cvtsh_ss(bits);
}

/* See load_fp8. */
#define TIER_FP8_AS_HALVES
static inline __attribute__((always_inline)) void vec_store_fp8_as_halves(uint16_t to[32],
                                                                          const uint8_t *codes)
{
    const __m512i shifted =
        _mm512_slli_epi16(_mm512_cvtepi8_epi16(_mm256_loadu_si256((const void *)codes)), 7);
    const __m512i carried = _mm512_add_epi16(shifted, _mm512_set1_epi16(128));
    const __m512i halves = shifted ^ (carried & _mm512_set1_epi16(0x4000));
    _mm256_storeu_si256((void *)to, _mm512_castsi512_si256(halves));
    _mm256_storeu_si256((void *)(to + LANES), _mm512_extracti64x4_epi64(halves, 1));
}

#define TIER_LOOKS_UP
typedef vec nibble_table;

static inline nibble_table nibble_table_of(const float values[16])
{
    return _mm512_loadu_ps(values);
}

static inline __attribute__((always_inline)) void
vec_look_up_nibbles(vec to[8], const uint8_t *from, nibble_table table)
{
    const __m512i words = _mm512_loadu_si512(from);
#pragma GCC unroll 8
    for (int j = 0; j < 8; j++)
        to[j] = _mm512_permutexvar_ps(_mm512_srli_epi32(words, 4 * j), table);
}

static inline vec vec_pick(const float from[LANES], vec_ints indices)
{
    return _mm512_permutexvar_ps(indices, _mm512_loadu_ps(from));
}

static inline vec vec_load_quads(const float *const quads[4])
{
    return _mm512_insertf32x8(_mm512_castps256_ps512(_mm256_loadu2_m128(quads[1], quads[0])),
                              _mm256_loadu2_m128(quads[3], quads[2]), 1);
}

/* Each round interleaves vector i with vector i + 8, which rotates the 8-bit index of every
 * element by one place; four rounds exchange its halves. */
static inline __attribute__((always_inline)) void vec_transpose(vec square[LANES])
{
    const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
#pragma GCC unroll 4
    for (int round = 0; round < 4; round++) {
        vec mixed[LANES];
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++)
            mixed[i] = _mm512_permutex2var_ps(square[i / 2], i % 2 ? high : low, square[i / 2 + 8]);
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++)
            square[i] = mixed[i];
    }
}

#endif
