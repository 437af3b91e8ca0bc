/* How a lane turns a pack of weights into the matrix instruction's operand, a *chunk* of eight at a
 * time. Most AMD cards have no arithmetic on pairs of bf16, so none is used. */
#ifndef MOE_HIP_STREAM_CODECS_H
#define MOE_HIP_STREAM_CODECS_H

#include "backends/gpu/quant/formats.h"

namespace moe::amd::stream
{

struct Plain {
    static constexpr int width = 16;
};

/* In these formats a scale multiplies the sums, so no weight is rounded. */
template <typename Format>
constexpr bool scales_sums = is_same<Format, Fp8> || is_same<Format, Uint4>;

/* What was loaded with a pack. */
struct Scale {
    uint32_t bits; /* with anything above them */
    uint32_t zero; /* the zero point of integers */
};

/* A codec is made from a pack and its Scale. chunk(i) gives the values. Those of codes are in the
 * order 0, 2, 1, 3, 4, 6, 5, 7, which is the cheapest. */
template <typename Isa, typename Format, typename T>
struct Codec;

/* Puts a chunk of inputs in that order. */
template <typename Isa, typename T>
__device__ inline Pack<T> arranged(const Pack<T> &inputs, bool for_codes)
{
    const uint32_t selectors[] = {for_codes ? 0x05040100u : 0x03020100u,
                                  for_codes ? 0x07060302u : 0x07060504u};
    Pack<T> chunk;
#pragma unroll
    for (int i = 0; i < 4; i++)
        chunk.words[i] =
            Isa::permute_bytes(inputs.words[i & 2], inputs.words[i | 1], selectors[i % 2]);
    return chunk;
}

/* Two values that T holds exactly. */
template <typename Isa, typename T>
__device__ inline uint32_t exact_pair(float low, float high)
{
    if constexpr (is_same<T, f16>)
        return Isa::truncate_halves(low, high);
    else
        return Isa::permute_bytes(bit_cast<uint32_t>(low), bit_cast<uint32_t>(high), 0x07060302);
}

template <typename Isa, typename T>
struct Codec<Isa, Plain, T> {
    const Pack<T> pack;

    __device__ Codec(const Pack<T> &own, Scale) : pack(own)
    {
    }

    __device__ Pack<T> chunk(int) const
    {
        return pack;
    }
};

/* A code's bits are moved into an fp16's. bf16 gets that number, as in its own bits the small codes
 * would be subnormal. Either is MOE_E4M3_HALF_FACTOR times too small. */
template <typename Isa, typename T>
struct Codec<Isa, Fp8, T> {
    const Pack<T> pack;
    uint32_t nans = 0;

    __device__ Codec(const Pack<T> &own, Scale) : pack(own)
    {
#pragma unroll
        for (const uint32_t word : pack.words)
            nans |= MOE_E4M3_NAN_SIGNS(word, 0x1010101u);
    }

    /* A NaN code passes for 480. Any one weight that is NaN spoils the same sums. */
    __device__ Pack<T> chunk(int index) const
    {
        Pack<T> values;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const uint32_t pair =
                dequantise_pair<Fp8, f16, false>(pack.words[2 * index + i / 2], i % 2);
            values.words[i] = is_same<T, f16>
                                  ? pair
                                  : exact_pair<Isa, T>(widen_low<f16>(pair), widen_high<f16>(pair));
        }
        values.words[0] = index == 0 && nans ? 0x7fff : values.words[0];
        return values;
    }
};

template <typename Isa, typename T>
struct Codec<Isa, Uint4, T> {
    const Pack<T> pack;
    const float zero;

    __device__ Codec(const Pack<T> &own, Scale scale) : pack(own), zero(float(scale.zero))
    {
    }

    __device__ Pack<T> chunk(int index) const
    {
        Pack<T> values;
#pragma unroll
        for (int odd = 0; odd < 2; odd++) {
            const uint32_t codes = Isa::here(pack.words[index] >> 4 * odd & 0x0f0f0f0fu);
            const auto value = [&](int i) { return float(codes >> 8 * i & 255) - zero; };
            values.words[odd] = exact_pair<Isa, T>(value(0), value(1));
            values.words[odd + 2] = exact_pair<Isa, T>(value(2), value(3));
        }
        return values;
    }
};

/* E2M1's eight magnitudes times a scale, as their low bytes and their high bytes. One permutation
 * then looks up a byte of four codes. */
template <typename Isa, typename Format, typename T>
struct Magnitudes {
    uint32_t low[2], high[2];

    /* T holds NVFP4's products exactly, and MXFP4's that are within its range. */
    __device__ explicit Magnitudes(float scale)
    {
        const auto pair = [&](float first, float second) {
            return is_same<Format, Mxfp4> && is_same<T, f16>
                       ? narrow_pair<T>(first * scale, second * scale)
                       : exact_pair<Isa, T>(first * scale, second * scale);
        };
        const uint32_t pairs[] = {pair(0, 0.5f), pair(1, 1.5f), pair(2, 3), pair(4, 6)};
#pragma unroll
        for (int i = 0; i < 2; i++) {
            low[i] = Isa::permute_bytes(pairs[2 * i], pairs[2 * i + 1], 0x06040200);
            high[i] = Isa::permute_bytes(pairs[2 * i], pairs[2 * i + 1], 0x07050301);
        }
    }

    __device__ Pack<T> look_up(uint32_t word) const
    {
        Pack<T> values;
#pragma unroll
        for (int odd = 0; odd < 2; odd++) {
            const uint32_t indices = word >> 4 * odd & 0x07070707u;
            const uint32_t signs = word << 4 * (1 - odd) & 0x80808080u;
            const uint32_t lows = Isa::permute_bytes(low[0], low[1], indices);
            uint32_t highs = Isa::permute_bytes(high[0], high[1], indices);
            /* Only NVFP4's scale has a sign, and the OR is part of another instruction. */
            highs = is_same<Format, Nvfp4> ? highs ^ signs : highs | signs;
            values.words[odd] = Isa::permute_bytes(lows, highs, 0x05010400);
            values.words[odd + 2] = Isa::permute_bytes(lows, highs, 0x07030602);
        }
        return values;
    }
};

template <typename Isa, typename T>
struct Codec<Isa, Mxfp4, T> {
    const Pack<T> pack;
    const Magnitudes<Isa, Mxfp4, T> magnitudes;

    __device__ Codec(const Pack<T> &own, Scale scale)
        : pack(own), magnitudes(Mxfp4::value_of(scale.bits & 255))
    {
    }

    __device__ Pack<T> chunk(int index) const
    {
        return magnitudes.look_up(pack.words[index]);
    }
};

/* Each half of a pack has a scale. */
template <typename Isa, typename T>
struct Codec<Isa, Nvfp4, T> {
    using Half = Magnitudes<Isa, Nvfp4, T>;
    const Pack<T> pack;
    const Half halves[2];

    __device__ Codec(const Pack<T> &own, Scale scale)
        : pack(own), halves{Half(value_of(scale, 0)), Half(value_of(scale, 1))}
    {
    }

    __device__ static float value_of(Scale scale, int half)
    {
        return widen_low<f16>(dequantise_pair<Fp8, f16>(scale.bits, half)) * MOE_E4M3_HALF_FACTOR;
    }

    __device__ Pack<T> chunk(int index) const
    {
        return halves[index / 2].look_up(pack.words[index]);
    }
};

} // namespace moe::amd::stream
#endif
