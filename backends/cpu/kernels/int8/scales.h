/* Scales and zero points that lie outside a format's blocks, with a line in each lane. */
#ifndef MOE_CPU_KERNELS_INT8_SCALES_H
#define MOE_CPU_KERNELS_INT8_SCALES_H

#include "backends/cpu/kernels/int8/unpack.h"

/* Element i of what one load holds. */
INLINE vec loaded_value(const words loaded[LOAD / 4], moe_dtype dtype, int i)
{
    switch (dtype) {
    case MOE_F32:
        return (vec)loaded[i];
    case MOE_F16:
        return half_of(loaded, 2 * i);
    case MOE_BF16:
        return (vec)(loaded[i / 2] >> (i % 2 * 16) << 16);
    case MOE_E4M3: {
        const words top = byte_of(loaded, i) << 8;
        return vec_from_halves(MOE_E4M3_AS_HALF(top)) * MOE_E4M3_HALF_FACTOR;
    }
    case MOE_E8M0: {
        const words power = byte_of(loaded, i);
        return (vec)(power << 23 | ((words)((power == 0) | (power == 255)) & 0x400000U));
    }
    case MOE_U8:
        return to_floats(byte_of(loaded, i));
    default:
        __builtin_trap();
    }
}

/* to[i] = factor * element i of each line. It may write up to a whole load. */
INLINE void load_values_as(moe_dtype dtype, vec *to, const uint8_t *const line[LANES],
                           int64_t count, int64_t stride, float factor)
{
    const int size = (int)moe_dtype_bytes(dtype);
    const int held = LOAD / size;
    for (int64_t first = 0; first < count; first += held) {
        words loaded[LOAD / 4];
        if (stride == 1 && count >= held) {
            first = host_min(first, count - held);
            vec_load_lines(loaded, line, first * size);
        } else {
            uint8_t copies[LANES][LOAD] = {{0}};
            const uint8_t *copy[LANES];
            for (int lane = 0; lane < LANES; lane++) {
                copy[lane] = copies[lane];
                for (int64_t i = 0; i < host_min(held, count - first); i++)
                    memcpy(copies[lane] + i * size, line[lane] + (first + i) * stride * size,
                           (size_t)size);
            }
            vec_load_lines(loaded, copy, 0);
        }
        UNROLL
        for (int i = 0; i < held; i++)
            to[first + i] = loaded_value(loaded, dtype, i) * factor;
    }
}

/* For `lines` lines from `first` on, of the scales or the zero points. */
static void load_values(vec *to, const moe_tensor *of, const quant_lines *from, int64_t first,
                        int64_t lines, float factor)
{
    const int64_t size = moe_dtype_bytes(of->dtype);
    const int64_t step = of->stride[1] * size;
    const int32_t block = from->scaling->block_out;
    const uint8_t *start = (const uint8_t *)host_data(of) + from->expert * of->stride[0] * size;
    const uint8_t *line[LANES];
    for (int lane = 0; lane < LANES; lane++) {
        const int32_t own = (int32_t)(from->first_line + first + host_min(lane, lines - 1));
        line[lane] = start + (block == 1 ? own : own / block) * step;
    }
    for (int64_t i = 0; of->stride[2] == 1 && i < LANES * of->shape[2] * size; i += CACHE_LINE)
        __builtin_prefetch(line[0] + 2 * LANES * step + i);
#define LOAD_AS(dtype)                                                                             \
    case dtype:                                                                                    \
        load_values_as(dtype, to, line, of->shape[2], of->stride[2], factor);                      \
        break;
    switch (of->dtype) {
        LOAD_AS(MOE_F32)
        LOAD_AS(MOE_F16)
        LOAD_AS(MOE_BF16)
        LOAD_AS(MOE_E4M3)
        LOAD_AS(MOE_E8M0)
        LOAD_AS(MOE_U8)
    default:
        __builtin_trap();
    }
}

/* Makes both what unpack_codes' codes need. */
static void load_outer_scales(vec *scales, vec *zero_points, const quant_lines *from, int64_t first,
                              int64_t lines)
{
    const moe_encoding *encoding = from->encoding;
    const moe_format format = encoding->format;
    const int is_e2m1 = moe_traits_of(format).codes == MOE_E2M1;
    const moe_tensor *each = &encoding->tensor_scale;
    const float factor =
        each->dtype ? ((const float *)host_data(each))[from->expert * each->stride[0]] : 1;
    load_values(scales, &from->scaling->scales, from, first, lines, is_e2m1 ? factor / 2 : factor);
    if (is_e2m1)
        return;
    const int64_t count = from->scaling->scales.shape[2];
    if (encoding->zero_points.dtype)
        load_values(zero_points, &encoding->zero_points, from, first, lines, 1);
    for (int64_t i = 0; i < count; i++)
        if (!encoding->zero_points.dtype)
            zero_points[i] = vec_splat(format == MOE_FORMAT_UINT4 ? 8 : 0);
        else if (format == MOE_FORMAT_UINT8)
            zero_points[i] -= 128;
        else if (format == MOE_FORMAT_INT8)
            zero_points[i] -= to_floats((words)(zero_points[i] > 127) & 256);
}

#endif
