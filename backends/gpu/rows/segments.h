/* How the kernels that stream vectors share them out: a warp takes one segment of one vector, a
 * chunk to each lane, or a few that lie a warp's width apart. Even a single token then spreads over
 * many warps. */
#ifndef MOE_GPU_ROWS_SEGMENTS_H
#define MOE_GPU_ROWS_SEGMENTS_H

#include "backends/gpu/support/chunk.h"
#include "backends/gpu/support/warp.h"

namespace moe
{

struct Segments {
    static constexpr int threads = 256;

    int64_t vectors;
    int width;
    int per_vector;

    Segments() = default;
    Segments(const Device &device, int64_t vector_count, int64_t vector_width, int chunks = 1)
        : vectors(vector_count), width(int(vector_width)),
          per_vector(ceil_div(width, device.warp * chunks * chunk_size))
    {
    }

    Grid grid(const Device &device) const
    {
        return grid_of_warps(device, vectors * per_vector, threads);
    }

    /* The caller's vector, which may be past the last, and its column, which may be too. */
    __device__ int64_t locate(int *column, int chunks = 1) const
    {
        const int64_t index = warp_in_grid();
        const int64_t vector =
            index >> 32 ? index / per_vector : uint32_t(index) / uint32_t(per_vector);
        *column = (int(index - vector * per_vector) * chunks * warp + lane_index()) * chunk_size;
        return vector;
    }
};

} // namespace moe
#endif
