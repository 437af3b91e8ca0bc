/* The second pass of a sum that several blocks shared: a thread adds one result's parts in a fixed
 * order, so that the bits do not depend on which block finished first. */
#include "backends/gpu/gemm/gemm_table.h"
#include "backends/gpu/support/maths.h"

namespace moe
{
namespace
{

constexpr int threads = 256;

template <typename R>
__device__ R add_in_order(const R *parts, int count, int64_t stride)
{
    R sum = 0, lost = 0;
#pragma unroll 8
    for (int part = 0; part < count; part++)
        lost = moe_carry(&sum, lost + parts[part * stride]);
    return sum;
}

struct ScaleParams {
    RowMap map;
    const void *parts;
    int tiles;
    Floats d_scale;
};

/* Thread i serves row i, so that the parts are read in order, and zeroes slot i if it is absent. */
template <typename R>
__global__ void __launch_bounds__(threads) scale_parts_kernel(const ScaleParams p)
{
    port::enter_kernel();
    const int64_t i = int64_t(blockIdx.x) * threads + threadIdx.x;
    if (i >= p.map.rows)
        return;
    if (p.map.row_of(int(i)) < 0)
        p.d_scale.store_slot(int(i), R(0));
    if (p.map.all_rows().holds(i))
        p.d_scale.store_slot(
            p.map.slot_of(int(i)),
            add_in_order(static_cast<const R *>(p.parts) + i, p.tiles, p.map.rows));
}

struct SplitParams {
    const void *parts;
    int splits;
    bool accumulate;
    moe_dtype dtype;
    void *out;
    int64_t count, height, width;
    int64_t stride[3];
};

template <typename R>
__global__ void __launch_bounds__(threads) splits_kernel(const SplitParams p)
{
    port::enter_kernel();
    const int64_t i = int64_t(blockIdx.x) * threads + threadIdx.x;
    if (i >= p.count)
        return;
    const int64_t line = i / p.width;
    const int64_t at =
        line / p.height * p.stride[0] + line % p.height * p.stride[1] + i % p.width * p.stride[2];
    R sum = add_in_order(static_cast<const R *>(p.parts) + i, p.splits, p.count);
    if (p.accumulate)
        sum += load_float<R>(p.out, p.dtype, at);
    store_float(p.out, p.dtype, at, sum);
}

} // namespace

moe_status add_scale_parts(moe_launch *launch, const moe_row_gemm_desc &desc, const void *parts,
                           int tiles)
{
    const ScaleParams params = {desc.map, parts, tiles, desc.d_scale};
    return with_real_type(desc.in.dtype, [&](auto real) {
        return enqueue(launch, scale_parts_kernel<decltype(real)>,
                       {ceil_div(desc.map.rows, threads), threads}, params);
    });
}

moe_status add_splits(moe_launch *launch, const void *parts, int splits, moe_dtype storage,
                      const moe_tensor &out, bool accumulate)
{
    const int64_t count = out.shape[0] * out.shape[1] * out.shape[2];
    const SplitParams params = {
        parts,        splits,       accumulate,
        out.dtype,    data_of(out), count,
        out.shape[1], out.shape[2], {out.stride[0], out.stride[1], out.stride[2]}};
    return with_real_type(storage, [&](auto real) {
        return enqueue(launch, splits_kernel<decltype(real)>, {ceil_div(count, threads), threads},
                       params);
    });
}

} // namespace moe
