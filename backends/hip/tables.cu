/* AMD's own GEMM kernels. A device runs at most one of the two tiers. */
#include "backends/gpu/gemm/matrix_tier.h"
#include "backends/hip/isa.h"
#include "backends/hip/matrix.h"
#include "backends/hip/stream/entry.h"

namespace moe
{
namespace
{

using Mfma = amd::Mfma<amd::MfmaIsa>;
using Wmma = amd::Wmma<amd::WmmaIsa>;
using MfmaTier = MatrixTier<Mfma, amd::MfmaShape, amd::GemvShape>;
using WmmaTier = MatrixTier<Wmma, amd::WmmaShape, amd::GemvShape>;

const MfmaTier &mfma()
{
    static constexpr MfmaTier tier(port::tier_mfma, "mfma/gemv", "mfma/row_gemm",
                                   "mfma/reduce_gemm");
    return tier;
}

const WmmaTier &wmma()
{
    static constexpr WmmaTier tier(port::tier_wmma, "wmma/gemv", "wmma/row_gemm",
                                   "wmma/reduce_gemm");
    return tier;
}

} // namespace

const RowGemmKernel *const *port_row_gemms()
{
    static constexpr RowGemmKernel mfma_stream =
        amd::stream::entry<Mfma>("mfma/stream", port::tier_mfma);
    static constexpr RowGemmKernel wmma_stream =
        amd::stream::entry<Wmma>("wmma/stream", port::tier_wmma);
    static const RowGemmKernel *const table[] = {&mfma_stream, &mfma().gemv, &mfma().row_gemm,
                                                 &wmma_stream, &wmma().gemv, &wmma().row_gemm,
                                                 nullptr};
    return table;
}

const ReduceGemmKernel *const *port_reduce_gemms()
{
    static const ReduceGemmKernel *const table[] = {&mfma().reduce_gemm, &wmma().reduce_gemm,
                                                    nullptr};
    return table;
}

} // namespace moe
