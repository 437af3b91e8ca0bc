/* The reduce GEMM on mma.sync. */
#include "backends/cuda/sm80/isa.h"
#include "backends/cuda/sm80/kernels.h"
#include "backends/cuda/sm80/matrix.h"
#include "backends/gpu/gemm/matrix_reduce_gemm.h"

namespace moe::sm80
{

const ReduceGemmKernel reduce_gemm =
    MatrixReduceGemm<Matrix<Isa>, Large>::entry("sm80/reduce_gemm", port::tier_sm80);

} // namespace moe::sm80
