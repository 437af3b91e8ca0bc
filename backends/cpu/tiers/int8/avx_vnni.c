/* Int8 products in AVX-VNNI. */
#include "backends/cpu/tiers/int8/avx2.h"

enum { TIER_SIGNED_CODES = 0 };

static inline __attribute__((always_inline)) words vec_dots(const words *codes, const int8_t *in,
                                                            int count, int largest)
{
    __m256i sums[2] = {{0}};
    (void)largest;
#pragma GCC unroll 8
    for (int i = 0; i < count; i++, in += 4)
        sums[i % 2] = _mm256_dpbusd_avx_epi32(sums[i % 2], (__m256i)codes[i], four_inputs(in));
    return (words)sums[0] + (words)sums[1];
}

#define TIER "avx_vnni"
#define TIER_KERNELS moe_cpu_int8_avx_vnni
#include "backends/cpu/kernels/int8/row_gemm.h"
