/* Quantised weights in any format, dequantised to moe_real a line at a time. */
#ifndef MOE_CPU_KERNELS_QUANT_FORMATS_H
#define MOE_CPU_KERNELS_QUANT_FORMATS_H

#include "backends/cpu/kernels/quant/lanes.h"

#include "backends/common/formats/line.h"
#include "backends/common/formats/traits.h"

enum { CODE_RUN = 32 /* a part of a line starts at a multiple of this */ };

/* Part of one expert's weight, as it is stored: each line is one output's codes. */
typedef struct quant_lines {
    const moe_scaling *scaling;
    const moe_encoding *encoding;
    const uint8_t *codes; /* the block that holds the part's first */
    int64_t step;         /* from line to line, in bytes */
    int64_t expert;
    int64_t first_line;
    int64_t first_column;
} quant_lines;

/* The part from element [expert,i,j] on, of a weight as its descriptor has it. */
static quant_lines quant_lines_of(const moe_desc *head, const moe_tensor *weight,
                                  const moe_scaling *scaling, const moe_encoding *encoding,
                                  int64_t expert, int64_t i, int64_t j)
{
    const int transposed = scaling->is_transposed;
    quant_lines part = {.scaling = scaling,
                        .encoding = moe_encoding_of(head, weight, encoding),
                        .step = moe_stride_bytes(weight, transposed ? 2 : 1),
                        .expert = expert,
                        .first_line = transposed ? j : i,
                        .first_column = transposed ? i : j};
    const moe_traits traits = moe_traits_of(part.encoding->format);
    part.codes = (const uint8_t *)host_data(weight) + expert * moe_stride_bytes(weight, 0) +
                 part.first_line * part.step +
                 (int64_t)((int32_t)part.first_column / traits.values) * traits.bytes;
    return part;
}

/* The bytes from `codes` on that hold the part's first `count` codes of a line. */
static inline int64_t quant_line_bytes(const quant_lines *from, int64_t count)
{
    const moe_traits traits = moe_traits_of(from->encoding->format);
    return moe_divide_up(from->first_column % traits.values + count, traits.values) * traits.bytes;
}

/* Where a line's first scale in the part lies among the scales, or its zero point among those. */
INLINE int64_t first_block(const moe_tensor *of, const quant_lines *from, int64_t line)
{
    return from->expert * of->stride[0] +
           (int32_t)(from->first_line + line) / from->scaling->block_out * of->stride[1] +
           (int32_t)from->first_column / from->scaling->block_in * of->stride[2];
}

/* With constant traits, what the format lacks or fixes costs nothing. */
INLINE moe_line line_of(const quant_lines *from, moe_traits traits, int64_t line)
{
    const moe_tensor *scales = &from->scaling->scales;
    const moe_tensor *zero_points = &from->encoding->zero_points;
    const moe_tensor *tensor_scale = &from->encoding->tensor_scale;
    moe_line result = {.codes = from->codes + line * from->step, .tensor_scale = 1};
    if (traits.scales) {
        result.scale_dtype =
            traits.scales & (traits.scales - 1) ? scales->dtype : __builtin_ctz(traits.scales);
        const int64_t size = moe_dtype_bytes(result.scale_dtype);
        result.scales = (const uint8_t *)host_data(scales) + first_block(scales, from, line) * size;
        result.scale_step = scales->stride[2] * size;
    }
    if (traits.options & MOE_ZERO_POINTS && zero_points->dtype) {
        result.zero_points =
            (const uint8_t *)host_data(zero_points) + first_block(zero_points, from, line);
        result.zero_step = zero_points->stride[2];
    }
    if (traits.options & MOE_TENSOR_SCALE)
        result.tensor_scale =
            ((const float *)host_data(tensor_scale))[from->expert * tensor_scale->stride[0]];
    return result;
}

/* FP8 goes through 16-bit lanes, which takes half the instructions of its decoder. */
INLINE void dequantise_fp8_run(moe_real *to, const uint8_t *codes, float scale)
{
    uint16_t halves[CODE_RUN];
    for (int i = 0; i < CODE_RUN; i++) {
        const uint16_t top = (uint16_t)(codes[i] << 8);
        halves[i] = (uint16_t)MOE_E4M3_AS_HALF(top);
    }
    UNROLL
    for (int i = 0; i < CODE_RUN; i += LANES)
        vec_store(to + i, vec_load_f16(halves + i) * MOE_E4M3_HALF_FACTOR * scale);
}

/* `run` codes that share a scale. They are stored last: for all that the compiler knows a store
 * changes the block, whose own scales it would then work out again. */
INLINE void dequantise_run(moe_real *to, moe_format format, const uint8_t *codes, unsigned column,
                           int run, float scale, int zero)
{
    if (format == MOE_FORMAT_FP8) {
        dequantise_fp8_run(to, codes + column, scale);
        return;
    }
    moe_floats values[CODE_RUN / LANES];
    UNROLL
    for (int i = 0; i < run / LANES; i++)
        values[i] = moe_decode(format, codes, column | i * LANES, LANES, zero) * scale;
    UNROLL
    for (int64_t i = 0; i < run / LANES; i++)
        vec_store(to + i * LANES, __builtin_convertvector(values[i], vec));
}

INLINE void dequantise_line_as(moe_format format, moe_traits traits, moe_real *to,
                               const quant_lines *from, int64_t line, int count)
{
    const moe_line stored = line_of(from, traits, line);
    const int run = traits.block_in % CODE_RUN ? CODE_RUN / 2 : CODE_RUN;
    const unsigned block =
        traits.options & MOE_ANY_BLOCKS ? from->scaling->block_in : traits.block_in;
    const unsigned skipped = (unsigned)from->first_column % traits.values;
    unsigned within = (unsigned)from->first_column % block;
    unsigned index = 0;
    for (int first = 0; first < count; first += run) {
        const float scale = moe_line_scale(stored, index);
        const int zero = moe_line_zero(stored, index);
        const unsigned column = (skipped + first) / run * run;
        if (traits.values % run == 0 || first + run <= count)
            dequantise_run(to + first, format, stored.codes, column, run, scale, zero);
        else
            for (int i = 0; first + i < count; i += LANES)
                vec_store(to + first + i,
                          __builtin_convertvector(moe_decode(format, stored.codes, column + i,
                                                             count - first - i, zero) *
                                                      scale,
                                                  vec));
        within += run;
        index += within == block;
        within = within == block ? 0 : within;
    }
}

#define DEQUANTISE_AS(format, ...)                                                                 \
    case format:                                                                                   \
        dequantise_line_as(format, moe_traits_of(format), to, from, line, (int)count);             \
        break;

/* Writes `count` values, and perhaps more up to a whole run. */
static void dequantise_line(moe_real *to, const quant_lines *from, int64_t line, int64_t count)
{
    if ((int)REAL == MOE_F64) /* core takes no codes beside fp64 */
        return;
    if (from->encoding->format == MOE_FORMAT_FP8 && from->scaling->scales.dtype == MOE_F32) {
        moe_traits usual = moe_traits_of(MOE_FORMAT_FP8);
        usual.scales = 1 << MOE_F32; /* which spares each run a choice of type */
        dequantise_line_as(MOE_FORMAT_FP8, usual, to, from, line, (int)count);
        return;
    }
    switch (from->encoding->format) {
        MOE_EACH_FORMAT(DEQUANTISE_AS)
    default: /* `query` declines it */
        break;
    }
}

#endif
