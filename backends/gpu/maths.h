/* The maths that all drivers share, as device templates. */
#ifndef MOE_GPU_MATHS_H
#define MOE_GPU_MATHS_H

#include <math.h>

#include "backends/gpu/types.h"

#define MOE_MATHS                                                                                  \
    template <typename moe_real>                                                                   \
    __device__ inline
#include "backends/common/maths.h"

namespace moe
{

/* Any activation, exactly. Output column i takes z's columns gate_column(i) and up_column(i). */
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

    __device__ int gate_column(int i) const
    {
        return gating == MOE_GATE_INTERLEAVED ? 2 * i : i;
    }

    __device__ int up_column(int i, int width) const
    {
        return gating == MOE_GATE_INTERLEAVED ? 2 * i + 1 : width + i;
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

} // namespace moe
#endif
