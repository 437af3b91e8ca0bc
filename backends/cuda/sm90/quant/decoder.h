/* Quantised weights on their way to the tensor cores.
 *
 * A multiplying warp dequantises 32 of a tile's columns into its registers, as two of wgmma's A
 * operands. They have the bits that the widening kernel would give, but for NVFP4's tensor scale.
 * Forward, a line is a column of the product. On the way back it is a step of the depth, and the
 * weight is `transposed`.
 *
 * Issuing these instructions, and not the tensor cores, limits the speed. */
#ifndef MOE_SM90_QUANT_DECODER_H
#define MOE_SM90_QUANT_DECODER_H

#include "backends/cuda/sm80/isa.h"
#include "backends/cuda/sm90/quant/boxes.h"

namespace moe::sm90
{

constexpr int block_parts = block_depth / instruction_depth;

/* A thread's share of 32 of the depth. Its column i is in words[i / 2], at places of i's parity. */
struct Fragments {
    uint32_t words[2][block_parts][4];

    /* A pair from one of the four runs of eight. */
    __device__ uint32_t &at(int column, int eight)
    {
        return words[column / 2][eight / 2][eight % 2 * 2 + column % 2];
    }
};

/* Two codes times their scales, given as their staged words. FP8's codes are a word's low bytes,
 * and the others are code i of each of its halves. `late` is set in a block's second half. */
template <typename Format, typename T>
__device__ inline uint32_t scaled_pair(uint32_t word, int i, uint32_t low, uint32_t high, bool late)
{
    using sm80::Isa;
    if constexpr (is_same<Format, Uint4>) {
        return Isa::multiply_pairs<T>(
            sm80::nibble_pair<Isa, T>(word >> 4 * i, Isa::join_halves(low, high, false)),
            Isa::join_halves(low, high, true));
    } else if constexpr (is_same<Format, Nvfp4>) {
        return Isa::multiply_pairs<T>(dequantise_pair<Format, T>(word, i),
                                      Isa::join_halves(low, high, late));
    } else if constexpr (Format::width == 8) {
        word = e4m3_as_f16(word);
    } else {
        word = Isa::multiply_pairs<T>(dequantise_pair<Format, T>(word, i),
                                      power_of_two_pair<T>(shortfall<Format, T>));
        if constexpr (is_same<T, bf16>) /* which holds every scale */
            return Isa::multiply_pairs<T>(word, Isa::join_halves(low, high, true));
    }
    return narrow_pair<T>(bit_cast<float>(low) * widen_low<f16>(word),
                          bit_cast<float>(high) * widen_high<f16>(word));
}

template <typename Format>
struct CodeBox {
    static constexpr bool by_line = has_line_scales<Format>;
    static constexpr int line_bytes = box * Format::width / 8;

    /* Where a line's first pack lies. Its pack i is at that ^ 16 i. */
    __device__ static uint32_t start_of(int line)
    {
        return line * line_bytes + line * line_bytes / 128 % (line_bytes / 16) * 16;
    }
};

/* A thread's four columns are first_column and further(i) on, within its warpgroup's half. */
template <typename Format, typename T, bool transposed>
struct Decoder;

/* A warp has 16 lines of each of its warpgroup's two boxes. */
template <typename Format, typename T>
struct Decoder<Format, T, false> {
    using Box = CodeBox<Format>;
    static constexpr int pair_bytes = Format::width / 4;

    /* From the start of a stage's B, and of its scales. */
    uint32_t first_pair;
    uint32_t first_scale;

    __device__ static int first_column(int warp, unsigned lane = threadIdx.x % 32)
    {
        return warp % 4 * 16 + lane / 4;
    }

    __device__ static int further(int i)
    {
        return i / 2 * box + i % 2 * 8;
    }

    __device__ explicit Decoder(int warp)
    {
        const int line = first_column(warp);
        first_pair = warp / 4 * 2 * box_bytes + Box::start_of(line) + threadIdx.x % 4 * pair_bytes;
        first_scale = warp / 4 * 2 * box_scale_bytes + (Box::by_line ? line * sizeof(float) : 0);
    }

