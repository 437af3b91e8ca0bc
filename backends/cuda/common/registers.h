/* Telling NVIDIA's compiler what to hold in registers. */
#ifndef MOE_CUDA_COMMON_REGISTERS_H
#define MOE_CUDA_COMMON_REGISTERS_H

#include "backends/gpu/support/warp.h"

namespace moe
{

/* Has an address computed here and kept, rather than worked out again where it is used. */
template <typename T>
__device__ inline void keep([[maybe_unused]] const T *&address)
{
#ifdef __CUDACC__
    asm volatile("" : "+l"(address));
#endif
}

__device__ inline void keep(int &value)
{
    asm volatile("" : "+r"(value));
}

__device__ inline void keep(uint32_t &value)
{
    asm volatile("" : "+r"(value));
}

} // namespace moe
#endif
