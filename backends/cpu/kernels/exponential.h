/* An exponential that loops can be vectorised through, and the shared maths built on it. */
#ifndef MOE_CPU_KERNELS_EXPONENTIAL_H
#define MOE_CPU_KERNELS_EXPONENTIAL_H

#include "backends/cpu/kernels/span.h"

#include <tgmath.h>

/* In fp32, exp(x) = 2^n * exp(r) with |r| <= ln(2) / 2, where seven terms of the series leave less
 * than a tenth of an ulp. Applying 2^n in two halves lets the result underflow and overflow as it
 * should. NaN passes through. */
INLINE moe_real real_exp(moe_real value)
{
    if (sizeof(moe_real) == sizeof(double))
        return exp(value);
    const moe_real capped = value > 89 ? 89 : value;
    const moe_real x = capped < -104 ? -104 : capped;
    const float rounder = 0x1.8p23F; /* adding it leaves the nearest integer in the low bits */
    const float shifted = (float)real_fma(x, 1.44269504F, rounder);
    const float n = shifted - rounder;
    const moe_real r = real_fma(n, 2.12194440e-4F, real_fma(n, -0.693359375F, x));
    moe_real series = real_fma(r, 1.0F / 5040, 1.0F / 720);
    series = real_fma(r, series, 1.0F / 120);
    series = real_fma(r, series, 1.0F / 24);
    series = real_fma(r, series, 1.0F / 6);
    series = real_fma(r, series, 0.5F);
    series = real_fma(r, series, 1);
    series = real_fma(r, series, 1);
    const uint32_t exponents = host_float_bits(shifted) - host_float_bits(rounder) + 2 * 127;
    const uint32_t half = exponents / 2;
    return series * host_bits_float(half << 23) * host_bits_float((exponents - half) << 23);
}

#define MOE_MATHS INLINE
#define MOE_EXP real_exp
#include "backends/common/maths.h"

#endif
