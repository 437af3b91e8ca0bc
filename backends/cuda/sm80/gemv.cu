/* The decoding kernel, for sm_80 and everything later. */
#include "backends/cuda/sm80/isa.h"
#include "backends/cuda/sm80/kernels.h"
#include "backends/cuda/sm80/matrix.h"
#include "backends/gpu/gemm/matrix_row_gemm.h"
#include "backends/gpu/gemm/router_gemv.h"

namespace moe::sm80
{

const RowGemmKernel router_gemv = RouterGemv::entry("sm80/router_gemv", port::tier_sm80);

const RowGemmKernel gemv =
    MatrixRowGemm<Matrix<Isa>, GemvShape>::gemv_entry("sm80/gemv", port::tier_sm80);

} // namespace moe::sm80
