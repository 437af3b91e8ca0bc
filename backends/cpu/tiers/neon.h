/* The vector operations that kernels/all.h asks for, in NEON: 4 lanes. */
#ifndef MOE_CPU_TIERS_NEON_H
#define MOE_CPU_TIERS_NEON_H

#include <arm_neon.h>

typedef float moe_real;
typedef float32x4_t vec;
enum { LANES = 4, TILE_ROWS = 6, TILE_VECTORS = 4 };

static inline float real_fma(float a, float b, float c)
{
    return __builtin_fmaf(a, b, c);
}

static inline vec vec_fma(vec a, vec b, vec c)
{
    return vfmaq_f32(c, a, b);
}

static inline vec vec_load_bf16(const uint16_t *from)
{
    return vreinterpretq_f32_u32(vshll_n_u16(vld1_u16(from), 16));
}

static inline vec vec_load_f16(const uint16_t *from)
{
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
}

static inline void vec_store_bf16(uint16_t *to, vec value)
{
    const uint32x4_t bits = vreinterpretq_u32_f32(value);
    const uint32x4_t odd = vandq_u32(vshrq_n_u32(bits, 16), vdupq_n_u32(1));
    const uint32x4_t rounded = vaddq_u32(vaddq_u32(bits, odd), vdupq_n_u32(0x7fff));
    const uint32x4_t quiet = vorrq_u32(bits, vdupq_n_u32(0x400000));
    vst1_u16(to, vshrn_n_u32(vbslq_u32(vceqq_f32(value, value), rounded, quiet), 16));
}

static inline void vec_store_f16(uint16_t *to, vec value)
{
    vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(value)));
}

/* Interleaving vector i with vector i + 2, twice over. */
static inline __attribute__((always_inline)) void vec_transpose(vec square[LANES])
{
    const float32x4x2_t even = vzipq_f32(square[0], square[2]);
    const float32x4x2_t odd = vzipq_f32(square[1], square[3]);
    square[0] = vzip1q_f32(even.val[0], odd.val[0]);
    square[1] = vzip2q_f32(even.val[0], odd.val[0]);
    square[2] = vzip1q_f32(even.val[1], odd.val[1]);
    square[3] = vzip2q_f32(even.val[1], odd.val[1]);
}

#define TIER_LOOKS_UP
typedef uint8x16x4_t nibble_table;

static inline nibble_table nibble_table_of(const float values[16])
{
    return vld1q_u8_x4((const uint8_t *)values);
}

/* A nibble becomes the places of its value's four bytes. */
static inline __attribute__((always_inline)) void
vec_look_up_nibbles(vec to[8], const uint8_t *from, nibble_table table)
{
    const uint32x4_t words = vreinterpretq_u32_u8(vld1q_u8(from));
#pragma GCC unroll 8
    for (int j = 0; j < 8; j++) {
        const uint32x4_t places = (words >> 4 * j & 15) * 0x04040404 + 0x03020100;
        to[j] = vreinterpretq_f32_u8(vqtbl4q_u8(table, vreinterpretq_u8_u32(places)));
    }
}

typedef uint32x4_t vec_ints;

static inline vec vec_pick(const float from[LANES], vec_ints indices)
{
    const uint8x16_t places = vreinterpretq_u8_u32(indices * 0x04040404 + 0x03020100);
    return vreinterpretq_f32_u8(vqtbl1q_u8(vld1q_u8((const uint8_t *)from), places));
}

static inline vec vec_load_quads(const float *const quads[1])
{
    return vld1q_f32(quads[0]);
}

#endif
