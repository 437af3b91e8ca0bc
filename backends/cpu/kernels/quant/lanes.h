/* The lanes that the formats' decoders run on: see backends/common/formats/decoder.h. A tier that
 * has instructions for them defines TIER_DECODES, with vec_ints, vec_load_bytes, vec_look_up and
 * real_from_half. */
#ifndef MOE_CPU_KERNELS_QUANT_LANES_H
#define MOE_CPU_KERNELS_QUANT_LANES_H

#include "backends/cpu/kernels/span.h"

#include <math.h>

#define MOE_DECODER INLINE
#define MOE_GLOBAL
#define MOE_LOOKS_UP_FAST

typedef int32_t moe_ints __attribute__((vector_size(LANES * sizeof(int32_t))));
typedef float moe_floats __attribute__((vector_size(LANES * sizeof(float))));

INLINE moe_ints moe_load_bytes(const uint8_t *at, int count)
{
#ifdef TIER_DECODES
    if (count >= LANES)
        return (moe_ints)vec_load_bytes(at);
#endif
    moe_ints bytes = {0};
    for (int i = 0; i < LANES; i++)
        bytes[i] = i < count ? at[i] : 0;
    return bytes;
}

INLINE moe_ints moe_load_fields(const uint8_t *at, unsigned first, int bits)
{
    const uint8_t *start = at + first * bits / 8;
    const int bytes = (LANES * bits + 7) / 8;
    int32_t low = 0;
    int32_t high = 0;
    memcpy(&low, start, bytes > 4 ? 4 : bytes);
    if (bytes > 4)
        memcpy(&high, start + 4, 4);
    moe_ints places = {0};
    UNROLL
    for (int i = 0; i < LANES; i++)
        places[i] = i * bits;
    const moe_ints held = (low & (places < 32)) | (high & (places >= 32));
    return held >> (places % 32 + (int)(LANES * bits < 8 ? first * bits % 8 : 0)) &
           ((1 << bits) - 1);
}

INLINE moe_floats moe_to_floats(moe_ints numbers)
{
    return __builtin_convertvector(numbers, moe_floats);
}

INLINE moe_floats moe_from_halves(moe_ints bits)
{
    uint16_t halves[LANES];
    for (int i = 0; i < LANES; i++)
        halves[i] = (uint16_t)bits[i];
    return __builtin_convertvector(vec_load_f16(halves), moe_floats);
}

INLINE moe_floats moe_look_up(const signed char table[16], moe_ints indices)
{
#ifdef TIER_DECODES
    return vec_look_up(table, (vec_ints)indices);
#else
    moe_ints found = {0};
    for (int i = 0; i < LANES; i++)
        found[i] = (int)table[indices[i]];
    return moe_to_floats(found);
#endif
}

INLINE float moe_from_half(unsigned bits)
{
#ifdef TIER_DECODES
    return real_from_half((uint16_t)bits);
#else
    return host_widen_f16((uint16_t)bits);
#endif
}

INLINE float moe_from_bits(unsigned bits)
{
    return host_bits_float(bits);
}

#endif
