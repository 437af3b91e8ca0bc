/* Int8 products in AVX2, whose instruction multiplies unsigned by signed bytes and adds pairs. */
#include "backends/cpu/tiers/int8/avx2.h"

enum { TIER_SIGNED_CODES = 1 };

/* Products add up in 16 bits for as long as they must fit. A signed code gives its sign to the
 * input. */
static inline __attribute__((always_inline)) words vec_dots(const words *codes, const int8_t *in,
                                                            int count, int largest)
{
    const int together = largest < 0 ? 1 : largest < 16 ? count : largest < 32 ? 4 : 2;
    words sums = {0};
    __m256i pairs = {0};
#pragma GCC unroll 8
    for (int i = 0; i < count; i++, in += 4) {
        const __m256i own = (__m256i)codes[i];
        const __m256i products =
            largest < 0
                ? _mm256_maddubs_epi16(_mm256_abs_epi8(own), _mm256_sign_epi8(four_inputs(in), own))
                : _mm256_maddubs_epi16(own, four_inputs(in));
        pairs = i % together ? _mm256_add_epi16(pairs, products) : products;
        __asm__("" : "+x"(pairs)); /* or GCC makes every product first, and spills them */
        if ((i + 1) % together == 0)
            sums += (words)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
    }
    return sums;
}

#define TIER "avx2"
#define TIER_KERNELS moe_cpu_int8_avx2
#include "backends/cpu/kernels/int8/row_gemm.h"
