/* The GEMMs on mma.sync that have an adapter's rank for one side of their result. */
#include "backends/cuda/sm80/isa.h"
#include "backends/cuda/sm80/kernels.h"
#include "backends/cuda/sm80/matrix.h"
#include "backends/gpu/gemm/matrix_reduce_gemm.h"
#include "backends/gpu/gemm/matrix_row_gemm.h"

namespace moe::sm80
{

const RowGemmKernel tall_row_gemm =
    MatrixRowGemm<Matrix<Isa>, Tall>::narrow_entry("sm80/narrow_row_gemm", port::tier_sm80);
const ReduceGemmKernel tall_reduce_gemm =
    MatrixReduceGemm<Matrix<Isa>, Tall>::narrow_entry("sm80/narrow_reduce_gemm", port::tier_sm80);
const ReduceGemmKernel wide_reduce_gemm =
    MatrixReduceGemm<Matrix<Isa>, Wide>::narrow_entry("sm80/narrow_reduce_gemm", port::tier_sm80);

} // namespace moe::sm80
