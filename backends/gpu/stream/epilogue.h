/* The end of an item: the warps of a strip add up their sums in shared memory, and divide its rows
 * among them for the epilogue. */
#ifndef MOE_GPU_STREAM_EPILOGUE_H
#define MOE_GPU_STREAM_EPILOGUE_H

#include "backends/gpu/gemm/row_epilogue.h"
#include "backends/gpu/stream/share.h"

namespace moe::streaming
{

/* Every thread of the block calls this. Each warp has `part_bytes` of the stage, which
 * stage_sums(part) fills with `count` rows from first_row on, staged_stride apart. */
template <typename Isa, typename T, typename StageSums>
__device__ inline void finish_rows(const Params<T> &p, const Item &item,
                                   const RowList<float, most_rows> &list, int first_row,
                                   const int &count, char *stage, int own_warp, int part_bytes,
                                   StageSums stage_sums, int lane = lane_index())
{
    const int deep = 1 << item.deep_log2;
    const int own_strip = item.strip_of(own_warp), own_round = item.round_of(own_warp);
    const auto staged_by = [&](int round) {
        return reinterpret_cast<float *>(stage + (round * item.across() + own_strip) * part_bytes);
    };
    Isa::sync_warp();
    stage_sums(staged_by(own_round));
    const int each = (count + deep - 1) >> item.deep_log2;
    const int first = own_round * each;
    const int end = own_strip < item.strips ? lesser(first + each, count) : 0;
    if (deep > 1) {
        __syncthreads();
#pragma unroll 1
        for (int i = (first + lane / strip_lines) * staged_stride + lane % strip_lines;
             i < end * staged_stride; i += warp / strip_lines * staged_stride) {
            float sum = staged_by(0)[i];
#pragma unroll 1
            for (int round = 1; round < deep; round++)
                sum += staged_by(round)[i];
            staged_by(0)[i] = sum;
        }
    }
    Isa::sync_warp();
    const RowTile<most_rows, strip_lines> tile = {list.expert, item.count,
                                                  item.first_strip + own_strip};
    using Epilogue = RowEpilogue<T, Gate, most_rows, strip_lines, warp, true>;
    if (first < end)
        Epilogue{p,
                 tile,
                 list,
                 staged_by(0) + first * staged_stride,
                 staged_stride,
                 first_row + first,
                 first_row + end,
                 unsigned(lane)}
            .finish_forward();
    if (deep > 1)
        __syncthreads();
    Isa::sync_warp();
}

} // namespace moe::streaming
#endif