    __device__ void dequantise(const Ring &ring, int block, Fragments &fragments) const
    {
        const uint32_t pairs = ring.b() + first_pair;
        const uint32_t scales =
            scales_of(ring) + first_scale + Box::by_line * block * block_scale_bytes;
        uint32_t scale = 0;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int lower = i % 2 * 8;
            if (Box::by_line || !lower)
                scale = load_shared<4>(scales + i / 2 * box_scale_bytes + lower * sizeof(float));
#pragma unroll
            for (int eight = 0; eight < 4; eight++) {
                const int at = (4 * block + eight) * 4 * pair_bytes;
                const uint32_t pair = load_shared<pair_bytes>(
                    (pairs ^ at / 16 * 16) + at % 16 + i / 2 * box_bytes + lower * Box::line_bytes);
                /* Two codes of four bits go to the same place in each half. */
                constexpr int place = is_same<Format, Uint4> ? 0 : 3;
                fragments.at(i, eight) =
                    scaled_pair<Format, T>(pair_bytes == 1 ? pair * (0x1001u << 4 * place) : pair,
                                           place, scale, scale, eight >= 2);
            }
        }
    }
};

/* A warp has half of each line of one box. ldmatrix gives a thread the same two bytes of two lines,
 * so its columns are neighbours, in twos or all four. */
template <typename Format, typename T>
struct Decoder<Format, T, true> {
    using Box = CodeBox<Format>;
    static constexpr int packs = Box::line_bytes / 32; /* of a line, for a warp */
    static constexpr int neighbours = 4 / packs;

    uint32_t first_pack;
    uint32_t first_scale;

    __device__ static int first_column(int warp, unsigned lane = threadIdx.x % 32)
    {
        return warp % 4 * 32 + lane / 4 * neighbours;
    }

    __device__ static int further(int i)
    {
        return i / neighbours * 16 + i % neighbours;
    }

    __device__ explicit Decoder(int warp)
    {
        const int own_line = threadIdx.x % 4 * 2;
        first_pack =
            warp / 2 * box_bytes + (Box::start_of(threadIdx.x % 32) ^ warp % 2 * packs * 16);
        first_scale = warp / 2 * box_scale_bytes +
                      Box::by_line * (warp % 2 * block_scale_bytes + own_line * sizeof(float));
    }

    __device__ void dequantise(const Ring &ring, int block, Fragments &fragments) const
    {
        const uint32_t scales = scales_of(ring) + first_scale;
        uint32_t words[packs][4];
#pragma unroll
        for (int i = 0; i < packs; i++)
            sm80::Isa::ldmatrix<true>(((ring.b() + first_pack) ^ 16 * i) +
                                          block * block_depth * Box::line_bytes,
                                      words[i]);
        const uint32_t whole = Box::by_line ? 0 : load_shared<4>(scales);
#pragma unroll
        for (int eight = 0; eight < 4; eight++) {
            const uint2 two =
                Box::by_line ? load_shared_words(scales + (4 * block + eight) * 8 * sizeof(float))
                             : uint2{whole, whole};
#pragma unroll
            for (int i = 0; i < 4; i++) {
                uint32_t word = words[i / neighbours][eight];
                if (Format::width == 8)
                    word = __byte_perm(word, 0, 0x3120) >> i % 2 * 16;
                fragments.at(i, eight) =
                    scaled_pair<Format, T>(word, i, two.x, two.y, threadIdx.x % 32 >= 16);
            }
        }
    }
};

/* The same fragments of an adapter's step, from LowBoxes. */
template <typename OwnDecoder, bool transposed>
__device__ inline void read_adapter(const Ring &ring, int warp, Fragments &fragments)
{
    uint32_t lane = threadIdx.x % 32;
    keep(lane); /* or its addresses would hold registers throughout the tile */
    constexpr int row_bytes = 2 * (transposed ? box : block_depth);
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const unsigned in_half = OwnDecoder::first_column(warp, lane) + OwnDecoder::further(i);
        const uint32_t start = ring.b() + (warp / 4 * 2 + in_half / box) * box_bytes;
        const auto address = [&](unsigned depth) {
            const unsigned column = in_half % box;
            const unsigned at =
                transposed ? depth * row_bytes + 2 * column : column * row_bytes + 2 * depth;
            return start + (at ^ at / 128 % (row_bytes / 16) * 16);
        };
#pragma unroll
        for (int eight = 0; eight < 4; eight++) {
            const unsigned depth = 8 * eight + lane % 4 * 2;
            fragments.at(i, eight) = transposed ? load_shared<2>(address(depth)) |
                                                      load_shared<2>(address(depth + 1)) << 16
                                                : load_shared<4>(address(depth));
        }
    }
}

} // namespace moe::sm90
#endif
