/* The matrix tiers that the emulator runs, best first: NVIDIA's and RDNA's with warps of 32, and
 * CDNA's with warps of 64. */
#include "backends/cuda/sm80/matrix.h"
#include "backends/cuda/sm80/quant_gemv.h"
#include "backends/cuda/sm80/stream/groups/entry.h"
#include "backends/gpu/gemm/matrix_tier.h"
#include "backends/gpu/gemm/router_gemv.h"
#include "backends/hip/matrix.h"
#include "tests/emulator/grouped_gemm.h"
#include "tests/emulator/isa.h"

int moe_emulator_persistent_blocks;

namespace moe
{
namespace
{

#if !MOE_EMULATOR_MATRIX
const RowGemmKernel *const row_gemms[] = {nullptr};
const ReduceGemmKernel *const reduce_gemms[] = {nullptr};
#elif MOE_EMULATOR_WARP == 32
constexpr MatrixTier<sm80::Matrix<emulator::Sm80Isa>, sm80::Large, sm80::GemvShape>
    mma(port::tier_sm80, "sm80/gemv", "sm80/row_gemm", "sm80/reduce_gemm");
constexpr MatrixTier<amd::Wmma<emulator::WmmaIsa>, amd::WmmaShape, amd::GemvShape>
    wmma(port::tier_wmma, "wmma/gemv", "wmma/row_gemm", "wmma/reduce_gemm");
constexpr MatrixTier<amd::Wmma<emulator::Wmma12Isa>, amd::WmmaShape, amd::GemvShape>
    wmma12(port::tier_wmma12, "wmma12/gemv", "wmma12/row_gemm", "wmma12/reduce_gemm");
constexpr RowGemmKernel quant = sm80::QuantGemv<emulator::Sm80Isa>::entry(port::tier_sm80);
constexpr RowGemmKernel stream = sm80::stream::packs::entry<emulator::Sm80Isa>(port::tier_sm80);
constexpr RowGemmKernel groups =
    sm80::stream::groups::entry<emulator::Sm80Isa, sm80::stream::groups::Planes>(port::tier_sm80);
constexpr RowGemmKernel gguf =
    sm80::stream::groups::entry<emulator::Sm80Isa, sm80::stream::groups::Blocks>(port::tier_sm80);
constexpr RowGemmKernel router = RouterGemv::entry("sm80/router_gemv", port::tier_sm80);
constexpr RowGemmKernel grouped_rows = grouped::row_entry<emulator::GroupedGemm>();
constexpr ReduceGemmKernel grouped_sums = grouped::reduce_entry<emulator::GroupedGemm>();
const RowGemmKernel *const row_gemms[] = {
    &router,      &stream,          &groups,       &gguf,      &quant,
    &mma.gemv,    &grouped_rows,    &mma.row_gemm, &wmma.gemv, &wmma.row_gemm,
    &wmma12.gemv, &wmma12.row_gemm, nullptr};
const ReduceGemmKernel *const reduce_gemms[] = {&grouped_sums, &mma.reduce_gemm, &wmma.reduce_gemm,
                                                &wmma12.reduce_gemm, nullptr};
#else
constexpr MatrixTier<amd::Mfma<emulator::MfmaIsa>, amd::MfmaShape, amd::GemvShape>
    mfma(port::tier_mfma, "mfma/gemv", "mfma/row_gemm", "mfma/reduce_gemm");
const RowGemmKernel *const row_gemms[] = {&mfma.gemv, &mfma.row_gemm, nullptr};
const ReduceGemmKernel *const reduce_gemms[] = {&mfma.reduce_gemm, nullptr};
#endif

} // namespace

const RowGemmKernel *const *port_row_gemms()
{
    return row_gemms;
}

const ReduceGemmKernel *const *port_reduce_gemms()
{
    return reduce_gemms;
}

} // namespace moe
