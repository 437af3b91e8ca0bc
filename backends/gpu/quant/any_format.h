/* A weight in any format of the list, as formats.h has those that the fast kernels know. The
 * format is chosen as the kernel runs, so one kernel serves them all. A decoder has one lane here,
 * and reads a byte at a time, so any address will do. */
#ifndef MOE_GPU_QUANT_ANY_FORMAT_H
#define MOE_GPU_QUANT_ANY_FORMAT_H

#include <math.h>

#include "backends/gpu/quant/formats.h"
#include "backends/gpu/support/divisor.h"

#define MOE_DECODER __device__ inline __attribute__((always_inline))
#define MOE_GLOBAL

typedef int moe_ints;
typedef float moe_floats;

MOE_DECODER int moe_load_bytes(const uint8_t *at, int count)
{
    return count > 0 ? *at : 0;
}

MOE_DECODER int moe_load_fields(const uint8_t *at, unsigned i, int bits)
{
    return at[i / (8 / bits)] >> (i * bits % 8) & ((1 << bits) - 1);
}

MOE_DECODER float moe_to_floats(int number)
{
    return float(number);
}

MOE_DECODER float moe_from_half(unsigned bits)
{
    return moe::widen_low<moe::f16>(bits);
}

MOE_DECODER float moe_from_halves(int bits)
{
    return moe_from_half(bits);
}

MOE_DECODER float moe_from_bits(unsigned bits)
{
    return moe::bit_cast<float>(bits);
}

/* The table becomes two constants, as indexing it would put it in memory. */
MOE_DECODER float moe_look_up(const signed char (&table)[16], int index)
{
    uint64_t low = 0, high = 0;
#pragma unroll
    for (int i = 0; i < 8; i++) {
        low |= uint64_t(uint8_t(table[i])) << 8 * i;
        high |= uint64_t(uint8_t(table[8 + i])) << 8 * i;
    }
    return int8_t((index & 8 ? high : low) >> 8 * (index & 7));
}

#include "backends/common/formats/line.h"
#include "backends/common/formats/traits.h"

namespace moe
{

struct AnyFormat {
};

/* with_format, for a kernel that takes every format. */
template <typename Body>
auto with_any_format(const moe_desc &head, moe_dtype dtype, Body body)
{
    return head.extras & MOE_EXTRA_ENCODING ? body(AnyFormat{}) : with_format(dtype, body);
}

template <>
struct QuantChunk<AnyFormat> {
    Chunk<float> values;

    __device__ Chunk<float> widened() const
    {
        return values;
    }
};

template <>
struct QuantLine<AnyFormat> : moe_line {
    moe_format format;
    Divisor block_in;
};

template <>
struct QuantWeight<AnyFormat> {
    /* A tensor of any type, with its strides in bytes. An absent one is null at every index. */
    struct Bytes {
        const uint8_t *data;
        int64_t stride[3];

        Bytes() = default;
        Bytes(const moe_tensor &tensor) : data(data_of<uint8_t>(tensor))
        {
            for (int i = 0; i < 3; i++)
                stride[i] = i < tensor.rank ? stride_bytes(tensor, i) : 0;
        }

        __device__ const uint8_t *at(int i, unsigned j) const
        {
            return data + i * stride[0] + j * stride[1];
        }
    };

    Bytes codes, scales, zero_points, tensor_scale;
    moe_format format;
    moe_dtype scale_dtype;
    Divisor block_out, block_in;

    QuantWeight() = default;
    QuantWeight(const moe_tensor &weight, const moe_scaling &scaling, const moe_encoding &encoding)
        : codes(weight), scales(scaling.scales), zero_points(encoding.zero_points),
          tensor_scale(encoding.tensor_scale), format(encoding.format),
          scale_dtype(scaling.scales.dtype), block_out(greater(scaling.block_out, 1)),
          block_in(greater(scaling.block_in, 1))
    {
    }

    __device__ QuantLine<AnyFormat> line(int expert, unsigned output) const
    {
        const unsigned block = block_out.divide(output);
        return {{codes.at(expert, output), scales.at(expert, block), zero_points.at(expert, block),
                 scales.stride[2], zero_points.stride[2], scale_dtype,
                 tensor_scale.data ? moe_scale_value(tensor_scale.at(expert, 0), MOE_F32) : 1},
                format,
                block_in};
    }

    /* The columns are joined by an OR so that the compiler sees what they share, such as a scale.
     */
    template <moe_format Format>
    __device__ static Chunk<float> decode(const uint8_t *line, unsigned chunk, int count, int zero)
    {
        Chunk<float> values;
#pragma unroll
        for (int i = 0; i < chunk_size; i++)
            values[i] = moe_decode(Format, line, chunk * chunk_size | i, count - i, zero);
        return values;
    }

#define MOE_FETCH_CASE(format, ...)                                                                \
    case format:                                                                                   \
        values = decode<format>(from.codes, column / chunk_size, count, zero);                     \
        break;

    /* `count` codes are left in the line. Any more read as code 0. */
    __device__ static QuantChunk<AnyFormat> fetch(const QuantLine<AnyFormat> &from, unsigned column,
                                                  int count)
    {
        const unsigned block = from.block_in.divide(column);
        const float scale = moe_line_scale(from, block);
        const int zero = moe_line_zero(from, block);
        Chunk<float> values = {};
        switch (from.format) {
            MOE_EACH_FORMAT(MOE_FETCH_CASE)
        default: /* `query` declines it */
            break;
        }
        return {values.times(scale)};
    }
};

} // namespace moe

#endif
