/* Quantised weights in the format FORMAT, with scales of the type SCALES: a GEMV that reads them
 * where they lie, and dequantising. An item takes eight neighbouring codes of a line at a time. */
#include "backends/opencl/kernels/gemv.h"
#include "backends/opencl/kernels/lanes.h"

#include "backends/common/formats/line.h"

#define SCALING                                                                                    \
    TENSOR(scales), TENSOR(zero_points), TENSOR(tensor_scale), const int block_out,                \
        const int block_in

/* Opens the tensors of SCALING, and makes the moe_line `line`. */
#define OPEN_LINE(expert, output)                                                                  \
    OPEN(scales);                                                                                  \
    OPEN(zero_points);                                                                             \
    OPEN(tensor_scale);                                                                            \
    const moe_line line =                                                                          \
        line_of(weight, scales, zero_points, tensor_scale, expert, output, (output) / block_out)

FUNCTION moe_line line_of(tensor weight, tensor scales, tensor zero_points, tensor tensor_scale,
                          int expert, int output, int block)
{
    const int size = SCALES == MOE_F32 ? 4 : SCALES == MOE_F16 || SCALES == MOE_BF16 ? 2 : 1;
    const moe_line line = {
        (global const uchar *)weight.data +
            (at(weight, expert, output) >> (weight.dtype == MOE_E2M1)),
        (global const uchar *)scales.data + at(scales, expert, block) * size,
        zero_points.dtype ? (global const uchar *)zero_points.data + at(zero_points, expert, block)
                          : 0,
        scales.stride[2] * size,
        zero_points.stride[2],
        SCALES,
        tensor_scale.dtype
            ? ((global const float *)tensor_scale.data)[expert * tensor_scale.stride[0]]
            : 1};
    return line;
}

/* The values from `column` on, in a line of `length`. Those past its end are of code 0. */
FUNCTION float8 dequantise(moe_line line, int block_in, int column, int length)
{
    const int block = column / block_in;
    return moe_decode(FORMAT, line.codes, column, length - column, moe_line_zero(line, block)) *
           moe_line_scale(line, block);
}

/* As gemv_along. */
KERNEL(GEMM_ITEMS) void quant_gemv(ROW_PRODUCT, SCALING)
{
    local real parts[ALONG_COLUMNS][LANES + 1];
    OPEN_ROW_PRODUCT;
    const row_info r = find_row(&p, group_index() % map.rows);
    const int corner = group_index() / map.rows * ALONG_COLUMNS;
    const int output = corner + item_index() / LANES;
    real4 sum = 0;
    if (r.expert >= 0 && output < out.columns) {
        global const storage *x = input_of(&p, r);
        OPEN_LINE(r.expert, output);
#pragma unroll 4
        for (int d = item_index() % LANES * 8; d < in.columns; d += 8 * LANES) {
            const float8 values = dequantise(line, block_in, d, in.columns);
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
    OPEN(out);
    const int expert = group_index() / outputs, output = group_index() % outputs;
    if (count_rows(map, expert) <= 0)
        return;
    OPEN_LINE(expert, output);
    for (int column = 8 * item_index(); column < out.columns; column += 8 * ITEMS) {
        float values[8];
        vstore8(dequantise(line, block_in, column, out.columns), 0, values);
        for (int i = 0; i < 8 && column + i < out.columns; i++)
            store(out, at(out, expert, output) + column + i, values[i]);
    }
}
