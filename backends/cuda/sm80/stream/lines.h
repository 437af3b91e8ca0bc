/* Where a warp's weights and a block's inputs come from, however a format is multiplied. */
#ifndef MOE_CUDA_SM80_STREAM_LINES_H
#define MOE_CUDA_SM80_STREAM_LINES_H

#include "backends/cuda/sm80/stream/fragments.h"

namespace moe::sm80::stream
{

/* Walks over a warp's rounds of an item. A quad's lanes have neighbouring packs of four lines. */
template <int RoundBytes>
struct Lines {
    const char *halves[2] = {};   /* the lane's first line of each */
    uint32_t eight_lines[2] = {}; /* from that to its second, or 0 if there is none */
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
        const Strip strip = {uniform(share.lists[item.tile].expert),
                             (item.first_strip + item.strip_of(own_warp)) * p.strip_stride};
        const int skipped = item.round_of(own_warp) * RoundBytes;
        step_bytes = RoundBytes << item.deep_log2;
        bytes_left = p.line_bytes - skipped;
#pragma unroll
        for (int h = 0; h < 2; h++) {
            const Half &half = p.halves[h];
            halves[h] = half.data + strip.expert * half.expert_stride +
                        (skipped + lane_index() % 4 * 16) +
                        uint64_t(strip.line_in(half, line_of(0))) * half.line_stride;
            eight_lines[h] =
                half.first_line + strip.first + 8 <= half.last_line ? 8 * half.line_stride : 0;
        }
        then(strip);
    }

    /* The lane's first pack of its line j, in the next round. */
    __device__ const char *at(int j) const
    {
        return halves[j / 2] + (j % 2 ? eight_lines[j / 2] : 0);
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
