/* Quantised weights on their way to the tensor cores.
 *
 * A box of codes fills at most the first half of a stage's box, under a swizzle as wide as its
 * lines. The loading warp that sends for it adds its scales: one under FP8, and under MXFP4 one for
 * each line and *block* of 32 codes. A multiplying warp decodes 16 lines of a box into its
 * registers, as wgmma's A operand, with the bits that the widening kernel would give.
 *
 * Issuing these instructions, and not the tensor cores, limits the speed. */
#ifndef MOE_SM90_DECODER_H
#define MOE_SM90_DECODER_H

#include "backends/cuda/sm80/isa.h"
#include "backends/cuda/sm90/row_params.h"
#include "backends/gpu/formats.h"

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
template <typename Format>
struct CodedBoxes {
    static constexpr int bytes = box * box * Format::width / 8;
    static_assert(bytes <= box_bytes / 2);
    static constexpr bool has_scales = true;
    static constexpr bool is_mx = is_same<Format, Mxfp4>;
    static constexpr int lines = is_mx ? box / 16 : 1; /* of a lane: 16 apart */

    const RowParams &p;
    const int own_block = is_mx ? threadIdx.x % 32 / 16 : 0;
    const int own_line = is_mx ? threadIdx.x % 16 : 0;
    uint32_t within; /* a stage's scales */
    const typename Format::Scale *next[lines];
    decltype(+typename Format::Scale{}) fetched[lines] = {};

    __device__ CodedBoxes(const RowParams &params, const RowTile &tile, int warp) : p(params)
    {
        const Scales &scales = p.scales[p.columns.run_of(warp)];
        const int column = p.columns.start_of(tile.across, warp) + own_line;
        within = warp * box_scale_bytes + own_block * block_scale_bytes + own_line * sizeof(float);
#pragma unroll
        for (int i = 0; i < lines; i++) {
            const int output = scales.first_output + lesser(column + 16 * i, p.columns.width - 1);
            next[i] = static_cast<const typename Format::Scale *>(scales.data) +
                      tile.expert * scales.stride[0] +
                      p.block_out.divide(output) * scales.stride[1] + own_block * scales.stride[2];
        }
        fetch_scales(0);
    }

    __device__ static int2 corner(int depth, int column)
    {
        return {depth / 8 * Format::width, column};
    }

    /* A block past the last has codes of zero, and keeps the scale that came before. */
    __device__ void fetch_scales(int depth)
    {
        const int blocks =
            is_mx ? box / block_depth : p.block_in.divide(depth + box) - p.block_in.divide(depth);
#pragma unroll
        for (int i = 0; i < lines; i++) {
            if (depth + own_block * block_depth < p.depth)
                fetched[i] = __ldg(next[i]);
            keep(next[i] += blocks * p.scales[0].stride[2]);
        }
    }

    __device__ void store_scales(const Ring &ring) const
    {
#pragma unroll
        for (int i = 0; i < lines && (is_mx || threadIdx.x % 32 == 0); i++)
            store_shared_word(scales_of(ring) + within + 16 * i * sizeof(float),
                              bit_cast<uint32_t>(Format::value_of(fetched[i])));
        __syncwarp();
    }
};

/* A thread's share of one block of its warpgroup's two boxes. */
struct Fragments {
    uint32_t words[2][block_parts][4];
};

template <typename Format, typename T>
struct Decoder {
    static constexpr bool is_mx = is_same<Format, Mxfp4>;
    static constexpr int pair_bytes = Format::width / 4;
    static constexpr int code_line_bytes = box / 2 * pair_bytes;

    /* From the start of a stage's B, and of its scales. */
    uint32_t first_pair;
    uint32_t first_scale;

    __device__ explicit Decoder(int warp)
    {
        const int line = warp % 4 * 16 + threadIdx.x % 32 / 4;
        const int swizzle = line * code_line_bytes / 128 % (code_line_bytes / 16);
        first_pair = warp / 4 * 2 * box_bytes + line * code_line_bytes + swizzle * 16 +
                     threadIdx.x % 4 * pair_bytes;
        first_scale = warp / 4 * 2 * box_scale_bytes + (is_mx ? line * sizeof(float) : 0);
    }

    __device__ void decode(const Ring &ring, int block, Fragments &fragments) const
    {
        const uint32_t pairs = ring.b() + first_pair;
        const uint32_t scales = scales_of(ring) + first_scale + is_mx * block * block_scale_bytes;
#pragma unroll
        for (int b = 0; b < 2; b++) {
            float scale = 0;
#pragma unroll
            for (int lower = 0; lower < 2; lower++) {
                if (is_mx || lower == 0)
                    scale = bit_cast<float>(
                        load_shared<4>(scales + b * box_scale_bytes + 8 * lower * sizeof(float)));
#pragma unroll
                for (int i = 0; i < 2 * block_parts; i++) { /* eight codes each */
                    const int at = (2 * block_parts * block + i) * 4 * pair_bytes;
                    const uint32_t from = (pairs ^ at / 16 * 16) + at % 16 + b * box_bytes +
                                          8 * lower * code_line_bytes;
                    fragments.words[b][i / 2][i % 2 * 2 + lower] =
                        values_of(load_shared<pair_bytes>(from), scale);
                }
            }
        }
    }

  private:
    __device__ static uint32_t values_of(uint32_t pair, float scale)
    {
        if constexpr (!is_mx) {
            pair = e4m3_as_f16(pair);
        } else {
            /* Each code goes to the top of a half. */
            const uint32_t small = decode_pair<Format, T>(pair * 0x1001000u, 3);
            pair = sm80::Isa::multiply_pairs<T>(small, power_of_two_pair<T>(shortfall<Format, T>));
            if constexpr (is_same<T, bf16>) /* which holds every scale */
                return sm80::Isa::multiply_pairs<T>(
                    pair, __byte_perm(bit_cast<uint32_t>(scale), 0, 0x3232));
        }
        return narrow_pair<T>(scale * widen_low<f16>(pair), scale * widen_high<f16>(pair));
    }
};

} // namespace moe::sm90
#endif
