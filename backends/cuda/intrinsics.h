/* The device half of NVIDIA's port. */
#ifndef MOE_CUDA_INTRINSICS_H
#define MOE_CUDA_INTRINSICS_H

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <stdint.h>

namespace moe::port
{

constexpr int warp = 32;
using LaneMask = uint32_t;

/* How many blocks of a portable GEMM are to share a multiprocessor's registers. */
constexpr int gemm_blocks = 2;

__device__ inline uint32_t shared_address(const void *pointer)
{
    return uint32_t(__cvta_generic_to_shared(pointer));
}

/* Every kernel calls this before it touches global memory. It waits for the kernel before it to
 * finish, and lets the one after it take up its places and wait in turn. */
__device__ inline void enter_kernel()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/* It follows a kernel's static shared memory, and cp.async is far slower off a 128-byte line. */
__device__ inline char *shared_memory()
{
    extern __shared__ __align__(128) char dynamic_shared[];
    return dynamic_shared;
}

/* The whole warp takes part in each of these, down to warp_max. */
template <typename T>
__device__ inline T shuffle(T value, int lane)
{
    return __shfl_sync(~0u, value, lane);
}

template <typename T>
__device__ inline T shuffle_xor(T value, int mask)
{
    return __shfl_xor_sync(~0u, value, mask);
}

__device__ inline LaneMask ballot(bool vote)
{
    return __ballot_sync(~0u, vote);
}

#if __CUDA_ARCH__ >= 800
#define MOE_PORT_HAS_WARP_MAX
__device__ inline uint32_t warp_max(uint32_t value)
{
    return __reduce_max_sync(~0u, value);
}
#endif

__device__ inline float half_to_float(uint16_t bits)
{
    return __half2float(__ushort_as_half(bits));
}

/* Two values, rounded to nearest even, with the first in the low half. */
__device__ inline uint32_t pack_halves(float low, float high)
{
    const __half2_raw pair = __floats2half2_rn(low, high);
    return pair.x | uint32_t(pair.y) << 16;
}

#define MOE_PORT_HAS_PACK_BFLOATS
__device__ inline uint32_t pack_bfloats(float low, float high)
{
    const __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
    return pair.x | uint32_t(pair.y) << 16;
}

/* Good to about 1e-6, which is far finer than a 16-bit result. */
__device__ inline float fast_exp2(float x)
{
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

__device__ inline float fast_reciprocal(float x)
{
    float y;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

} // namespace moe::port
#endif
