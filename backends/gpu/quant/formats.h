/* The formats that have fast kernels, as those see them. A *line* is the codes of one output. */
#ifndef MOE_GPU_QUANT_FORMATS_H
#define MOE_GPU_QUANT_FORMATS_H

#include "backends/common/formats/small_floats.h"
#include "backends/gpu/support/chunk.h"

namespace moe
{

struct Mxfp4 {
    static constexpr int width = 4, exponent = MOE_E2M1_EXPONENT; /* of a code, in bits */
    using Scale = uint8_t;

    __device__ static float value_of(uint32_t scale)
    {
        return bit_cast<float>(MOE_E8M0_AS_FLOAT_BITS(scale));
    }
};

/* A 16-bit type holds every code times every scale, over 2^excess_log2. So a kernel can multiply
 * those without rounding, and leave that power and the tensor's scale to the sums. */
struct Nvfp4 {
    static constexpr int width = 4, exponent = MOE_E2M1_EXPONENT, excess_log2 = 8;
};

struct Uint4 {
    static constexpr int width = 4;
};

struct Fp8 {
    static constexpr int width = 8, exponent = MOE_E4M3_EXPONENT;
    using Scale = float;

    __device__ static float value_of(float scale)
    {
        return scale;
    }
};

/* An fp32, 16-bit or E8M0 scale from a word's low bits, with no branch. */
template <bool MayBeE8m0>
__device__ inline float scale_in_word(uint32_t bits, moe_dtype dtype)
{
    const float wide = bit_cast<float>(bits << (dtype == MOE_BF16 ? 16 : 0));
    const float value = dtype == MOE_F16 ? widen_low<f16>(bits) : wide;
    return MayBeE8m0 && dtype == MOE_E8M0 ? Mxfp4::value_of(bits & 255) : value;
}

/* NVFP4's further scale, for each expert. */
struct TensorScale {
    const float *data;
    int64_t stride;

    TensorScale() = default;
    TensorScale(const moe_tensor &tensor) : data(data_of<float>(tensor)), stride(tensor.stride[0])
    {
    }

    __device__ float of(int expert) const
    {
        return data[expert * stride];
    }
};

/* Only for a descriptor without MOE_EXTRA_ENCODING, which can have no other format. */
template <typename Body>
auto with_format(moe_dtype dtype, Body body)
{
    return dtype == MOE_E2M1 ? body(Mxfp4{}) : body(Fp8{});
}

template <typename T>
constexpr int exponent_width = is_same<T, f16> ? MOE_F16_EXPONENT : MOE_BF16_EXPONENT;

template <typename T>
constexpr int exponent_bias = (1 << (exponent_width<T> - 1)) - 1;

template <typename T>
__device__ inline uint32_t power_of_two_pair(uint32_t exponent)
{
    return (exponent + exponent_bias<T>)*(0x10001u << (15 - exponent_width<T>));
}

template <typename Format, typename T>
constexpr int shortfall = MOE_CODES_SHORTFALL(Format::exponent, exponent_width<T>);

/* Code i of each half of a word, as a pair of T that is 2^shortfall too small. */
template <typename Format, typename T, bool MayBeNan = true>
__device__ inline uint32_t dequantise_pair(uint32_t word, int i)
{
    const uint32_t codes = word << (16 - (i + 1) * Format::width);
    uint32_t pair =
        MOE_CODES_AS_HALVES(codes, 0x10001u, Format::width, Format::exponent, exponent_width<T>);
    if constexpr (MayBeNan && is_same<Format, Fp8>) {
        const uint32_t signs = MOE_E4M3_NAN_SIGNS(codes, 0x1000100u);
        pair |= signs - (signs >> 15);
    }
    return pair;
}

/* A chunk of a line as it is stored. */
template <typename Format>
struct QuantChunk {
    static constexpr int bytes = chunk_size * Format::width / 8;
    struct alignas(bytes) Words {
        uint32_t at[bytes / 4];
    };

    Words words;
    typename Format::Scale scale;

    __device__ Chunk<float> widened() const
    {
        constexpr int pairs = 16 / Format::width; /* in a word */
        Chunk<float> chunk;
#pragma unroll
        for (int i = 0; i < chunk_size / 2; i++) {
            const uint32_t pair = dequantise_pair<Format, f16>(words.at[i / pairs], i % pairs);
            chunk[i / pairs * 2 * pairs + i % pairs] = widen_low<f16>(pair);
            chunk[i / pairs * 2 * pairs + i % pairs + pairs] = widen_high<f16>(pair);
        }
        return chunk.times(1 << shortfall<Format, f16>).times(Format::value_of(scale));
    }
};

template <typename Format>
struct QuantLine {
    const uint8_t *codes;
    const typename Format::Scale *scales;
};

/* A weight that is not transposed. */
template <typename Format>
struct QuantWeight {
    const uint8_t *codes;
    const typename Format::Scale *scales;
    int64_t code_stride[2]; /* in bytes */
    int64_t scale_stride[3];
    unsigned block_out, block_in;

    QuantWeight() = default;
    QuantWeight(const moe_tensor &weight, const moe_scaling &scaling, const moe_encoding &)
        : codes(data_of<uint8_t>(weight)), scales(data_of<typename Format::Scale>(scaling.scales)),
          code_stride{weight.stride[0] * Format::width / 8, weight.stride[1] * Format::width / 8},
          scale_stride{scaling.scales.stride[0], scaling.scales.stride[1],
                       scaling.scales.stride[2]},
          block_out(unsigned(scaling.block_out)), block_in(unsigned(scaling.block_in))
    {
    }

    __device__ QuantLine<Format> line(int expert, unsigned output) const
    {
        const unsigned block = is_same<Format, Mxfp4> ? output : output / block_out;
        return {codes + expert * code_stride[0] + output * code_stride[1],
                scales + expert * scale_stride[0] + block * scale_stride[1]};
    }

    /* Which of a line's scales a column has. */
    __device__ int64_t scale_at(unsigned column) const
    {
        return (is_same<Format, Mxfp4> ? column / 32 : column / block_in) * scale_stride[2];
    }

    /* `count` codes are left in the line, at any address. Any more read as 0. */
    __device__ QuantChunk<Format> fetch(QuantLine<Format> from, unsigned column, int count) const
    {
        using Stored = QuantChunk<Format>;
        const uint8_t *first = from.codes + column / chunk_size * Stored::bytes;
        Stored chunk = {{}, from.scales[scale_at(column)]};
        if (count >= chunk_size && reinterpret_cast<uintptr_t>(first) % Stored::bytes == 0) {
            chunk.words = *reinterpret_cast<const typename Stored::Words *>(first);
        } else {
#pragma unroll
            for (int i = 0; i < Stored::bytes; i++) {
                if (i * 8 / Format::width < count)
                    chunk.words.at[i / 4] |= uint32_t(first[i]) << (i % 4 * 8);
            }
        }
        return chunk;
    }
};

} // namespace moe
#endif
