/* The activation on its own, where a warp takes one segment of a row, and its gradient, where a
 * warp takes a whole row so that it can sum d_scale. */
#include "backends/gpu/rows/chunk_pair.h"
#include "backends/gpu/rows/segments.h"
#include "backends/gpu/slots.h"
#include "backends/gpu/support/maths.h"
#include "backends/gpu/support/row_map.h"

namespace moe
{
namespace
{

template <typename T>
struct Params {
    Segments segments;
    RowMap map;
    Activation<Real<T>> act;
    Vectors<T> z, a;
};

template <typename T>
__global__ void __launch_bounds__(Segments::threads) activation_kernel(const Params<T> p)
{
    int column;
    const int64_t row = p.segments.locate(&column);
    const int width = p.segments.width;
    port::enter_kernel();
    if (column >= width || !p.map.all_rows().holds(row))
        return;
    const auto z = fetch_pair<false>(p.z[row], PairPlace(p.act.gating, column, width));
    store_chunk(p.a[row] + column, width - column, activate(p.act, p.act.gating, widened(z)));
}

template <typename T>
struct GradParams {
    RowMap map;
    Activation<Real<T>> act;
    Vectors<T> z, d_a, d_z, scaled_a;
    Floats scale, d_scale;
    int width;
};

template <typename T>
__global__ void __launch_bounds__(Segments::threads) activation_grad_kernel(const GradParams<T> p)
{
    using R = Real<T>;
    port::enter_kernel();
    if (warp_in_grid() >= p.map.rows)
        return;
    const int row = int(warp_in_grid());
    const bool writes_d_scale = p.d_scale.data && lane_index() == 0;
    /* The warp also answers for the slot with its row's number, should that have no row. */
    if (writes_d_scale && p.map.row_of(row) < 0)
        p.d_scale.store_slot(row, R(0));
    if (!p.map.all_rows().holds(row))
        return;
    const int slot = p.map.slot_of(row);
    const R scale = p.scale.load_slot(slot, R(1));
    R dot = 0;
    for (int column = lane_index() * chunk_size; column < p.width; column += warp * chunk_size) {
        const auto z = fetch_pair<false>(p.z[row], PairPlace(p.act.gating, column, p.width));
        dot += differentiate<false>(p.act, p.act.gating, column, p.width, z,
                                    load_chunk(p.d_a[row] + column, p.width - column), scale, scale,
                                    p.d_z.find(row), p.scaled_a.find(row));
    }
    dot = warp_sum(dot);
    if (writes_d_scale)
        p.d_scale.store_slot(slot, dot);
}

} // namespace

moe_status activation(moe_launch *launch, const moe_activation_desc &desc)
{
    const Segments segments(device_of(launch), desc.map.rows, desc.a.shape[1]);
    return with_type(desc.z.dtype, [&](auto type) {
        using T = decltype(type);
        return enqueue(launch, activation_kernel<T>, segments.grid(device_of(launch)),
                       Params<T>{segments, desc.map, desc.act, desc.z, desc.a});
    });
}

moe_status activation_grad(moe_launch *launch, const moe_activation_grad_desc &desc)
{
    return with_type(desc.z.dtype, [&](auto type) {
        using T = decltype(type);
        const GradParams<T> params = {desc.map,   desc.act,     desc.z,
                                      desc.d_a,   desc.d_z,     desc.scaled_a,
                                      desc.scale, desc.d_scale, int(desc.d_a.shape[1])};
        return enqueue(launch, activation_grad_kernel<T>,
                       grid_of_warps(device_of(launch), desc.map.rows, Segments::threads), params);
    });
}

} // namespace moe
