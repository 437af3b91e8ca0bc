/* The one activation that matrix tiers fuse, for 16-bit results:
 *
 *     g * sigmoid(alpha * g + beta * g^3) * (clamp(up, -L, L) + c),  with g = min(gate, L).
 *
 * It covers SwiGLU, gpt-oss and the tanh-GELU gate. */
#ifndef MOE_GPU_GEMM_GATE_H
#define MOE_GPU_GEMM_GATE_H

#include "backends/gpu/support/maths.h"

namespace moe
{

__device__ inline float fast_sigmoid(float x)
{
    constexpr float log2_e = 1.4426950408889634f;
    return port::fast_reciprocal(1 + port::fast_exp2(-log2_e * x));
}

struct Gate {
    float alpha;
    float beta;
    float limit;
    float up_offset;

    static bool covers(const moe_act &act)
    {
        return act.gating != MOE_GATE_NONE &&
               (act.function == MOE_SILU || act.function == MOE_GELU_TANH);
    }

    Gate() = default;
    Gate(const moe_act &act)
        : alpha(float(act.function == MOE_SILU ? act.alpha : MOE_GELU_TANH_ALPHA)),
          beta(float(act.function == MOE_SILU ? 0 : MOE_GELU_TANH_BETA)), limit(float(act.limit)),
          up_offset(float(act.up_offset))
    {
    }

    /* The value, and its partial derivatives. */
    __device__ float operator()(float gate, float up, float *by_gate, float *by_up) const
    {
        const float g = moe_clamp_gate(gate, limit);
        const bool is_clamped = fabsf(up) > limit;
        const float u = (is_clamped ? copysignf(limit, up) : up) + up_offset;
        const float factor = fmaf(beta * g, g, alpha);
        const float s = fast_sigmoid(g * factor);
        const float f = g * s;
        const float slope = fmaf(fmaf(-f, s, f), fmaf(3, factor, -2 * alpha), s);
        *by_gate = gate > limit ? 0 : slope * u;
        *by_up = is_clamped ? 0 : f;
        return f * u;
    }

    __device__ float operator()(float gate, float up) const
    {
        float by_gate, by_up;
        return (*this)(gate, up, &by_gate, &by_up);
    }
};

/* Plain SwiGLU, in half of the instructions. */
struct SwiGlu {
    static bool covers(const moe_act &act)
    {
        return Gate::covers(act) && act.function == MOE_SILU && act.alpha == 1 &&
               act.limit == HUGE_VAL && act.up_offset == 0;
    }

    __device__ float operator()(float gate, float up, float *by_gate, float *by_up) const
    {
        const float s = fast_sigmoid(gate);
        const float f = gate * s;
        *by_gate = (s + fmaf(-f, s, f)) * up;
        *by_up = f;
        return f * up;
    }

    __device__ float operator()(float gate, float up) const
    {
        return gate * fast_sigmoid(gate) * up;
    }
};

} // namespace moe
#endif
