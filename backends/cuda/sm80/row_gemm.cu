/* The row GEMM on mma.sync. */
#include "backends/cuda/sm80/isa.h"
#include "backends/cuda/sm80/kernels.h"
#include "backends/cuda/sm80/matrix.h"
#include "backends/gpu/gemm/matrix_row_gemm.h"

namespace moe::sm80
{

const RowGemmKernel row_gemm =
    MatrixRowGemm<Matrix<Isa>, Large>::entry("sm80/row_gemm", port::tier_sm80);

} // namespace moe::sm80
