/* CUTLASS's grouped GEMM, which gemm.cu builds once for each generation of card. */
#ifndef MOE_CUDA_GROUPED_GEMM_H
#define MOE_CUDA_GROUPED_GEMM_H

#include "backends/cuda/grouped/problems.h"

namespace moe::grouped
{

/* Its blocks are persistent, and work in pairs. */
template <int Generation>
struct CutlassGemm {
    static int64_t workspace_bytes(int blocks);
    static moe_status run(moe_launch *launch, const Problems &problems, int blocks);
};

} // namespace moe::grouped
#endif
