/* Quantised weights: decoding with them where they lie, and widening them. An item takes eight
 * neighbouring codes of a line at a time. */
#include "backends/common/formats.h"
#include "backends/opencl/kernels/gemv.h"

typedef struct quant_line {
    global const uchar *codes;
    tensor scales;
    long first_scale;
    int block_in, length;
    bool is_mx;
} quant_line;

#define SCALING TENSOR(scales), const int block_out, const int block_in

FUNCTION quant_line line_of(tensor weight, tensor scales, int block_out, int block_in, int expert,
                            int output)
{
    const bool is_mx = weight.dtype == MOE_E2M1;
    const quant_line line = {(global const uchar *)weight.data +
                                 (at(weight, expert, output) >> is_mx),
                             scales,
                             at(scales, expert, output / block_out),
                             block_in,
                             weight.columns,
                             is_mx};
    return line;
}

/* Up to eight bytes; the rest are 0. */
FUNCTION uchar8 load_bytes(global const uchar *from, int count)
{
    if (count >= 8 && (size_t)from % 8 == 0)
        return *(global const uchar8 *)from;
    uchar bytes[8];
    for (int i = 0; i < 8; i++)
        bytes[i] = i < count ? from[i] : 0;
    return vload8(0, bytes);
}

/* The values from `column` on, and zeros past the line's end. */
FUNCTION float8 dequantise(const quant_line *line, int column)
{
    const long scale_at = line->first_scale + column / line->block_in * line->scales.stride[2];
    uint8 halves;
    float factor, scale;
    if (line->is_mx) {
        global const uchar *from = line->codes + column / 2;
        const uint word =
            as_uint((size_t)from % 4 == 0 ? *(global const uchar4 *)from : vload4(0, from));
        const uint8 codes = (uint8)word >> (uint8)(0, 4, 8, 12, 16, 20, 24, 28) << 12;
        const uint stored = ((global const uchar *)line->scales.data)[scale_at];
        halves = MOE_CODES_AS_HALVES(codes, 1U, 4, MOE_E2M1_EXPONENT, MOE_F16_EXPONENT);
        factor = 1 << MOE_CODES_SHORTFALL(MOE_E2M1_EXPONENT, MOE_F16_EXPONENT);
        scale = as_float(MOE_E8M0_AS_FLOAT_BITS(stored));
    } else {
        const uint8 codes = convert_uint8(load_bytes(line->codes + column, line->length - column))
                            << 8;
        halves = MOE_CODES_AS_HALVES(codes, 1U, 8, MOE_E4M3_EXPONENT, MOE_F16_EXPONENT) |
                 MOE_E4M3_NAN_SIGNS(codes, 0x100U) >> 1;
        factor = 1 << MOE_CODES_SHORTFALL(MOE_E4M3_EXPONENT, MOE_F16_EXPONENT);
        scale = ((global const float *)line->scales.data)[scale_at];
    }
    const ushort8 bits = convert_ushort8(halves);
    return vload_half8(0, (private const half *)&bits) * factor * scale;
}

/* As gemv_along. */
KERNEL(GEMM_ITEMS) void quant_gemv(ROW_PRODUCT, SCALING)
{
    local real parts[ALONG_COLUMNS][LANES + 1];
    OPEN_ROW_PRODUCT;
    OPEN(scales);
    const row_info r = find_row(&p, group_index() % map.rows);
    const int corner = group_index() / map.rows * ALONG_COLUMNS;
    const int output = corner + item_index() / LANES;
    real4 sum = 0;
    if (r.expert >= 0 && output < out.columns) {
        global const storage *x = input_of(&p, r);
        const quant_line line = line_of(weight, scales, block_out, block_in, r.expert, output);
#pragma unroll 4
        for (int d = item_index() % LANES * 8; d < in.columns; d += 8 * LANES) {
            const float8 values = dequantise(&line, d);
            sum += widen(load_quad(x + d, 1, in.columns - d, packed)) * values.lo +
                   widen(load_quad(x + d + 4, 1, in.columns - d - 4, packed)) * values.hi;
        }
    }
    finish_along(&p, r, corner, parts, sum.x + sum.y + sum.z + sum.w);
}

/* A group takes one of each expert's `outputs` lines. */
KERNEL(ITEMS) void dequantise_weights(MAP, TENSOR(weight), SCALING, TENSOR(out), const int outputs)
{
    OPEN_MAP;
    OPEN(weight);
    OPEN(scales);
    OPEN(out);
    const int expert = group_index() / outputs, output = group_index() % outputs;
    if (count_rows(map, expert) <= 0)
        return;
    const quant_line line = line_of(weight, scales, block_out, block_in, expert, output);
    for (int column = 8 * item_index(); column < out.columns; column += 8 * ITEMS) {
        float values[8];
        vstore8(dequantise(&line, column), 0, values);
        for (int i = 0; i < 8 && column + i < out.columns; i++)
            store(out, at(out, expert, output) + column + i, values[i]);
    }
}
