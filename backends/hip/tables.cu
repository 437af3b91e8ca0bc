/* AMD's own GEMM kernels. A device runs at most one of the two tiers. */
#include "backends/gpu/gemm/matrix_tier.h"
#include "backends/hip/isa.h"
#include "backends/hip/matrix.h"

namespace moe
{
namespace
{

using MfmaTier = MatrixTier<amd::Mfma<amd::MfmaIsa>, amd::MfmaShape, amd::GemvShape>;
using WmmaTier = MatrixTier<amd::Wmma<amd::WmmaIsa>, amd::WmmaShape, amd::GemvShape>;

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
    static const RowGemmKernel *const table[] = {&mfma().gemv, &mfma().row_gemm, &wmma().gemv,
                                                 &wmma().row_gemm, nullptr};
    return table;
}

const ReduceGemmKernel *const *port_reduce_gemms()
{
    static const ReduceGemmKernel *const table[] = {&mfma().reduce_gemm, &wmma().reduce_gemm,
                                                    nullptr};
    return table;
}

} // namespace moe
