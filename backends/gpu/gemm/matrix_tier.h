/* The three table entries that a Matrix and its two Shapes make. */
#ifndef MOE_GPU_GEMM_MATRIX_TIER_H
#define MOE_GPU_GEMM_MATRIX_TIER_H

#include "backends/gpu/gemm/matrix_reduce_gemm.h"
#include "backends/gpu/gemm/matrix_row_gemm.h"

namespace moe
{

template <typename Matrix, typename Large, typename GemvShape>
struct MatrixTier {
    RowGemmKernel gemv, row_gemm;
    ReduceGemmKernel reduce_gemm;

    constexpr MatrixTier(int tier, const char *gemv_name, const char *row_name,
                         const char *reduce_name)
        : gemv(MatrixRowGemm<Matrix, GemvShape>::gemv_entry(gemv_name, tier)),
          row_gemm(MatrixRowGemm<Matrix, Large>::entry(row_name, tier)),
          reduce_gemm(MatrixReduceGemm<Matrix, Large>::entry(reduce_name, tier))
    {
    }
};

} // namespace moe
#endif
