/* A GEMM's input, rounded to int8 in runs of 32. docs/cpu.md gives the rule. */
#ifndef MOE_CPU_KERNELS_INT8_INPUTS_H
#define MOE_CPU_KERNELS_INT8_INPUTS_H

#include "backends/cpu/kernels/span.h"

enum { RUN = 32, HALF_RUN = RUN / 2, LARGEST_INPUT = 127 };

typedef struct input_run {
    int8_t codes[RUN];
    float scale;
    float sum; /* of the codes: what a weight's zero point or minimum is multiplied by */
    float half_sums[2];
} input_run;

/* Of each eight codes, puts the even ones before the odd, as weights with two in a byte unpack. */
INLINE void part_even_and_odd(int8_t codes[RUN])
{
    int8_t held[RUN];
    memcpy(held, codes, sizeof held);
    for (int i = 0; i < RUN; i += 8) {
        UNROLL
        for (int j = 0; j < 8; j++)
            codes[i + j] = held[i + j % 4 * 2 + j / 4];
    }
}

/* A run that is not finite gets a scale of NaN. */
static __attribute__((noinline)) void round_run(input_run *restrict to, const float *restrict from,
                                                int is_parted)
{
    enum { LEAST = (127 - 100) << 23, INFINITE = 255 << 23, ROUNDER = (127 + 23) << 23 | 1 << 22 };
    int32_t bits[RUN];
    int32_t largest = LEAST;
    memcpy(bits, from, sizeof bits);
#pragma GCC unroll 1
    for (int i = 0; i < RUN; i++)
        largest = (bits[i] & INT32_MAX) > largest ? bits[i] & INT32_MAX : largest;
    const float magnitude = host_bits_float((uint32_t)largest);
    to->scale = largest < INFINITE ? magnitude / LARGEST_INPUT : NAN;

    /* Adding 1.5 * 2^23 leaves the nearest integer in a float's low bits. */
    float shifted[RUN];
    for (int i = 0; i < RUN; i++)
        shifted[i] = from[i] * (LARGEST_INPUT / magnitude) + host_bits_float(ROUNDER);
    memcpy(bits, shifted, sizeof bits);
    for (int i = 0; i < RUN; i++)
        to->codes[i] = (int8_t)bits[i];
    for (int half = 0; half < 2; half++) {
        int32_t sum = 0;
#pragma GCC unroll 1
        for (int i = 0; i < HALF_RUN; i++)
            sum += (uint8_t)(to->codes[half * HALF_RUN + i] ^ 128);
        to->half_sums[half] = (float)(sum - 128 * HALF_RUN);
    }
    to->sum = to->half_sums[0] + to->half_sums[1];
    if (is_parted)
        part_even_and_odd(to->codes);
}

/* Its runs go `stride` apart. */
static void round_row(input_run *to, int64_t stride, const char *from, moe_dtype dtype,
                      int64_t depth, int is_parted)
{
    for (int64_t first = 0; first < depth; first += SPAN) {
        const int64_t count = host_min(SPAN, depth - first);
        float values[SPAN];
        widen(values, from + first * moe_dtype_bytes(dtype), dtype, 1, count);
        for (int64_t i = 0; i < count; i += RUN, to += stride)
            round_run(to, values + i, is_parted);
    }
}

#endif
