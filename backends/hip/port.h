/* AMD's port of backends/gpu. */
#ifndef MOE_HIP_PORT_H
#define MOE_HIP_PORT_H

#include "backends/hip/runtime.h"

#ifdef __HIP_DEVICE_COMPILE__
#define MOE_PORT_DEVICE_PASS
#endif

namespace moe::port
{

/* Waves are 32 wide from RDNA on. The host pass cannot know, and never uses this. */
#if defined(__GFX10__) || defined(__GFX11__) || defined(__GFX12__)
constexpr int warp = 32;
using LaneMask = uint32_t;
#elif !defined(__GFX9__) && defined(__AMDGCN_WAVEFRONT_SIZE) /* older compilers name no family */
constexpr int warp = __AMDGCN_WAVEFRONT_SIZE;
using LaneMask = uint64_t;
#else
constexpr int warp = 64;
using LaneMask = uint64_t;
#endif

constexpr int gemm_blocks = 1;

__device__ inline void enter_kernel()
{
}

__device__ inline char *shared_memory()
{
    extern __shared__ __attribute__((aligned(16))) char dynamic_shared[];
    return dynamic_shared;
}

template <typename T>
__device__ inline T shuffle(T value, int lane)
{
    return __shfl(value, lane, warp);
}

template <typename T>
__device__ inline T shuffle_xor(T value, int mask)
{
    return __shfl_xor(value, mask, warp);
}

#define MOE_PORT_HAS_UNIFORM
__device__ inline int uniform(int value)
{
    return __builtin_amdgcn_readfirstlane(value);
}

__device__ inline LaneMask ballot(bool vote)
{
    return LaneMask(__ballot(vote));
}

__device__ inline float half_to_float(uint16_t bits)
{
    return float(__builtin_bit_cast(_Float16, bits));
}

__device__ inline uint32_t pack_halves(float low, float high)
{
    return __builtin_bit_cast(uint16_t, _Float16(low)) |
           uint32_t(__builtin_bit_cast(uint16_t, _Float16(high))) << 16;
}

/* A NaN is replaced before it is rounded and not after, which takes fewer registers. */
#define MOE_PORT_HAS_PACK_BFLOATS
__device__ inline uint32_t pack_bfloats(float low, float high)
{
    const auto round = [](float value) {
        const uint32_t bits = value != value ? 0x7fff0000u : __builtin_bit_cast(uint32_t, value);
        return (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
    };
    return round(low) | round(high) << 16;
}

__device__ inline float fast_exp2(float x)
{
    return __builtin_exp2f(x);
}

__device__ inline float fast_reciprocal(float x)
{
    return __builtin_amdgcn_rcpf(x);
}

} // namespace moe::port
#endif
