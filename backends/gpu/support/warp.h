/* Sums, maxima and scans over a warp or a block. Every thread takes part and gets the result. */
#ifndef MOE_GPU_SUPPORT_WARP_H
#define MOE_GPU_SUPPORT_WARP_H

#include "backends/gpu/support/types.h"

namespace moe
{

using port::LaneMask;
using port::warp;

__device__ inline int lane_index()
{
    return int(threadIdx.x % warp);
}

__device__ inline int warp_in_block()
{
    return int(threadIdx.x / warp);
}

__device__ inline int64_t warp_in_grid()
{
    return int64_t(blockIdx.x) * (blockDim.x / warp) + warp_in_block();
}

/* The same value, in a form that the compiler knows the whole warp shares. It then takes no lane's
 * register. */
__device__ inline int uniform(int value)
{
#ifdef MOE_PORT_HAS_UNIFORM
    return port::uniform(value);
#else
    return port::shuffle(value, 0);
#endif
}

/* A grid with at least this many warps. */
inline Grid grid_of_warps(const Device &device, int64_t warps, int threads)
{
    return {ceil_div(warps, threads / device.warp), threads};
}

__device__ inline int count_lanes(LaneMask lanes)
{
    return sizeof(LaneMask) == 4 ? __popc(uint32_t(lanes)) : __popcll(lanes);
}

/* The lowest lane of a mask that is not empty. */
__device__ inline int first_lane(LaneMask lanes)
{
    return count_lanes((lanes - 1) & ~lanes);
}

/* How many lanes of the mask are below the caller's. */
__device__ inline int count_lanes_below(LaneMask lanes)
{
    return count_lanes(lanes & ((LaneMask(1) << lane_index()) - 1));
}

/* The sum over each aligned group of `lanes` lanes. */
template <typename T>
__device__ inline T warp_sum(T value, int lanes = warp)
{
#pragma unroll
    for (int mask = warp / 2; mask > 0; mask /= 2) {
        if (mask < lanes)
            value += port::shuffle_xor(value, mask);
    }
    return value;
}

/* Likewise, for unsigned keys. */
template <typename T>
__device__ inline T warp_max(T value, int lanes = warp)
{
#ifdef MOE_PORT_HAS_WARP_MAX
    if constexpr (is_same<T, uint32_t>) {
        if (lanes == warp)
            return port::warp_max(value);
    }
#endif
#pragma unroll
    for (int mask = warp / 2; mask > 0; mask /= 2) {
        if (mask < lanes)
            value = greater(value, port::shuffle_xor(value, mask));
    }
    return value;
}

__device__ inline uint32_t warp_min(uint32_t value, int lanes = warp)
{
    return ~warp_max(~value, lanes);
}

/* The second half of a bitonic sort: runs of `size` lanes become descending and ascending in turn.
 */
template <typename T>
__device__ inline T merge_lanes(T value, int size)
{
#pragma unroll
    for (int mask = size / 2; mask > 0; mask /= 2) {
        const T other = port::shuffle_xor(value, mask);
        const bool keeps_greater = !(lane_index() & mask) == !(lane_index() & size);
        value = (value > other) == keeps_greater ? value : other;
    }
    return value;
}

/* Lane j gets the j-th largest value. */
template <typename T>
__device__ inline T warp_sort(T value)
{
#pragma unroll
    for (int size = 2; size <= warp; size *= 2)
        value = merge_lanes(value, size);
    return value;
}

/* Returns the sum over the lanes before the caller, and puts the warp's in *total. */
template <typename T>
__device__ inline T warp_scan(T value, T *total)
{
    T before = 0;
#pragma unroll
    for (int mask = 1; mask < warp; mask *= 2) {
        const T other = port::shuffle_xor(value, mask);
        value += other;
        if (lane_index() & mask)
            before += other;
    }
    *total = value;
    return before;
}

/* Likewise over a block. */
template <int Threads, typename T>
__device__ inline T block_scan(T value, T *total)
{
    __shared__ T of_warp[Threads / warp];
    T inclusive;
    T before = warp_scan(value, &inclusive);
    __syncthreads(); /* an earlier scan may still be reading */
    if (lane_index() == 0)
        of_warp[warp_in_block()] = inclusive;
    __syncthreads();
    *total = 0;
#pragma unroll
    for (int w = 0; w < Threads / warp; w++) {
        if (w == warp_in_block())
            before += *total;
        *total += of_warp[w];
    }
    return before;
}

template <int Threads, typename T>
__device__ inline T block_sum(T value)
{
    T total;
    block_scan<Threads>(value, &total);
    return total;
}

} // namespace moe
#endif
