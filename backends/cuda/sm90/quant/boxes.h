/* Loading quantised weights. A box of codes fills at most the first half of a stage's box, under a
 * swizzle as wide as its lines. The loading warp that sends for it adds its scales: one word under
 * Fp8, and under the other formats one for each line and *block* of 32 codes.
 *
 *   Fp8, Fp8Lines, Mxfp4   the scale, as fp32
 *   Nvfp4                  its halves' scales, as T, times 2^(shortfall - excess_log2)
 *   Uint4                  nibble_pair's offset and then the scale, as T */
#ifndef MOE_SM90_QUANT_BOXES_H
#define MOE_SM90_QUANT_BOXES_H

#include <type_traits>

#include "backends/cuda/sm80/code_pairs.h"
#include "backends/cuda/sm90/row_loader.h"

namespace moe::sm90
{

/* FP8 with scales of any type, in any blocks. */
struct Fp8Lines : Fp8 {
};

template <typename Format>
constexpr bool has_line_scales = !is_same<Format, Fp8>;

constexpr int block_depth = 32;

/* The scales take the place of the staging areas. A gap puts a line's two in different banks. */
constexpr int block_scale_bytes = (box + 16) * sizeof(float);
constexpr int box_scale_bytes = box / block_depth * block_scale_bytes;
static_assert(stages * b_boxes * box_scale_bytes <= sizeof(Shared::staging));

__device__ inline uint32_t scales_of(const Ring &ring)
{
    return ring.base + offsetof(Shared, staging) + ring.stage() * b_boxes * box_scale_bytes;
}

/* An adapter's 16-bit weights. They are one block deep, so that they too fill half of a box, under
 * a swizzle as wide as their lines. They have no scales, but the barrier counts on those lanes. */
template <bool transposed, int lanes>
struct LowBoxes : PlainBoxes<transposed> {
    using PlainBoxes<transposed>::PlainBoxes;
    static constexpr int depth = block_depth;
    static constexpr int bytes = box_bytes / 2;
    static constexpr int storing_lanes = lanes;

    __device__ void store_scales(const Ring &ring) const
    {
        if (threadIdx.x % 32 < storing_lanes)
            barrier_arrive(ring.full());
    }

    __device__ void fetch_scales(int) const
    {
    }
};

/* Brings the scales of the step that starts at `first` into the first set. */
template <typename Boxes>
__device__ inline void fetch_sets(Boxes &boxes, int first)
{
    if (unsigned(first) / box % Boxes::sets) {
#pragma unroll
        for (int i = 0; i < (Boxes::sets - 1) * Boxes::lines; i++)
            boxes.fetched[i / Boxes::lines][i % Boxes::lines] =
                boxes.fetched[i / Boxes::lines + 1][i % Boxes::lines];
        return;
    }
#pragma unroll
    for (int set = 0; set < Boxes::sets; set++)
        boxes.fetch_set(first + set * box, set);
}

/* For load_rows: one loading warp's box, step after step. */
template <typename Format, bool transposed>
struct CodeBoxes {
    static constexpr int storing_lanes = has_line_scales<Format> ? 32 : 1;
    /* Scales are fetched for this many steps at once. Those of long lines overflow the first-level
     * cache, and a step with few rows takes less time than a miss. */
    static constexpr int sets = transposed                  ? 1
                                : is_same<Format, Fp8Lines> ? 4
                                : is_same<Format, Mxfp4>    ? 2
                                                            : 1;
    static constexpr int depth = box;
    static constexpr int bytes = box * box * Format::width / 8;
    static_assert(bytes <= box_bytes / 2);
    static constexpr bool copies_scales = false;

    __device__ static int2 corner(int at, int column)
    {
        return transposed ? int2{column / 8 * Format::width, at}
                          : int2{at / 8 * Format::width, column};
    }
};

/* MXFP4 and Fp8, whose scales have one type and no zero points. */
template <typename Format, bool transposed>
struct QuantBoxes : CodeBoxes<Format, transposed> {
    using CodeBoxes<Format, transposed>::sets;
    static constexpr bool is_mx = is_same<Format, Mxfp4>;
    static constexpr int lines = is_mx ? box / 16 : 1; /* of a lane: 16 apart */

    const RowParams &p;
    const int own_block = is_mx ? threadIdx.x % 32 / 16 : 0;
    const int own_line = is_mx ? threadIdx.x % 16 : 0;
    uint32_t within; /* a stage's scales */
    const typename Format::Scale *next[lines];
    decltype(+typename Format::Scale{}) fetched[sets][lines] = {};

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

    __device__ void fetch_scales(int first)
    {
        fetch_sets(*this, first);
    }

    /* Codes past the end of the depth are zero, and keep a scale that came before. */
    __device__ void fetch_set(int first, int set)
    {
        const Divisor &block = transposed ? p.block_out : p.block_in;
        const int blocks = !is_mx       ? block.divide(first + box) - block.divide(first)
                           : transposed ? box
                                        : box / block_depth;
#pragma unroll
        for (int i = 0; i < lines; i++) {
            if (first + (transposed ? own_line + 16 * i : own_block * block_depth) < p.depth)
                fetched[set][i] = __ldg(next[i]);
            keep(next[i] += blocks * p.scales[0].stride[transposed ? 1 : 2]);
        }
    }

