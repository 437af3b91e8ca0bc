/* The CUTLASS tier's entries in the GEMM tables. */
#ifndef MOE_CUDA_GROUPED_KERNELS_H
#define MOE_CUDA_GROUPED_KERNELS_H

#include "backends/gpu/gemm/gemm_table.h"

/* Bit a - 90 is set if the GEMM is built for architecture a. Its code runs on no other. */
#ifndef MOE_CUTLASS_BUILT
#define MOE_CUTLASS_BUILT 0
#endif

namespace moe::grouped
{

constexpr bool is_built_for(int architecture)
{
    return architecture >= 90 && architecture < 120 && MOE_CUTLASS_BUILT >> (architecture - 90) & 1;
}

extern const RowGemmKernel row_gemm;
extern const ReduceGemmKernel reduce_gemm;

} // namespace moe::grouped
#endif
