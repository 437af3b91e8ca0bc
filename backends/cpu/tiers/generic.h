/* The vector operations that kernels/all.h asks for, in plain C on 16-byte vectors of moe_real. */
#ifndef MOE_CPU_TIERS_GENERIC_H
#define MOE_CPU_TIERS_GENERIC_H

#include "core/host/element.h"

typedef moe_real vec __attribute__((vector_size(16)));
enum { LANES = sizeof(vec) / sizeof(moe_real), TILE_ROWS = 6, TILE_VECTORS = 2 };

static inline moe_real real_fma(moe_real a, moe_real b, moe_real c)
{
    return a * b + c;
}

static inline vec vec_fma(vec a, vec b, vec c)
{
    return a * b + c;
}

static inline vec vec_load_bf16(const uint16_t *from)
{
    vec result = {0};
    for (int i = 0; i < LANES; i++)
        result[i] = host_widen_bf16(from[i]);
    return result;
}

static inline vec vec_load_f16(const uint16_t *from)
{
    vec result = {0};
    for (int i = 0; i < LANES; i++)
        result[i] = host_widen_f16(from[i]);
    return result;
}

static inline void vec_store_bf16(uint16_t *to, vec value)
{
    for (int i = 0; i < LANES; i++)
        to[i] = host_narrow_bf16((float)value[i]);
}

static inline void vec_store_f16(uint16_t *to, vec value)
{
    for (int i = 0; i < LANES; i++)
        to[i] = host_narrow_f16((float)value[i]);
}

static inline void vec_transpose(vec square[LANES])
{
    for (int i = 1; i < LANES; i++)
        for (int j = 0; j < i; j++) {
            const moe_real below = square[i][j];
            square[i][j] = square[j][i];
            square[j][i] = below;
        }
}

#endif
