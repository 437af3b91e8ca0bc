/* How a strip lies in NVIDIA's warps, and in their shared memory. */
#ifndef MOE_CUDA_SM80_STREAM_FRAGMENTS_H
#define MOE_CUDA_SM80_STREAM_FRAGMENTS_H

#include "backends/cuda/common/registers.h"
#include "backends/gpu/stream/share.h"

namespace moe::sm80::stream
{

using namespace streaming;

constexpr int lane_lines = 4; /* 8 apart */
constexpr int stages = 2;

/* A warp's part of a stage, at the least. It holds a round and its scales, and at the end of an
 * item its sums. */
constexpr int warp_bytes = most_rows * staged_stride * sizeof(float);

/* A lane's line j of a strip. */
__device__ inline int line_of(int j)
{
    return 8 * j + lane_index() / 4;
}

} // namespace moe::sm80::stream
#endif
