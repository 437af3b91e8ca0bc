/* What a stage holds, and how it is filled: each warp's round and scales, and then the rows'
 * inputs, which the warps share. A lane copies the very packs that it will multiply. */
#ifndef MOE_CUDA_SM80_STREAM_LOADERS_H
#define MOE_CUDA_SM80_STREAM_LOADERS_H

#include "backends/cuda/sm80/stream/codecs.h"
#include "backends/cuda/sm80/stream/share.h"

namespace moe::sm80::stream
{

/* A warp's part of a stage. */
struct Place {
    const int warp = uniform(warp_in_block());
    const int lane_at = warp * warp_bytes + 16 * lane_index(); /* the lane's first pack */

    template <typename T>
    __device__ Pack<T> *pack(char *stage, int pack, int line) const
    {
        return reinterpret_cast<Pack<T> *>(stage + lane_at) + 32 * (pack * lane_lines + line);
    }

    __device__ uint32_t *scales(char *stage) const
    {
        return reinterpret_cast<uint32_t *>(stage + lane_at - 12 * lane_index() +
                                            strip_lines * round_bytes);
    }
};

template <typename Format>
struct Layout {
    static constexpr int chunks = 128 / Format::width / chunk_size; /* of inputs, for a pack */
    static constexpr int round_chunks = 4 * lane_packs * chunks;
    static constexpr int round_input_bytes = 16 * round_chunks; /* of one row */

    /* Two rows by four lanes read at once, and the swizzle keeps them to different banks. */
    __device__ static int input_at(const Item &item, int row, int chunk)
    {
        const int swizzle = (row & 1) * (chunks == 1 ? 4 : chunks / 2) ^ (chunks == 4 && chunk & 8);
        return warps * warp_bytes + (row * round_input_bytes << item.deep_log2) +
               (chunk ^ swizzle) * 16;
    }
};

/* Sends for a warp's rounds of an item, one after the other. */
template <typename Isa, typename Format, typename T>
struct WeightLoader {
    const Params<T> &p;
    const Place &place;
    const char *halves[2] = {};   /* the lane's first line of each */
    uint32_t eight_lines[2] = {}; /* from that to its second, or 0 if there is none */
    const char *scales = nullptr;
    int bytes_left = 0; /* in a line, from the next round on */
    int step_bytes = 0;

    /* Lines past the last read that one, and their sums go unused. */
    __device__ void begin(const Share &share, const Item &item)
    {
        bytes_left = 0;
        if (item.strip_of(place.warp) >= item.strips)
            return;
        const int expert = uniform(share.lists[item.tile].expert);
        const int first = (item.first_strip + item.strip_of(place.warp)) * p.strip_stride;
        const auto line_in = [&](const Half &half, int line) {
            return unsigned(lesser(half.first_line + first + line % 16, half.last_line));
        };
        const int skipped = item.round_of(place.warp) * round_bytes;
        step_bytes = round_bytes << item.deep_log2;
        bytes_left = p.line_bytes - skipped;
#pragma unroll
        for (int h = 0; h < 2; h++) {
            const Half &half = p.halves[h];
            halves[h] = half.data + expert * half.expert_stride +
                        (skipped + lane_index() % 4 * 16) +
                        uint64_t(line_in(half, line_of(0))) * half.line_stride;
            eight_lines[h] =
                half.first_line + first + 8 <= half.last_line ? 8 * half.line_stride : 0;
        }
        const auto scales_in = [&](const Half &half) {
            const unsigned line = line_in(half, lane_index());
            return half.scales + expert * half.scale_stride[0] +
                   (is_same<Format, Fp8> ? p.block_out.divide(line) : line) * half.scale_stride[1];
        };
        if constexpr (!is_same<Format, Plain>)
            scales = lane_index() < 16 ? scales_in(p.halves[0]) : scales_in(p.halves[1]);
    }

    __device__ void load(char *stage)
    {
        if (bytes_left <= 0)
            return;
#pragma unroll
        for (int j = 0; j < lane_lines; j++) {
            const char *line = halves[j / 2] + (j % 2 ? eight_lines[j / 2] : 0);
#pragma unroll
            for (int i = 0; i < lane_packs; i++)
                Isa::copy_streamed(place.pack<T>(stage, i, j), line + 64 * i,
                                   64 * i + lane_index() % 4 * 16 < bytes_left);
        }
        halves[0] += unsigned(step_bytes);
        halves[1] += unsigned(step_bytes);
        Codec<Isa, Format, T>::copy_scales(place.scales(stage), p, scales,
                                           (p.line_bytes - bytes_left) * 8 / Format::width);
        bytes_left -= step_bytes;
    }
};

/* Sends for the inputs of a step. Rows past a tile's count keep what was there. */
template <typename Isa, typename Format, typename T>
__device__ inline void load_inputs(const Params<T> &p, const Share &share, const Item &item,
                                   int step, char *stage)
{
    using L = Layout<Format>;
    const int row_chunks = L::round_chunks << item.deep_log2;
    const int rows_at_once = threads / L::round_chunks >> item.deep_log2;
    const int chunk = threadIdx.x & (row_chunks - 1);
    const int column = (step * row_chunks + chunk) * chunk_size;
#pragma unroll 1
    for (int row = threadIdx.x / L::round_chunks >> item.deep_log2; row < item.count;
         row += rows_at_once)
        Isa::copy(stage + L::input_at(item, row, chunk),
                  p.in[share.lists[item.tile].in[row]] + column, column < p.depth);
}

} // namespace moe::sm80::stream
#endif
