#ifndef MOE_GPU_SUPPORT_DIVISOR_H
#define MOE_GPU_SUPPORT_DIVISOR_H

#include "backends/gpu/support/types.h"

namespace moe
{

/* Divides numbers below 2^31 by a multiplication and a shift. */
struct Divisor {
    uint32_t factor = 1u << 31;
    int shift = 31;

    Divisor() = default;
    explicit Divisor(uint32_t divisor)
    {
        while (uint64_t(1) << (shift - 31) < divisor)
            shift++;
        factor = uint32_t(ceil_div(uint64_t(1) << shift, divisor));
    }

    __device__ uint32_t divide(uint32_t number) const
    {
        return uint32_t(uint64_t(number) * factor >> shift);
    }
};

} // namespace moe
#endif
