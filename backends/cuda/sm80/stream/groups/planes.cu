/* The streaming GEMM for integers, and FP8 in any blocks. */
#include "backends/cuda/sm80/isa.h"
#include "backends/cuda/sm80/kernels.h"
#include "backends/cuda/sm80/stream/groups/entry.h"

namespace moe::sm80
{

const RowGemmKernel stream_groups =
    stream::groups::entry<Isa, stream::groups::Planes>(port::tier_sm80);

} // namespace moe::sm80