    __device__ void store_scales(const Ring &ring) const
    {
        if (threadIdx.x % 32 >= this->storing_lanes)
            return;
#pragma unroll
        for (int i = 0; i < lines; i++)
            store_shared_word(scales_of(ring) + within + 16 * i * sizeof(float),
                              bit_cast<uint32_t>(Format::value_of(fetched[0][i])));
        barrier_arrive(ring.full());
    }
};

/* The other formats. Zero points have the strides of the scales, and an expert's scales lie within
 * 2^31 elements. NVFP4's are fetched in twos. */
template <typename Format, typename T, bool transposed>
struct LineBoxes : CodeBoxes<Format, transposed> {
    using CodeBoxes<Format, transposed>::sets;
    static constexpr int lines = box / 16; /* of a lane: 16 apart */
    static_assert(sets == 1 || !is_same<Format, Uint4>, "there is one set of zero points");

    const RowParams &p;
    const int own_block = threadIdx.x % 32 / 16;
    const int own_line = threadIdx.x % 16;
    const int warp;
    const char *expert_scales, *expert_zeros;
    int firsts[transposed ? 1 : lines];
    uint32_t fetched[sets][lines] = {};
    uint32_t zeros[lines] = {8, 8, 8, 8};

    __device__ LineBoxes(const RowParams &params, const RowTile &tile, int own_warp)
        : p(params), warp(own_warp)
    {
        const int64_t expert_at = tile.expert * scales().stride[0];
        const auto *points = static_cast<const char *>(p.zero_points[p.columns.run_of(warp)]);
        keep(expert_scales = static_cast<const char *>(scales().data) + expert_at * scale_size());
        expert_zeros = points ? points + expert_at : nullptr;
        const int first = p.columns.start_of(tile.across, warp);
        const auto column = [&](int further) {
            return lesser(first + further, p.columns.width - 1);
        };
        if constexpr (transposed) {
            firsts[0] = p.block_in.divide(column(own_block * block_depth) & -block_depth) *
                        int(scales().stride[2]);
        } else {
#pragma unroll
            for (int i = 0; i < lines; i++)
                firsts[i] = p.block_out.divide(scales().first_output + column(own_line + 16 * i)) *
                            int(scales().stride[1]);
        }
        fetch_scales(0);
    }

    __device__ void fetch_scales(int first)
    {
        fetch_sets(*this, first);
    }

    /* With few rows the loader's instructions set the pace. Past the end of the depth the inputs
     * are zero, and the last scales come again. */
    __device__ void fetch_set(int first, int set)
    {
        const Divisor &block = transposed ? p.block_out : p.block_in;
        const int stride = int(p.scales[0].stride[transposed ? 1 : 2]);
        const int last = transposed ? p.depth - 1 : (p.depth - 1) & -block_depth;
        int indices[lines];
#pragma unroll
        for (int i = 0; i < lines; i++) {
            const int at = first + (transposed ? own_line + 16 * i : own_block * block_depth);
            indices[i] = firsts[transposed ? 0 : i] + int(block.divide(lesser(at, last))) * stride;
        }
        if (is_same<Format, Nvfp4>)
            fetch<uint8_t, uint16_t>(expert_scales, indices, fetched[set]);
        else if (scale_size() == 2)
            fetch<uint16_t>(expert_scales, indices, fetched[set]);
        else if (scale_size() == 4)
            fetch<uint32_t>(expert_scales, indices, fetched[set]);
        else
            fetch<uint8_t>(expert_scales, indices, fetched[set]);
        if (is_same<Format, Uint4> && expert_zeros)
            fetch<uint8_t>(expert_zeros, indices, zeros);
    }

    __device__ void store_scales(const Ring &ring) const
    {
        const uint32_t own = scales_of(ring) + warp * box_scale_bytes +
                             own_block * block_scale_bytes + own_line * sizeof(float);
#pragma unroll
        for (int i = 0; i < lines; i++)
            store_shared_word(own + 16 * i * sizeof(float), word(i));
        barrier_arrive(ring.full());
    }

  private:
    __device__ const Scales &scales() const
    {
        return p.scales[p.columns.run_of(warp)];
    }

    __device__ int scale_size() const
    {
        if (!is_same<Format, Fp8Lines>)
            return is_same<Format, Nvfp4> ? 1 : 2;
        return p.scale_dtype == MOE_F32 ? 4 : p.scale_dtype == MOE_E8M0 ? 1 : 2;
    }

    template <typename Element, typename Loaded = Element>
    __device__ static void fetch(const char *expert, const int (&indices)[lines],
                                 uint32_t (&to)[lines])
    {
#pragma unroll
        for (int i = 0; i < lines; i++)
            to[i] = __ldg(reinterpret_cast<const Loaded *>(expert + uint64_t(uint32_t(indices[i])) *
                                                                        sizeof(Element)));
    }

    __device__ uint32_t word(int i) const
    {
        if constexpr (is_same<Format, Nvfp4>) {
            const uint32_t two = e4m3_as_f16(fetched[0][i]);
            const float factor =
                widen_low<T>(power_of_two_pair<T>(shortfall<Nvfp4, T> - Nvfp4::excess_log2));
            return narrow_pair<T>(widen_low<f16>(two) * factor, widen_high<f16>(two) * factor);
        } else if constexpr (is_same<Format, Uint4>) {
            return __byte_perm(sm80::nibble_offset<T>(int(zeros[i])), fetched[0][i], 0x5410);
        } else {
            return bit_cast<uint32_t>(scale_in_word<true>(fetched[0][i], p.scale_dtype));
        }
    }
};

template <typename Format, typename T, bool transposed>
using BoxesFor =
    std::conditional_t<is_same<Format, Mxfp4> || is_same<Format, Fp8>,
                       QuantBoxes<Format, transposed>, LineBoxes<Format, T, transposed>>;

} // namespace moe::sm90
#endif
