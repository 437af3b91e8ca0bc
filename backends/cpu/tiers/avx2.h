/* The vector operations that kernels/all.h asks for, in AVX2: 8 lanes. */
#ifndef MOE_CPU_TIERS_AVX2_H
#define MOE_CPU_TIERS_AVX2_H

#include <immintrin.h>
#include <stdint.h>

typedef float moe_real;
typedef float vec __attribute__((vector_size(32)));
enum { LANES = 8, TILE_ROWS = 6, TILE_VECTORS = 2 };
#define TIER_NEAR_PREFETCH 2304 /* reads a tenth faster on AMD processors */

static inline float real_fma(float a, float b, float c)
{
    return __builtin_fmaf(a, b, c);
}

static inline vec vec_fma(vec a, vec b, vec c)
{
    return _mm256_fmadd_ps(a, b, c);
}

static inline vec vec_load_bf16(const uint16_t *from)
{
    const __m256i wide = _mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)from));
    return _mm256_castsi256_ps(_mm256_slli_epi32(wide, 16));
}

static inline vec vec_load_f16(const uint16_t *from)
{
    return _mm256_cvtph_ps(_mm_loadu_si128((const void *)from));
}

static inline void vec_store_bf16(uint16_t *to, vec value)
{
    const __m256i bits = _mm256_castps_si256(value);
    const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    const __m256i rounded =
        _mm256_add_epi32(_mm256_add_epi32(bits, odd), _mm256_set1_epi32(0x7fff));
    const __m256i quiet = _mm256_or_si256(bits, _mm256_set1_epi32(0x400000));
    const __m256i is_nan = _mm256_castps_si256(_mm256_cmp_ps(value, value, _CMP_UNORD_Q));
    const __m256i high = _mm256_srli_epi32(_mm256_blendv_epi8(rounded, quiet, is_nan), 16);
    _mm_storeu_si128((void *)to, _mm_packus_epi32(_mm256_castsi256_si128(high),
                                                  _mm256_extracti128_si256(high, 1)));
}

static inline void vec_store_f16(uint16_t *to, vec value)
{
    _mm_storeu_si128((void *)to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

static inline __attribute__((always_inline)) void vec_transpose(vec square[LANES])
{
    vec quads[LANES];
#pragma GCC unroll 2
    for (int i = 0; i < LANES; i += 4) {
        const vec low = _mm256_unpacklo_ps(square[i], square[i + 1]);
        const vec high = _mm256_unpackhi_ps(square[i], square[i + 1]);
        const vec next_low = _mm256_unpacklo_ps(square[i + 2], square[i + 3]);
        const vec next_high = _mm256_unpackhi_ps(square[i + 2], square[i + 3]);
        quads[i] = _mm256_shuffle_ps(low, next_low, 0x44);
        quads[i + 1] = _mm256_shuffle_ps(low, next_low, 0xee);
        quads[i + 2] = _mm256_shuffle_ps(high, next_high, 0x44);
        quads[i + 3] = _mm256_shuffle_ps(high, next_high, 0xee);
    }
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++) {
        square[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
        square[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
    }
}

#define TIER_DECODES
typedef __m256i vec_ints;

static inline vec_ints vec_load_bytes(const uint8_t *from)
{
    return _mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)from));
}

/* Each index goes to the top byte of its lane, so that a shift extends what it finds. */
static inline __attribute__((always_inline)) vec vec_look_up(const signed char table[16],
                                                             vec_ints indices)
{
    const __m256i values = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table));
    const __m256i found = _mm256_shuffle_epi8(values, _mm256_slli_epi32(indices, 24));
    return _mm256_cvtepi32_ps(_mm256_srai_epi32(found, 24));
}

static inline float real_from_half(uint16_t bits)
{
    return _cvtsh_ss(bits);
}

