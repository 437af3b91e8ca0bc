/* The activations, each in its textbook form unless that cancels. */
#include "reference.h"

#include <math.h>

#define PI 3.14159265358979323846

typedef struct point {
    double value;
    double slope;
} point;

static point evaluate(const moe_activation *activation, double g)
{
    switch (activation->function) {
    case MOE_SILU: {
        const double alpha = activation->alpha != 0 ? activation->alpha : 1;
        const double s = 1 / (1 + exp(-alpha * g));
        return (point){g * s, s * (1 + alpha * g / (1 + exp(alpha * g)))};
    }
    case MOE_GELU: {
        const double below = erfc(-g / sqrt(2)) / 2;
        return (point){g * below, below + g * exp(-g * g / 2) / sqrt(2 * PI)};
    }
    case MOE_GELU_TANH: {
        const double u = sqrt(2 / PI) * (g + 0.044715 * g * g * g);
        const double u_slope = sqrt(2 / PI) * (1 + 3 * 0.044715 * g * g);
        const double below = 1 / (1 + exp(-2 * u)); /* (1 + tanh u) / 2, which would cancel */
        return (point){g * below, below + g * u_slope / (2 * cosh(u) * cosh(u))};
    }
    case MOE_RELU:
        return g <= 0 ? (point){0, 0} : (point){g, 1};
    default:
        return g <= 0 ? (point){0, 0} : (point){g * g, 2 * g};
    }
}

ref_activated ref_activate(const moe_activation *activation, ref_matrix gate, ref_matrix up)
{
    const double limit = activation->limit != 0 ? activation->limit : INFINITY;
    const ref_activated out = {ref_zeros(gate.rows, gate.columns),
                               ref_zeros(gate.rows, gate.columns),
                               ref_zeros(gate.rows, gate.columns)};
#pragma omp parallel for if (gate.rows * gate.columns > 1 << 14)
    for (int64_t i = 0; i < gate.rows * gate.columns; i++) {
        const bool gate_clamped = gate.value[i] > limit;
        const bool up_clamped = up.value && fabs(up.value[i]) > limit;
        const point f = evaluate(activation, gate_clamped ? limit : gate.value[i]);
        const double factor = up.value ? (up_clamped ? copysign(limit, up.value[i]) : up.value[i]) +
                                             activation->up_offset
                                       : 1;
        ref_put(out.a, 0, i, f.value * factor);
        ref_put(out.by_gate, 0, i, gate_clamped ? 0 : f.slope * factor);
        ref_put(out.by_up, 0, i, up_clamped ? 0 : f.value);
    }
    return out;
}

moe_tensor ref_gated_part(moe_tensor both, int dimension, moe_gating gating, int part)
{
    const int64_t half = both.shape[dimension] / 2;
    if (gating == MOE_GATE_NONE)
        return part == 0 ? both : (moe_tensor){0};
    return gating == MOE_GATE_INTERLEAVED ? ref_slice(both, dimension, part, half, 2)
                                          : ref_slice(both, dimension, part * half, half, 1);
}
