/* The maths that all drivers share, as device templates. */
#ifndef MOE_GPU_SUPPORT_MATHS_H
#define MOE_GPU_SUPPORT_MATHS_H

#include <math.h>

#include "backends/gpu/support/types.h"

#define MOE_MATHS                                                                                  \
    template <typename moe_real>                                                                   \
    __device__ inline
#include "backends/common/maths.h"

namespace moe
{

/* Any activation, exactly. */
template <typename R>
struct Activation {
    moe_function function;
    moe_gating gating;
    R alpha;
    R limit;
    R up_offset;

    Activation() = default;
    Activation(const moe_act &act)
        : function(act.function), gating(act.gating), alpha(R(act.alpha)), limit(R(act.limit)),
          up_offset(R(act.up_offset))
    {
    }

    __host__ __device__ bool gated() const
    {
        return gating != MOE_GATE_NONE;
    }

    /* The value, and its partial derivatives. Without a gating, `up` plays no part. */
    __device__ R operator()(R gate, R up, R *by_gate, R *by_up) const
    {
        /* A factor of 1 that no clamp touches makes the gated form serve for both. */
        return moe_gated_value(function, alpha, gated() ? limit : R(INFINITY),
                               gated() ? up_offset : R(0), gate, gated() ? up : R(1), by_gate,
                               by_up);
    }

    __device__ R operator()(R gate, R up) const
    {
        R by_gate, by_up;
        return (*this)(gate, up, &by_gate, &by_up);
    }
};

/* An unsigned key in the ranking order: the larger ranks first, and no value has key 0. These
 * take a value's bits, so that a device without fp64 arithmetic can still rank fp64. */
__device__ inline uint32_t key_of_bits(uint32_t bits)
{
    return MOE_RANK_KEY(bits);
}

__device__ inline uint64_t key_of_bits(uint64_t bits)
{
    constexpr uint64_t sign = uint64_t(1) << 63, infinity = uint64_t(0x7ff) << 52;
    return (bits & ~sign) > infinity ? ~uint64_t(0) : bits > sign ? ~bits : bits | sign;
}

template <typename R>
struct KeyOf {
    using type = uint32_t;
};
template <>
struct KeyOf<double> {
    using type = uint64_t;
};

template <typename R>
using Key = typename KeyOf<R>::type;

template <typename R>
__device__ inline Key<R> key_of(R value)
{
    return key_of_bits(bit_cast<Key<R>>(value));
}

template <typename R>
__device__ inline R value_of(Key<R> key)
{
    constexpr Key<R> sign = Key<R>(1) << (8 * sizeof(R) - 1);
    return bit_cast<R>(key & sign ? key & ~sign : ~key);
}

} // namespace moe
#endif