/* See load_fp8. AMD processors convert twice as fast from memory as from a register. */
#define TIER_FP8_AS_HALVES
static inline __attribute__((always_inline)) void vec_store_fp8_as_halves(uint16_t to[16],
                                                                          const uint8_t *codes)
{
    const __m256i shifted =
        _mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_si128((const void *)codes)), 7);
    const __m256i carried = _mm256_add_epi16(shifted, _mm256_set1_epi16(128));
    _mm256_storeu_si256((void *)to, shifted ^ (carried & _mm256_set1_epi16(0x4000)));
    __asm__("" : "+m"(*(uint16_t(*)[16])to));
}

/* A whole run of codes in fewer instructions still: the even ones and then the odd, which need no
 * shuffle. NaN comes out as a number, so the largest bytes are noted, signed and unsigned. */
#define TIER_PARTS_FP8
typedef struct largest_codes {
    __m256i as_signed, as_unsigned;
} largest_codes;

static inline __attribute__((always_inline)) void
vec_store_fp8_run(uint16_t to[32], const uint8_t *codes, largest_codes *largest)
{
    const __m256i bytes = _mm256_loadu_si256((const void *)codes);
    const __m256i kept = _mm256_set1_epi16((short)0xbf80);
    _mm256_storeu_si256((void *)to, _mm256_maddubs_epi16(_mm256_set1_epi16(128), bytes) & kept);
    _mm256_storeu_si256((void *)(to + 16), _mm256_srai_epi16(bytes, 1) & kept);
    largest->as_signed = _mm256_max_epi8(largest->as_signed, bytes);
    largest->as_unsigned = _mm256_max_epu8(largest->as_unsigned, bytes);
    __asm__("" : "+m"(*(uint16_t(*)[32])to), "+x"(largest->as_signed), "+x"(largest->as_unsigned));
}

static inline int has_nan_code(largest_codes largest)
{
    return _mm256_movemask_epi8(_mm256_cmpeq_epi8(largest.as_signed, _mm256_set1_epi8(127)) |
                                _mm256_cmpeq_epi8(largest.as_unsigned, _mm256_set1_epi8(-1)));
}

/* The values have 16 bits, so a byte shuffle looks up each half. */
#define TIER_LOOKS_UP
#define TIER_INTEGER_ROWS 2
typedef struct nibble_table {
    __m256i low, high;
} nibble_table;

static inline nibble_table nibble_table_of(const float values[16])
{
    uint8_t bytes[2][16];
    for (int i = 0; i < 32; i++)
        bytes[i % 2][i / 2] = ((const uint8_t *)&values[i / 2])[2 + i % 2];
    return (nibble_table){_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)bytes[0])),
                          _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)bytes[1]))};
}

static inline __attribute__((always_inline)) void
vec_look_up_nibbles(vec to[8], const uint8_t *from, nibble_table table)
{
    const __m128i order = _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
    const __m256i bytes = _mm256_shuffle_epi8(_mm256_loadu_si256((const void *)from),
                                              _mm256_broadcastsi128_si256(order));
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++) {
        const __m256i nibbles =
            _mm256_and_si256(i % 2 ? _mm256_srli_epi16(bytes, 4) : bytes, _mm256_set1_epi8(15));
        const __m256i low = _mm256_shuffle_epi8(table.low, nibbles);
        const __m256i high = _mm256_shuffle_epi8(table.high, nibbles);
        const __m256i pairs =
            i < 2 ? _mm256_unpacklo_epi8(low, high) : _mm256_unpackhi_epi8(low, high);
        to[i / 2 * 4 + i % 2] = _mm256_castsi256_ps(_mm256_slli_epi32(pairs, 16));
        to[i / 2 * 4 + i % 2 + 2] =
            _mm256_castsi256_ps(_mm256_and_si256(pairs, _mm256_set1_epi32(-0x10000)));
    }
}

static inline vec vec_pick(const float from[LANES], vec_ints indices)
{
    return _mm256_permutevar8x32_ps(_mm256_loadu_ps(from), indices);
}

static inline vec vec_load_quads(const float *const quads[2])
{
    return _mm256_loadu2_m128(quads[1], quads[0]);
}

#endif
