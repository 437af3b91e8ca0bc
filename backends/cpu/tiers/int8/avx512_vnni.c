/* Int8 products in AVX-512 VNNI. */
#include "backends/cpu/tiers/int8/avx512.h"

enum { TIER_SIGNED_CODES = 0 };

static inline __attribute__((always_inline)) words vec_dots(const words *codes, const int8_t *in,
                                                            int count, int largest)
{
    __m512i sums = {0};
    (void)largest;
#pragma GCC unroll 8
    for (int i = 0; i < count; i++, in += 4) {
        int32_t four = 0;
        memcpy(&four, in, sizeof four);
        sums = _mm512_dpbusd_epi32(sums, (__m512i)codes[i], _mm512_set1_epi32(four));
    }
    return (words)sums;
}

#define TIER "avx512_vnni"
#define TIER_KERNELS moe_cpu_int8_avx512_vnni
#include "backends/cpu/kernels/int8/row_gemm.h"

void moe_cpu_multiply_panel_vnni(moe_format format, const panel *p, vec *sums)
{
    multiply_panel(format, p, sums);
}
