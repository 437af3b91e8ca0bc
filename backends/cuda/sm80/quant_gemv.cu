/* The decoding kernel for quantised weights, for sm_80 and everything later. */
#include "backends/cuda/sm80/isa.h"
#include "backends/cuda/sm80/kernels.h"
#include "backends/cuda/sm80/quant_gemv.h"

namespace moe::sm80
{

const RowGemmKernel quant_gemv = stream::packs::QuantGemv<Isa>::entry(port::tier_sm80);

} // namespace moe::sm80
