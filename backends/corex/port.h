/* Iluvatar CoreX's port of backends/gpu: CUDA 10.2's API, warps of 64, no PTX and no fp64. The
 * compute capability that these devices report means nothing, so nothing here asks for it. */
#ifndef MOE_COREX_PORT_H
#define MOE_COREX_PORT_H

#include <cuda_fp16.h>

#include "backends/cuda/runtime.h"

#define MOE_PORT_NAME "corex"
#define MOE_PORT_DRIVER moe_driver_corex_v1

#if defined(__clang__) && defined(__CUDA_ARCH__)
#define MOE_PORT_DEVICE_PASS
#endif

namespace moe::port
{

constexpr bool has_f64 = false;
constexpr bool checks_itself = true;

constexpr const char *tier_names[] = {"portable"};

inline bool runs_tier(const Device &, int tier)
{
    return tier == tier_portable;
}

template <typename Params>
Error launch(const Device &, void (*kernel)(Params), const Grid &grid, const Params &params,
             void *stream)
{
    void *arguments[] = {const_cast<Params *>(&params)};
    return cudaLaunchKernel(reinterpret_cast<const void *>(kernel),
                            dim3(unsigned(grid.blocks), unsigned(grid.blocks_y)),
                            dim3(unsigned(grid.threads)), arguments, size_t(grid.shared_bytes),
                            cudaStream_t(stream));
}

/* ---- On the device --------------------------------------------------------------------------- */

constexpr int warp = 64;
using LaneMask = uint64_t;

/* All ones, however wide the SDK declares its masks. */
struct EveryLane {
    template <typename Mask>
    __device__ operator Mask() const
    {
        return ~Mask(0);
    }
};

constexpr int gemm_blocks = 1;

__device__ inline void enter_kernel()
{
}

__device__ inline char *shared_memory()
{
    extern __shared__ __attribute__((aligned(16))) char dynamic_shared[];
    return dynamic_shared;
}

/* Word by word, and as floats: only 32-bit shuffles are known to exist, and that of an int is
 * reported to fault. A shuffle only moves bits, so any pattern survives. */
template <typename T>
__device__ inline T shuffle(T value, int lane)
{
    float words[sizeof(T) / 4];
    __builtin_memcpy(words, &value, sizeof value);
    for (float &word : words)
        word = __shfl_sync(EveryLane(), word, lane, warp);
    __builtin_memcpy(&value, words, sizeof value);
    return value;
}

template <typename T>
__device__ inline T shuffle_xor(T value, int mask)
{
    return shuffle(value, int(threadIdx.x % warp) ^ mask);
}

__device__ inline LaneMask ballot(bool vote)
{
    return __ballot_sync(EveryLane(), vote);
}

__device__ inline float half_to_float(uint16_t bits)
{
    return __half2float(__ushort_as_half(bits));
}

__device__ inline uint32_t pack_halves(float low, float high)
{
    return __half_as_ushort(__float2half_rn(low)) |
           uint32_t(__half_as_ushort(__float2half_rn(high))) << 16;
}

} // namespace moe::port
#endif
