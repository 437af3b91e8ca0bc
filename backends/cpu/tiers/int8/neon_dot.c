/* Int8 products in NEON's dot-product instructions: 4 lanes. */
#include "backends/cpu/tiers/neon.h"

typedef uint32_t words __attribute__((vector_size(sizeof(vec))));
enum { TIER_SIGNED_CODES = 1 };

static inline __attribute__((always_inline)) void
vec_load_lines(words to[4], const uint8_t *const line[LANES], int64_t offset)
{
    vec square[LANES];
    for (int i = 0; i < LANES; i++)
        square[i] = vreinterpretq_f32_u8(vld1q_u8(line[i] + offset));
    vec_transpose(square);
    for (int i = 0; i < LANES; i++)
        to[i] = (words)square[i];
}

static inline words vec_look_up_bytes(const int8_t table[16], words indices)
{
    return (words)vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)indices);
}

static inline vec vec_from_halves(words bits)
{
    return vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32((uint32x4_t)bits)));
}

static inline __attribute__((always_inline)) words vec_dots(const words *codes, const int8_t *in,
                                                            int count, int largest)
{
    int32x4_t sums = vdupq_n_s32(0);
    (void)largest;
#pragma GCC unroll 2
    for (int i = 0; i < count; i += 4, in += 16) {
        const int8x16_t inputs = vld1q_s8(in);
        sums = vdotq_laneq_s32(sums, (int8x16_t)codes[i], inputs, 0);
        sums = vdotq_laneq_s32(sums, (int8x16_t)codes[i + 1], inputs, 1);
        sums = vdotq_laneq_s32(sums, (int8x16_t)codes[i + 2], inputs, 2);
        sums = vdotq_laneq_s32(sums, (int8x16_t)codes[i + 3], inputs, 3);
    }
    return (words)sums;
}

#define TIER "neon_dot"
#define TIER_KERNELS moe_cpu_int8_neon_dot
#include "backends/cpu/kernels/int8/row_gemm.h"
