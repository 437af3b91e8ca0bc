/* The matrix tiers that the emulator runs, best first: NVIDIA's and RDNA's with warps of 32, and
 * CDNA's with warps of 64. */
#include "backends/cuda/sm80/kernels.h"
#include "backends/cuda/sm80/matrix.h"
#include "backends/cuda/sm80/quant_gemv.h"
#include "backends/cuda/sm80/stream/groups/entry.h"
#include "backends/cuda/sm90/kernels.h"
#include "backends/gpu/gemm/matrix_tier.h"
#include "backends/gpu/gemm/router_gemv.h"
#include "backends/hip/matrix.h"
#include "backends/hip/stream/entry.h"
#include "tests/emulator/amd_lanes.h"
#include "tests/emulator/grouped_gemm.h"
#include "tests/emulator/isa.h"

int moe_emulator_persistent_blocks;

namespace moe
{

#if MOE_EMULATOR_MATRIX && MOE_EMULATOR_WARP == 32
const RowGemmKernel sm80::stream_gemm = stream::packs::entry<emulator::Sm80Isa>(port::tier_sm80);
const RowGemmKernel sm80::stream_groups =
    stream::groups::entry<emulator::Sm80Isa, stream::groups::Planes>(port::tier_sm80);
#endif

#ifdef MOE_EMULATOR_SM90
#define MOE_IF_SM90(...) __VA_ARGS__,
#else
#define MOE_IF_SM90(...)
#endif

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
constexpr RowGemmKernel quant =
    sm80::stream::packs::QuantGemv<emulator::Sm80Isa>::entry(port::tier_sm80);
constexpr RowGemmKernel gguf =
    sm80::stream::groups::entry<emulator::Sm80Isa, sm80::stream::groups::Blocks>(port::tier_sm80);
using Sm80Matrix = sm80::Matrix<emulator::Sm80Isa>;
constexpr RowGemmKernel tall_rows =
    MatrixRowGemm<Sm80Matrix, sm80::Tall>::narrow_entry("sm80/narrow_row_gemm", port::tier_sm80);
constexpr ReduceGemmKernel tall_sums = MatrixReduceGemm<Sm80Matrix, sm80::Tall>::narrow_entry(
    "sm80/narrow_reduce_gemm", port::tier_sm80);
constexpr ReduceGemmKernel wide_sums = MatrixReduceGemm<Sm80Matrix, sm80::Wide>::narrow_entry(
    "sm80/narrow_reduce_gemm", port::tier_sm80);
constexpr RowGemmKernel router = RouterGemv::entry("sm80/router_gemv", port::tier_sm80);
constexpr RowGemmKernel grouped_rows = grouped::row_entry<emulator::GroupedGemm>();
constexpr ReduceGemmKernel grouped_sums = grouped::reduce_entry<emulator::GroupedGemm>();
constexpr RowGemmKernel wmma_stream =
    amd::stream::entry<amd::Wmma<emulator::Amd<emulator::WmmaIsa>>>("wmma/stream", port::tier_wmma);
constexpr RowGemmKernel wmma12_stream =
    amd::stream::entry<amd::Wmma<emulator::Amd<emulator::Wmma12Isa>>>("wmma12/stream",
                                                                      port::tier_wmma12);
/* clang-format off */
const RowGemmKernel *const row_gemms[] = {
    MOE_IF_SM90(&sm90::fp8_row_gemm, &sm90::quant_row_gemm)
    &router, &sm80::stream_gemm, &sm80::stream_groups, &gguf, &quant, &mma.gemv,
    &tall_rows,
    MOE_IF_SM90(&sm90::row_gemm, &sm90::fp32_row_gemm)
    &grouped_rows, &mma.row_gemm,
    &wmma_stream, &wmma.gemv, &wmma.row_gemm,
    &wmma12_stream, &wmma12.gemv, &wmma12.row_gemm, nullptr};
const ReduceGemmKernel *const reduce_gemms[] = {
    &tall_sums, &wide_sums,
    MOE_IF_SM90(&sm90::reduce_gemm, &sm90::fp32_reduce_gemm)
    &grouped_sums, &mma.reduce_gemm, &wmma.reduce_gemm, &wmma12.reduce_gemm, nullptr};
/* clang-format on */
#else
constexpr MatrixTier<amd::Mfma<emulator::MfmaIsa>, amd::MfmaShape, amd::GemvShape>
    mfma(port::tier_mfma, "mfma/gemv", "mfma/row_gemm", "mfma/reduce_gemm");
constexpr RowGemmKernel mfma_stream =
    amd::stream::entry<amd::Mfma<emulator::Amd<emulator::MfmaIsa>>>("mfma/stream", port::tier_mfma);
const RowGemmKernel *const row_gemms[] = {&mfma_stream, &mfma.gemv, &mfma.row_gemm, nullptr};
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
