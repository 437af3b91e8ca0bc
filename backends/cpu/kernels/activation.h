/* The activation and its gradient on one span of a row, for the GEMM's epilogues and for the
 * separate kernels alike. A span is at most SPAN outputs, from output `first` of `width`. */
#ifndef MOE_CPU_KERNELS_ACTIVATION_H
#define MOE_CPU_KERNELS_ACTIVATION_H

#include "backends/cpu/kernels/exponential.h"

/* Ungated, `gate` holds z and `up` is unused. */
typedef struct gate_span {
    moe_real gate[SPAN];
    moe_real up[SPAN];
} gate_span;

static inline void unzip_pairs(gate_span *z, const moe_real *restrict pairs, int64_t count)
{
    for (int64_t i = 0; i < count; i++) {
        z->gate[i] = pairs[2 * i];
        z->up[i] = pairs[2 * i + 1];
    }
}

static void gates_load(gate_span *to, moe_gating gating, const moe_tensor *z, int64_t row,
                       int64_t first, int64_t count)
{
    if (gating == MOE_GATE_INTERLEAVED) {
        moe_real pairs[2 * SPAN];
        span_load(pairs, z, row, 2 * first, 2 * count);
        unzip_pairs(to, pairs, count);
        return;
    }
    span_load(to->gate, z, row, first, count);
    if (gating == MOE_GATE_HALVES)
        span_load(to->up, z, row, z->shape[1] / 2 + first, count);
}

static void gates_store(const moe_tensor *z, int64_t row, int64_t first, moe_gating gating,
                        const gate_span *from, int64_t count)
{
    if (gating == MOE_GATE_INTERLEAVED) {
        moe_real pairs[2 * SPAN];
        for (int64_t i = 0; i < count; i++) {
            pairs[2 * i] = from->gate[i];
            pairs[2 * i + 1] = from->up[i];
        }
        span_store(z, row, 2 * first, pairs, 2 * count);
        return;
    }
    span_store(z, row, first, from->gate, count);
    if (gating == MOE_GATE_HALVES)
        span_store(z, row, z->shape[1] / 2 + first, from->up, count);
}

INLINE void activate_with(moe_function function, const moe_act *act, gate_span *restrict z,
                          moe_real *restrict a, int64_t count)
{
    const moe_real alpha = (moe_real)act->alpha;
    const moe_real limit = (moe_real)act->limit;
    const moe_real up_offset = (moe_real)act->up_offset;
    if (act->gating == MOE_GATE_NONE)
        for (int64_t i = 0; i < count; i++)
            a[i] = moe_function_value(function, alpha, z->gate[i], &z->gate[i]);
    else
        for (int64_t i = 0; i < count; i++)
            a[i] = moe_gated_value(function, alpha, limit, up_offset, z->gate[i], z->up[i],
                                   &z->gate[i], &z->up[i]);
}

/* a = act(z), and z becomes a's partial derivatives. Each case is a loop of its own, to vectorise.
 */
static void activate(const moe_act *act, gate_span *restrict z, moe_real *restrict a, int64_t count)
{
    switch (act->function) {
    case MOE_SILU:
        activate_with(MOE_SILU, act, z, a, count);
        break;
    case MOE_GELU:
        activate_with(MOE_GELU, act, z, a, count);
        break;
    case MOE_GELU_TANH:
        activate_with(MOE_GELU_TANH, act, z, a, count);
        break;
    case MOE_RELU:
        activate_with(MOE_RELU, act, z, a, count);
        break;
    case MOE_RELU_SQUARED:
        activate_with(MOE_RELU_SQUARED, act, z, a, count);
        break;
    default:
        for (int64_t i = 0; i < count; i++)
            a[i] = z->gate[i] = z->up[i] = NAN;
    }
}

/* Writes a span of d_z and of scaled_a, where they are present, and returns its part of d_scale.
 * `a_weight` is what scaled_a takes for `weight`. */
static moe_real activate_grad(const moe_activation_grad_desc *desc, int64_t row, moe_real weight,
                              moe_real a_weight, const moe_real *d_a, int64_t first, int64_t count)
{
    gate_span z;
    moe_real a[SPAN];
    gates_load(&z, desc->act.gating, &desc->z, row, first, count);
    activate(&desc->act, &z, a, count);
    const moe_real dot = desc->d_scale.dtype ? span_dot(d_a, a, count) : 0;
    if (desc->d_z.dtype) {
        for (int64_t i = 0; i < count; i++)
            z.gate[i] *= weight * d_a[i];
        if (desc->act.gating != MOE_GATE_NONE)
            for (int64_t i = 0; i < count; i++)
                z.up[i] *= weight * d_a[i];
        gates_store(&desc->d_z, row, first, desc->act.gating, &z, count);
    }
    if (desc->scaled_a.dtype) {
        span_scale(a, a_weight, count);
        span_store(&desc->scaled_a, row, first, a, count);
    }
    return dot;
}

#endif
