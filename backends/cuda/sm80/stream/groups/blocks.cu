/* The streaming GEMM for GGUF's blocks. */
#include "backends/cuda/sm80/isa.h"
#include "backends/cuda/sm80/kernels.h"
#include "backends/cuda/sm80/stream/groups/entry.h"

namespace moe::sm80
{

const RowGemmKernel stream_gguf =
    stream::groups::entry<Isa, stream::groups::Blocks>(port::tier_sm80);

} // namespace moe::sm80
