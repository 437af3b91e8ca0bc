/* Splits routing weights into a factor for each expert and the rest. A block takes an expert. */
#include "backends/common/factor.h"
#include "backends/gpu/slots.h"
#include "backends/gpu/support/row_map.h"
#include "backends/gpu/support/warp.h"

namespace moe
{
namespace
{

constexpr int threads = 256;

struct Params {
    RowMap map;
    Floats scale;
    float *normalized, *factors;
};

__global__ void __launch_bounds__(threads) normalize_kernel(const Params p)
{
    __shared__ uint32_t of_warps[threads / warp];
    port::enter_kernel();
    const Span rows = p.map.rows_of(blockIdx.x);
    const int64_t first = int64_t(rows.begin) + threadIdx.x;
    uint32_t largest = MOE_LEAST_FACTOR_BITS;
#pragma unroll 8
    for (int64_t row = first; row < rows.end; row += threads) {
        const auto bits = bit_cast<uint32_t>(p.scale.load_slot(p.map.slot_of(int(row)), 1.0f));
        largest = greater(largest, MOE_FACTOR_BITS(bits));
    }
    largest = warp_max(largest);
    if (lane_index() == 0)
        of_warps[warp_in_block()] = largest;
    __syncthreads();
    for (const uint32_t other : of_warps)
        largest = greater(largest, other);
    const float factor = bit_cast<float>(largest);
    if (threadIdx.x == 0)
        p.factors[blockIdx.x] = factor;
#pragma unroll 8
    for (int64_t row = first; row < rows.end; row += threads) {
        const int slot = p.map.slot_of(int(row));
        p.normalized[slot] = p.scale.load_slot(slot, 1.0f) * (1 / factor);
    }
}

} // namespace

moe_status normalize(moe_launch *launch, const moe_normalize_desc &desc)
{
    const Params params = {desc.map, desc.scale, data_of<float>(desc.normalized),
                           data_of<float>(desc.factors)};
    return enqueue(launch, normalize_kernel, {desc.map.experts, threads}, params);
}

} // namespace moe
