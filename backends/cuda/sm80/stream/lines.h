/* Where a warp's weights and a block's inputs come from, however a format is multiplied. */
#ifndef MOE_CUDA_SM80_STREAM_LINES_H
#define MOE_CUDA_SM80_STREAM_LINES_H

#include "backends/cuda/sm80/stream/fragments.h"

namespace moe::sm80::stream
{

template <typename T>
__device__ inline Strip strip_in(const Params<T> &p, const Share &share, const Item &item,
                                 int own_warp)
{
    return {uniform(share.lists[item.tile].expert),
            (item.first_strip + item.strip_of(own_warp)) * p.strip_stride};
}

constexpr int copy_lanes = 8, copy_lines = warp / copy_lanes;

/* Walks over a warp's rounds of an item. A copy takes as long as it touches lines of the cache, so
 * eight lanes have neighbouring packs, of every fourth line. Lines exist in eights. */
template <int RoundBytes>
struct Lines {
    const char *halves[2] = {};   /* the lane's first line of each */
    uint32_t eight_lines[2] = {}; /* from that to its third, or 0 if there is none */
    int bytes_left = 0;           /* in a line, from the next round on */
    int step_bytes = 0;

    /* If the warp has a strip, this ends by passing it to `then`. */
    template <typename T, typename Then>
    __device__ void begin(const Params<T> &p, const Share &share, const Item &item, int own_warp,
                          Then then)
    {
        bytes_left = 0;
        if (item.strip_of(own_warp) >= item.strips)
            return;
        const Strip strip = strip_in(p, share, item, own_warp);
        const int skipped = item.round_of(own_warp) * RoundBytes;
        step_bytes = RoundBytes << item.deep_log2;
        bytes_left = p.line_bytes - skipped;
#pragma unroll
        for (int h = 0; h < 2; h++) {
            const Half &half = p.halves[h];
            halves[h] =
                half.data + strip.expert * half.expert_stride +
                (skipped + lane_index() % copy_lanes * 16) +
                uint64_t(strip.first_in(half) + lane_index() / copy_lanes) * half.line_stride;
            eight_lines[h] = strip.has_sixteen_in(half) ? 8 * half.line_stride : 0;
        }
        then(strip);
    }

    /* The lane's pack of its line j, in the next round. */
    template <typename T>
    __device__ const char *at(const Params<T> &p, int j) const
    {
        return halves[j / 4] + (j & 2 ? eight_lines[j / 4] : 0) +
               (j & 1 ? copy_lines * p.halves[j / 4].line_stride : 0);
    }

    __device__ void advance()
    {
        halves[0] += unsigned(step_bytes);
        halves[1] += unsigned(step_bytes);
        bytes_left -= step_bytes;
    }
};

/* Sends for the inputs of a step. Rows past a tile's count keep what was there. */
template <typename Isa, typename Layout, typename P>
__device__ inline void load_inputs(const P &p, const Share &share, const Item &item, int step,
                                   char *stage)
{
    const int row_chunks = Layout::round_chunks << item.deep_log2;
    const int rows_at_once = threads / Layout::round_chunks >> item.deep_log2;
    const int chunk = threadIdx.x & (row_chunks - 1);
    const int column = (step * row_chunks + chunk) * chunk_size;
#pragma unroll 1
    for (int row = threadIdx.x / Layout::round_chunks >> item.deep_log2; row < item.count;
         row += rows_at_once)
        Isa::copy(stage + Layout::input_at(p, item, row, chunk),
                  p.in[share.lists[item.tile].in[row]] + column, column < p.depth);
}

} // namespace moe::sm80::stream
#endif
