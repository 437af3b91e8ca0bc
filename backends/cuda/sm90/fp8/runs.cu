/* Sixteen lanes take a run. */
#include "backends/cuda/sm90/fp8/runs.h"
#include "backends/gpu/support/chunk.h"
#include "backends/gpu/support/divisor.h"

namespace moe::sm90
{
namespace
{

constexpr int threads = 256, run_lanes = MOE_FP8_RUN / chunk_size;

template <typename T>
struct Params {
    Vectors<T> in;
    Vectors<uint8_t> codes;
    float *scales;
    int width;
    uint32_t runs, all_runs; /* of a vector, and of them all */
    Divisor by_runs;
};

template <typename T>
__global__ void __launch_bounds__(threads) quantise_kernel(const Params<T> p)
{
    const uint32_t run = blockIdx.x * (threads / run_lanes) + threadIdx.x / run_lanes;
    const uint32_t vector = p.by_runs.divide(run);
    const int column = (run - vector * p.runs) * MOE_FP8_RUN + threadIdx.x % run_lanes * chunk_size;
    const bool exists = run < p.all_runs && column < p.width;
    port::enter_kernel();
    const Chunk<float> own =
        exists ? load_chunk(p.in[vector] + column, chunk_size) : Chunk<float>{};
    const RunScale shared(own.values, run_lanes);
    if (exists)
        *reinterpret_cast<uint2 *>(p.codes[vector] + column) = shared.eight_codes(own.values);
    if (exists && threadIdx.x % run_lanes == 0)
        p.scales[run] = shared.scale();
}

} // namespace

moe_status quantise_runs(moe_launch *launch, const moe_tensor &in, const moe_tensor &codes,
                         const moe_tensor &scales)
{
    const auto runs = uint32_t(scales.shape[1]);
    return with_16_bit_type(in.dtype, [&](auto type) {
        using T = decltype(type);
        const Params<T> p = {in,
                             codes,
                             data_of<float>(scales),
                             int(in.shape[1]),
                             runs,
                             uint32_t(in.shape[0] * runs),
                             Divisor(runs)};
        return enqueue(launch, quantise_kernel<T>,
                       {ceil_div(p.all_runs, threads / run_lanes), threads}, p);
    });
}

} // namespace moe::sm90
