/* The streaming GEMM, for sm_80 and everything later. */
#include "backends/cuda/sm80/isa.h"
#include "backends/cuda/sm80/kernels.h"
#include "backends/cuda/sm80/stream/packs/entry.h"

namespace moe::sm80
{

const RowGemmKernel stream_gemm = stream::packs::entry<Isa>(port::tier_sm80);

} // namespace moe::sm80
