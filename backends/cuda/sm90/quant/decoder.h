/* Quantised weights on their way to the tensor cores.
 *
 * A box of codes fills at most the first half of a stage's box, under a swizzle as wide as its
 * lines. The loading warp that sends for it adds its scales: one under FP8, and under MXFP4 one for
 * each line and *block* of 32 codes. A multiplying warp dequantises 32 of a tile's columns into its
 * registers, as two of wgmma's A operands, with the bits that the widening kernel would give.
 * Forward, a line is a column of the product. On the way back it is a step of the depth, and the
 * weight is `transposed`.
 *
 * Issuing these instructions, and not the tensor cores, limits the speed. */
#ifndef MOE_SM90_QUANT_DECODER_H
#define MOE_SM90_QUANT_DECODER_H

#include "backends/cuda/sm80/isa.h"
#include "backends/cuda/sm90/row_params.h"
#include "backends/gpu/quant/formats.h"

namespace moe::sm90
{

constexpr int block_depth = 32;
constexpr int block_parts = block_depth / instruction_depth;

/* The scales take the place of the staging areas. A gap puts a line's two in different banks. */
constexpr int block_scale_bytes = (box + 16) * sizeof(float);
constexpr int box_scale_bytes = box / block_depth * block_scale_bytes;
static_assert(stages * b_boxes * box_scale_bytes <= sizeof(Shared::staging));

__device__ inline uint32_t scales_of(const Ring &ring)
{
    return ring.base + offsetof(Shared, staging) + ring.stage() * b_boxes * box_scale_bytes;
}

/* For load_rows: one loading warp's box, step after step. */
template <typename Format, bool transposed>
struct QuantBoxes {
    static constexpr int bytes = box * box * Format::width / 8;
    static_assert(bytes <= box_bytes / 2);
    static constexpr bool is_mx = is_same<Format, Mxfp4>;
    static constexpr int storing_lanes = is_mx ? 32 : 1;
    static constexpr bool copies_scales = false;
    static constexpr int lines = is_mx ? box / 16 : 1; /* of a lane: 16 apart */

    const RowParams &p;
    const int own_block = is_mx ? threadIdx.x % 32 / 16 : 0;
    const int own_line = is_mx ? threadIdx.x % 16 : 0;
    uint32_t within; /* a stage's scales */
    const typename Format::Scale *next[lines];
    decltype(+typename Format::Scale{}) fetched[lines] = {};

    __device__ QuantBoxes(const RowParams &params, const RowTile &tile, int warp) : p(params)
    {
        const Scales &scales = p.scales[p.columns.run_of(warp)];
        const int first = p.columns.start_of(tile.across, warp);
        const auto column = [&](int further) {
            return lesser(first + further, p.columns.width - 1);
        };
        within = warp * box_scale_bytes + own_block * block_scale_bytes + own_line * sizeof(float);
#pragma unroll
        for (int i = 0; i < lines; i++) {
            const int line = own_line + 16 * i;
            const int down =
                transposed ? line : p.block_out.divide(scales.first_output + column(line));
            const int along =
                transposed ? p.block_in.divide(column(own_block * block_depth)) : own_block;
            next[i] = static_cast<const typename Format::Scale *>(scales.data) +
                      tile.expert * scales.stride[0] + down * scales.stride[1] +
                      along * scales.stride[2];
        }
        fetch_scales(0);
    }

    __device__ static int2 corner(int depth, int column)
    {
        return transposed ? int2{column / 8 * Format::width, depth}
                          : int2{depth / 8 * Format::width, column};
    }

    /* Codes past the end of the depth are zero, and keep the scale that came before. */
    __device__ void fetch_scales(int depth)
    {
        const Divisor &block = transposed ? p.block_out : p.block_in;
        const int blocks = !is_mx       ? block.divide(depth + box) - block.divide(depth)
                           : transposed ? box
                                        : box / block_depth;
#pragma unroll
        for (int i = 0; i < lines; i++) {
            if (depth + (transposed ? own_line + 16 * i : own_block * block_depth) < p.depth)
                fetched[i] = __ldg(next[i]);
            keep(next[i] += blocks * p.scales[0].stride[transposed ? 1 : 2]);
        }
    }

    __device__ void store_scales(const Ring &ring) const
    {
        if (threadIdx.x % 32 >= storing_lanes)
            return;
#pragma unroll
        for (int i = 0; i < lines; i++)
            store_shared_word(scales_of(ring) + within + 16 * i * sizeof(float),
                              bit_cast<uint32_t>(Format::value_of(fetched[i])));
        barrier_arrive(ring.full());
    }
};

/* A thread's share of 32 of the depth. Its column i is in words[i / 2], at places of i's parity. */
struct Fragments {
    uint32_t words[2][block_parts][4];

