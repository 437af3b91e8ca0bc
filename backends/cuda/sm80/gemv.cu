/* The decoding kernel, for sm_80 and everything later. */
#include "backends/cuda/sm80/isa.h"
#include "backends/cuda/sm80/kernels.h"
#include "backends/cuda/sm80/matrix.h"
#include "backends/gpu/gemm/matrix_row_gemm.h"

namespace moe::sm80
{

const RowGemmKernel decode =
    MatrixRowGemm<Matrix<Isa>, Decoding>::decoding_entry("sm80/decode", port::tier_sm80);

} // namespace moe::sm80
