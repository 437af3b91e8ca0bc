/* Debian 12's HIP headers (5.2) call this from __syncthreads, and the device library that knows
 * gfx942 and gfx1100 (6.4) no longer has it. A ROCm whose parts match needs no such thing. */
#include <hip/hip_runtime.h>

extern "C" __device__ __attribute__((always_inline, weak)) void
__atomic_work_item_fence(__cl_mem_fence_flags, __memory_order, __memory_scope)
{
    __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "workgroup");
}