    /* A pair from one of the four runs of eight. */
    __device__ uint32_t &at(int column, int eight)
    {
        return words[column / 2][eight / 2][eight % 2 * 2 + column % 2];
    }
};

/* Two codes times their scales, given as bits. Under FP8 the codes are a word's low bytes, and
 * under MXFP4 code i of each of its halves. */
template <typename Format, typename T>
__device__ inline uint32_t scaled_pair(uint32_t word, int i, uint32_t low, uint32_t high)
{
    if constexpr (is_same<Format, Fp8>) {
        word = e4m3_as_f16(word);
    } else {
        word = sm80::Isa::multiply_pairs<T>(dequantise_pair<Format, T>(word, i),
                                            power_of_two_pair<T>(shortfall<Format, T>));
        if constexpr (is_same<T, bf16>) /* which holds every scale */
            return sm80::Isa::multiply_pairs<T>(word, sm80::Isa::join_halves(low, high, true));
    }
    return narrow_pair<T>(bit_cast<float>(low) * widen_low<f16>(word),
                          bit_cast<float>(high) * widen_high<f16>(word));
}

template <typename Format>
struct CodeBox {
    static constexpr bool is_mx = is_same<Format, Mxfp4>;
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

    __device__ static int first_column(int warp)
    {
        return warp % 4 * 16 + threadIdx.x % 32 / 4;
    }

    __device__ static int further(int i)
    {
        return i / 2 * box + i % 2 * 8;
    }

    __device__ explicit Decoder(int warp)
    {
        const int line = first_column(warp);
        first_pair = warp / 4 * 2 * box_bytes + Box::start_of(line) + threadIdx.x % 4 * pair_bytes;
        first_scale = warp / 4 * 2 * box_scale_bytes + (Box::is_mx ? line * sizeof(float) : 0);
    }

    __device__ void dequantise(const Ring &ring, int block, Fragments &fragments) const
    {
        const uint32_t pairs = ring.b() + first_pair;
        const uint32_t scales =
            scales_of(ring) + first_scale + Box::is_mx * block * block_scale_bytes;
        uint32_t scale = 0;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int lower = i % 2 * 8;
            if (Box::is_mx || !lower)
                scale = load_shared<4>(scales + i / 2 * box_scale_bytes + lower * sizeof(float));
#pragma unroll
            for (int eight = 0; eight < 4; eight++) {
                const int at = (4 * block + eight) * 4 * pair_bytes;
                const uint32_t pair = load_shared<pair_bytes>(
                    (pairs ^ at / 16 * 16) + at % 16 + i / 2 * box_bytes + lower * Box::line_bytes);
                /* MXFP4's two codes go to the top of each half. */
                fragments.at(i, eight) =
                    scaled_pair<Format, T>(Box::is_mx ? pair * 0x1001000u : pair, 3, scale, scale);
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

    __device__ static int first_column(int warp)
    {
        return warp % 4 * 32 + threadIdx.x % 32 / 4 * neighbours;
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
                      Box::is_mx * (warp % 2 * block_scale_bytes + own_line * sizeof(float));
    }

    __device__ void dequantise(const Ring &ring, int block, Fragments &fragments) const
    {
        const uint32_t scales = scales_of(ring) + first_scale;
        uint32_t words[packs][4];
#pragma unroll
        for (int i = 0; i < packs; i++)
            sm80::Isa::ldmatrix<true>(
                (ring.b() + first_pack ^ 16 * i) + block * block_depth * Box::line_bytes, words[i]);
        const uint32_t whole = Box::is_mx ? 0 : load_shared<4>(scales);
#pragma unroll
        for (int eight = 0; eight < 4; eight++) {
            const uint2 two =
                Box::is_mx ? load_shared_words(scales + (4 * block + eight) * 8 * sizeof(float))
                           : uint2{whole, whole};
#pragma unroll
            for (int i = 0; i < 4; i++) {
                uint32_t word = words[i / neighbours][eight];
                if (!Box::is_mx)
                    word = __byte_perm(word, 0, 0x3120) >> i % 2 * 16;
                fragments.at(i, eight) = scaled_pair<Format, T>(word, i, two.x, two.y);
            }
        }
    }
};

} // namespace moe::sm90
#endif
