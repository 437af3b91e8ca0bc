/* Quantised weights, decoded to moe_real a line at a time. */
#ifndef MOE_CPU_KERNELS_QUANT_FORMATS_H
#define MOE_CPU_KERNELS_QUANT_FORMATS_H

#include "backends/common/formats.h"
#include "backends/cpu/kernels/span.h"

enum { CODE_RUN = 32 /* codes that share a scale in every format */ };

/* Part of one expert's weight, as it is stored: each line is one output's codes. */
typedef struct quant_lines {
    moe_dtype dtype;
    const moe_scaling *scaling;
    const uint8_t *codes; /* the part's first */
    int64_t step;         /* from line to line, in bytes */
    int64_t expert;
    int64_t first_line;
    int64_t first_column; /* a multiple of CODE_RUN */
} quant_lines;

INLINE int is_quantised(moe_dtype dtype)
{
    return dtype == MOE_E2M1 || dtype == MOE_E4M3;
}

INLINE int64_t run_bytes(moe_dtype dtype, int64_t count)
{
    return dtype == MOE_E2M1 ? count / 2 : count * moe_dtype_bytes(dtype);
}

/* The part from element [expert,i,j] on, of a weight as its descriptor has it. */
static inline quant_lines quant_lines_of(const moe_tensor *weight, const moe_scaling *scaling,
                                         int64_t expert, int64_t i, int64_t j)
{
    const int64_t first =
        expert * weight->stride[0] + i * weight->stride[1] + j * weight->stride[2];
    const int transposed = scaling->is_transposed;
    return (quant_lines){weight->dtype,
                         scaling,
                         (const uint8_t *)host_data(weight) + run_bytes(weight->dtype, first),
                         run_bytes(weight->dtype, weight->stride[transposed ? 2 : 1]),
                         expert,
                         transposed ? j : i,
                         transposed ? i : j};
}

/* Where a line's first scale lies among `scales`. */
INLINE int64_t first_scale(const quant_lines *from, int64_t line)
{
    const int64_t *stride = from->scaling->scales.stride;
    return from->expert * stride[0] +
           (int32_t)(from->first_line + line) / from->scaling->block_out * stride[1] +
           (int32_t)from->first_column / from->scaling->block_in * stride[2];
}

INLINE moe_real e8m0_value(uint32_t scale)
{
    return host_bits_float(MOE_E8M0_AS_FLOAT_BITS(scale));
}

/* A run of codes as fp16 values that are too small by code_factor. */
INLINE void codes_to_halves(uint16_t to[CODE_RUN], const uint8_t *codes, moe_dtype dtype)
{
    if (dtype == MOE_E2M1) {
        uint32_t pairs[CODE_RUN / 2];
        for (int i = 0; i < CODE_RUN / 2; i++) {
            const uint32_t both = (uint32_t)codes[i] << 12 | (uint32_t)codes[i] << 24;
            pairs[i] = MOE_CODES_AS_HALVES(both, 0x10001U, 4, MOE_E2M1_EXPONENT, MOE_F16_EXPONENT);
        }
        memcpy(to, pairs, sizeof pairs);
        return;
    }
    for (int i = 0; i < CODE_RUN; i++) {
        const uint16_t code = (uint16_t)(codes[i] << 8);
        const uint16_t nan = MOE_E4M3_NAN_SIGNS(code, 0x100) >> 1; /* the rest is set already */
        to[i] =
            (uint16_t)(MOE_CODES_AS_HALVES(code, 1, 8, MOE_E4M3_EXPONENT, MOE_F16_EXPONENT) | nan);
    }
}

INLINE moe_real code_factor(moe_dtype dtype)
{
    return dtype == MOE_E2M1 ? 1 << MOE_CODES_SHORTFALL(MOE_E2M1_EXPONENT, MOE_F16_EXPONENT)
                             : 1 << MOE_CODES_SHORTFALL(MOE_E4M3_EXPONENT, MOE_F16_EXPONENT);
}

INLINE void dequantise_run(moe_real *to, const uint8_t *codes, moe_dtype dtype, moe_real scale)
{
    uint16_t halves[CODE_RUN];
    codes_to_halves(halves, codes, dtype);
    UNROLL
    for (int i = 0; i < CODE_RUN; i += LANES)
        vec_store(to + i, vec_load_f16(halves + i) * code_factor(dtype) * scale);
}

INLINE void dequantise_line_of(moe_real *to, const quant_lines *from, moe_dtype dtype, int64_t line,
                               int64_t count)
{
    const uint8_t *codes = from->codes + line * from->step;
    const void *scales = host_data(&from->scaling->scales);
    const int64_t stride = from->scaling->scales.stride[2];
    const int32_t block = from->scaling->block_in;
    int64_t at = first_scale(from, line);
    int32_t within = (int32_t)from->first_column % block;
    for (int64_t first = 0; first < count; first += CODE_RUN) {
        const moe_real scale = dtype == MOE_E2M1 ? e8m0_value(((const uint8_t *)scales)[at])
                                                 : ((const float *)scales)[at];
        if (first + CODE_RUN <= count) {
            dequantise_run(to + first, codes + run_bytes(dtype, first), dtype, scale);
        } else {
            uint8_t last[CODE_RUN] = {0};
            memcpy(last, codes + run_bytes(dtype, first), (size_t)run_bytes(dtype, count - first));
            dequantise_run(to + first, last, dtype, scale);
        }
        within += CODE_RUN;
        at += within == block ? stride : 0;
        within = within == block ? 0 : within;
    }
}

/* Writes `count` values, rounded up to whole runs. */
static void dequantise_line(moe_real *to, const quant_lines *from, int64_t line, int64_t count)
{
    if (from->dtype == MOE_E2M1)
        dequantise_line_of(to, from, MOE_E2M1, line, count);
    else
        dequantise_line_of(to, from, MOE_E4M3, line, count);
}

#endif
