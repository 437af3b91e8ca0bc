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
    int64_t ahead;        /* how far to prefetch, in bytes */
    int64_t expert;
    int64_t first_line;
    int64_t first_column;
} quant_lines;

/* The same lines from a later column on. `from` starts a block. */
static inline quant_lines quant_columns_from(const quant_lines *from, int64_t skipped)
{
    const moe_traits traits = moe_traits_of(from->encoding->format);
    quant_lines part = *from;
    part.codes += (int64_t)((int32_t)skipped / traits.values) * traits.bytes;
    part.first_column += skipped;
    return part;
}

/* The part from element [expert,i,j] on, of a weight as its descriptor has it. */
static quant_lines quant_lines_of(const moe_desc *head, const moe_tensor *weight,
                                  const moe_scaling *scaling, const moe_encoding *encoding,
                                  int64_t expert, int64_t i, int64_t j)
{
    const int transposed = scaling->is_transposed;
    quant_lines part = {.scaling = scaling,
                        .encoding = moe_encoding_of(head, weight, encoding),
                        .step = moe_stored_stride(weight, transposed ? 2 : 1),
                        .expert = expert,
                        .first_line = transposed ? j : i};
    part.codes = (const uint8_t *)host_data(weight) + expert * moe_stored_stride(weight, 0) +
                 part.first_line * part.step;
    return quant_columns_from(&part, transposed ? i : j);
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

/* Where a line's values go: to memory, or if `is_dot` into a dot product. */
typedef struct value_sink {
    int is_dot;
    moe_real *to;
    const moe_real *in; /* the other factor */
    vec sums[CODE_RUN / LANES];
} value_sink;

INLINE void take_values(value_sink *sink, int64_t first, int i, vec values)
{
    if (sink->is_dot)
        sink->sums[i] = vec_fma(values, vec_load(sink->in + first + i * LANES), sink->sums[i]);
    else
        vec_store(sink->to + first + i * LANES, values);
}

/* FP8 goes through 16-bit lanes, which takes half the instructions of its decoder. Shifted up, a
 * signed code is an fp16 but for a second sign in bit 14. That bit must be set for NaN alone, the
 * only code from which adding one carries into it. The values are too small by
 * MOE_E4M3_HALF_FACTOR.
 */
INLINE void store_fp8_as_halves(uint16_t halves[2 * LANES], const uint8_t *codes)
{
#ifdef TIER_FP8_AS_HALVES
    vec_store_fp8_as_halves(halves, codes);
#else
    for (int i = 0; i < 2 * LANES; i++) {
        const uint16_t shifted = (uint16_t)((int8_t)codes[i] * 128);
        halves[i] = shifted ^ ((shifted + 128) & 0x4000);
    }
#endif
}

INLINE void load_fp8(vec to[2], const uint8_t *codes)
{
    _Alignas(vec) uint16_t halves[2 * LANES];
    store_fp8_as_halves(halves, codes);
    to[0] = vec_load_f16(halves);
    to[1] = vec_load_f16(halves + LANES);
}

/* Each value is multiplied by both factors. */
INLINE void dequantise_fp8_run(value_sink *sink, int first, const uint8_t *codes, float factor,
                               float scale)
{
    UNROLL
    for (int i = 0; i < CODE_RUN / LANES; i += 2) {
        vec small[2];
        load_fp8(small, codes + i * LANES);
        take_values(sink, first, i, small[0] * factor * scale);
        take_values(sink, first, i + 1, small[1] * factor * scale);
    }
}

/* `run` codes that share a scale. They are stored last: for all that the compiler knows a store
 * changes the block, whose own scales it would then work out again. */
INLINE void dequantise_run(value_sink *sink, int first, moe_format format, const uint8_t *codes,
                           unsigned column, int run, float scale, int zero)
{
    if (format == MOE_FORMAT_FP8) {
        dequantise_fp8_run(sink, first, codes + column, MOE_E4M3_HALF_FACTOR, scale);
        return;
    }
    moe_floats values[CODE_RUN / LANES];
    UNROLL
    for (int i = 0; i < run / LANES; i++)
        values[i] = moe_decode(format, codes, column | i * LANES, LANES, zero) * scale;
    UNROLL
    for (int i = 0; i < run / LANES; i++)
        take_values(sink, first, i, __builtin_convertvector(values[i], vec));
}

enum { LONGEST_PART = 4096, MOST_SCALES = LONGEST_PART / 16 };

/* The blocks that the first `length` codes of a line lie in. */
INLINE int count_scales(const quant_lines *from, int64_t length)
{
    const int32_t block_in = from->scaling->block_in;
    return 1 + (int)((from->first_column % block_in + length - 1) / block_in);
}

/* Converts a line's first `count` scales, whole vectors at a time where they lie side by side. */
static void load_line_scales(moe_real to[MOST_SCALES], const moe_line *line, int count)
{
    const moe_dtype dtype = line->scale_dtype;
    int i = 0;
    if (line->scale_step == moe_dtype_bytes(dtype) && dtype == MOE_E4M3) {
        for (vec small[2]; i < count && count >= 2 * LANES; i += 2 * LANES) {
            i = (int)host_min(i, count - 2 * LANES);
            load_fp8(small, line->scales + i);
            vec_store(to + i, small[0] * MOE_E4M3_HALF_FACTOR * line->tensor_scale);
            vec_store(to + i + LANES, small[1] * MOE_E4M3_HALF_FACTOR * line->tensor_scale);
        }
    } else if (line->scale_step == moe_dtype_bytes(dtype) && dtype == MOE_E8M0) {
        for (; i < count; i++)
            to[i] = host_bits_float(MOE_E8M0_AS_FLOAT_BITS((unsigned)line->scales[i])) *
                    line->tensor_scale;
    } else if (line->scale_step == moe_dtype_bytes(dtype)) {
        for (; i < count && count >= LANES; i += LANES) {
            i = (int)host_min(i, count - LANES);
            vec_store(to + i, vec_load_as(line->scales, i, dtype) * line->tensor_scale);
        }
    }
    for (; i < count; i++)
        to[i] = moe_line_scale(*line, i);
}

/* `count` is at most LONGEST_PART. */
INLINE void dequantise_line_as(moe_format format, moe_traits traits, value_sink *sink,
                               const quant_lines *from, int64_t line, int count)
{
    const moe_line stored = line_of(from, traits, line);
    const int run = traits.block_in % CODE_RUN ? CODE_RUN / 2 : CODE_RUN;
    const unsigned block =
        traits.options & MOE_ANY_BLOCKS ? from->scaling->block_in : traits.block_in;
    const int64_t ahead = from->ahead;
    unsigned within = (unsigned)from->first_column % block;
    moe_real scales[MOST_SCALES];
    if (traits.scales)
        load_line_scales(scales, &stored, 1 + (int)((within + (unsigned)count - 1) / block));
    const uint8_t *codes = stored.codes; /* the block that holds `column` */
    unsigned column = (unsigned)from->first_column % traits.values;
    unsigned index = 0;
    int first = 0;
    /* A long block of FP8 takes one multiply and not two, unless that could overflow. */
    while (format == MOE_FORMAT_FP8 && block > CODE_RUN && first + run <= count &&
           fabsf((float)scales[index]) < 0x1p119F) {
        const float scale = (float)scales[index] * MOE_E4M3_HALF_FACTOR;
        const int length = (int)host_min(block - within, (count - first) / run * run);
        for (const int end = first + length; first < end; first += run, codes += run) {
            __builtin_prefetch(codes + ahead);
            dequantise_fp8_run(sink, first, codes, 1, scale);
        }
        within = within + length == block ? 0 : within + length;
        index += within == 0;
    }
    for (; traits.values % run == 0 ? first < count : first + run <= count; first += run) {
        column = traits.values > run ? column / run * run : 0;
        __builtin_prefetch(codes + ahead + column * traits.bytes / traits.values);
        dequantise_run(sink, first, format, codes, column, run,
                       traits.scales ? (float)scales[index] : 1, moe_line_zero(stored, index));
        codes += (column + run) / traits.values * traits.bytes;
        column = (column + run) % traits.values;
        within = block == (unsigned)run || within + run == block ? 0 : within + run;
        index += within == 0;
    }
    for (column = 0; traits.values % run != 0 && first < count; first += LANES, column += LANES) {
        const moe_floats values =
            moe_decode(format, codes, column, count - first, moe_line_zero(stored, index));
        take_values(
            sink, first, 0,
            __builtin_convertvector(values * (traits.scales ? (float)scales[index] : 1), vec));
    }
}

INLINE moe_real dot_line_as(moe_format format, const moe_real *in, const quant_lines *from,
                            int64_t line, int count)
{
    value_sink sink = {.is_dot = 1, .in = in};
    dequantise_line_as(format, moe_traits_of(format), &sink, from, line, count);
    for (int i = 1; i < CODE_RUN / LANES; i++)
        sink.sums[0] += sink.sums[i];
    return vec_sum(sink.sums[0]);
}

/* A function for each, as in one switch the compiler takes every loop for a rare one. Core takes no
 * codes beside fp64. */
#define DEFINE_LINE_KERNELS(format, ...)                                                           \
    static void dequantise_##format(moe_real *to, const quant_lines *from, int64_t line,           \
                                    int count)                                                     \
    {                                                                                              \
        value_sink sink = {0};                                                                     \
        sink.to = to;                                                                              \
        if ((int)REAL != MOE_F64)                                                                  \
            dequantise_line_as(format, moe_traits_of(format), &sink, from, line, count);           \
    }                                                                                              \
    static moe_real dot_##format(const moe_real *in, const quant_lines *from, int64_t line,        \
                                 int count)                                                        \
    {                                                                                              \
        return (int)REAL != MOE_F64 ? dot_line_as(format, in, from, line, count) : NAN;            \
    }
MOE_EACH_FORMAT(DEFINE_LINE_KERNELS)

#define DEQUANTISE_ENTRY(format, ...) [format] = dequantise_##format,
#define DOT_ENTRY(format, ...) [format] = dot_##format,

/* Writes `count` values, and perhaps more up to a whole run. */
static void dequantise_line(moe_real *to, const quant_lines *from, int64_t line, int64_t count)
{
    static void (*const kernels[])(moe_real *, const quant_lines *, int64_t,
                                   int) = {MOE_EACH_FORMAT(DEQUANTISE_ENTRY)};
    kernels[from->encoding->format](to, from, line, (int)count);
}

/* `in` has zeros after its `count` values, up to a whole vector. */
static moe_real dot_line(const moe_real *in, const quant_lines *from, int64_t line, int64_t count)
{
    static moe_real (*const kernels[])(const moe_real *, const quant_lines *, int64_t,
                                       int) = {MOE_EACH_FORMAT(DOT_ENTRY)};
    return kernels[from->encoding->format](in, from, line, (int)count);
}

#endif
