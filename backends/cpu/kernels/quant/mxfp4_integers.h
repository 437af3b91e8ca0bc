/* MXFP4 dot products in AVX2's integers, which take a third fewer instructions and lose nothing.
 * Twice a code's value is a signed byte, and a bf16 input is an unsigned byte times a signed power
 * of two. Relative to the largest of a word's eight inputs, that power nearly always fits in 16
 * bits, and the word's sum is then exact in 32. */
#ifndef MOE_CPU_KERNELS_QUANT_MXFP4_INTEGERS_H
#define MOE_CPU_KERNELS_QUANT_MXFP4_INTEGERS_H

#include "backends/cpu/kernels/span.h"

enum { MOST_SHIFT = 14, WORD_QUARTERS = 4 };

typedef uint32_t words __attribute__((vector_size(sizeof(vec))));

/* One load's inputs. Quarter q is codes q and q + 4 of each word. */
typedef struct integer_inputs {
    __m256i mantissas[WORD_QUARTERS]; /* in the codes' own bytes, with zeros between */
    __m256i powers[WORD_QUARTERS];
    vec units; /* what 1 is worth in each word's sum */
} integer_inputs;

/* Takes one load of shuffled inputs. Returns whether `to` holds every one of them exactly. */
static int to_integers(integer_inputs *to, const float *in)
{
    enum { UNIT = 7 + MOST_SHIFT + 1 }; /* binades under the largest input */
    __m256i largest = _mm256_set1_epi32(UNIT + 1);
    for (int j = 0; j < 2 * WORD_QUARTERS; j++)
        largest = _mm256_max_epu32(largest, (__m256i)((words)vec_load(in + j * LANES) << 1 >> 24));
    *to = (integer_inputs){.units = (vec)(((words)largest - UNIT) << 23)};
    words misfits = (words)((words)largest == 255);
    for (int j = 0; j < 2 * WORD_QUARTERS; j++) {
        const words bits = (words)vec_load(in + j * LANES);
        const words under = (words)largest - (bits << 1 >> 24);
        const words power = (words)_mm256_sign_epi32(
            _mm256_srlv_epi32(_mm256_set1_epi32(1 << MOST_SHIFT), (__m256i)under), (__m256i)bits);
        misfits |= bits << 16 | (bits << 1 & (words)(power == 0));
        const int quarter = j % WORD_QUARTERS;
        to->mantissas[quarter] |= (__m256i)(((bits >> 16 & 127) | 128) << j / 2 * 8);
        to->powers[quarter] |= (__m256i)((power & 0xffff) << j / WORD_QUARTERS * 16);
    }
    return _mm256_testz_si256((__m256i)misfits, (__m256i)misfits);
}

typedef struct integer_codes {
    __m256i of[2]; /* the low nibbles, and the high */
} integer_codes;

typedef __m256i integer_table;

static integer_table integer_table_of(const float values[16])
{
    int8_t doubled[16];
    for (int i = 0; i < 16; i++)
        doubled[i] = (int8_t)(2 * values[i]);
    return _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)doubled));
}

INLINE integer_codes look_up_integers(const uint8_t *from, integer_table table)
{
    const __m256i bytes = _mm256_loadu_si256((const void *)from);
    const __m256i nibble = _mm256_set1_epi8(15);
    return (integer_codes){{_mm256_shuffle_epi8(table, bytes & nibble),
                            _mm256_shuffle_epi8(table, _mm256_srli_epi16(bytes, 4) & nibble)}};
}

/* Each word's sum, before its scale. */
INLINE vec integer_sums(const integer_inputs *in, integer_codes codes)
{
    __m256i sums = _mm256_setzero_si256();
    UNROLL
    for (int q = 0; q < WORD_QUARTERS; q++) {
        const __m256i products = _mm256_maddubs_epi16(in->mantissas[q], codes.of[q % 2]);
        sums = _mm256_add_epi32(sums, _mm256_madd_epi16(products, in->powers[q]));
    }
    return _mm256_cvtepi32_ps(sums) * in->units;
}

#endif
