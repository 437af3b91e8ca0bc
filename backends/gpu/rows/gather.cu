/* Gather: each row from its place, with a bias, an addend and a scale. A warp takes one segment of
 * one vector. */
#include "backends/gpu/rows/segments.h"
#include "backends/gpu/slots.h"
#include "backends/gpu/support/row_map.h"

namespace moe
{
namespace
{

struct GatherParams {
    Segments segments;
    RowMap map;
    moe_place in_at, out_at;
    Floats in, bias, addend, scale, out;
};

template <typename R>
__global__ void __launch_bounds__(Segments::threads) gather_kernel(const GatherParams p)
{
    int column;
    const int64_t vector = p.segments.locate(&column);
    const int count = p.segments.width - column;
    port::enter_kernel();
    if (count <= 0 || !p.map.all_rows().holds(vector))
        return;
    const int row = int(vector), slot = p.map.slot_of(row);
    Chunk<R> value = load_chunk<R>(p.in, p.map.place(p.in_at, row, slot), column, count);
    if (p.bias.data)
        value.add(load_chunk<R>(p.bias, p.map.expert_of(row), column, count));
    if (p.addend.data)
        value.add(load_chunk<R>(p.addend, row, column, count));
    store_chunk(p.out, p.map.place(p.out_at, row, slot), column, count,
                value.times(p.scale.load_slot(slot, R(1))));
}

} // namespace

moe_status gather(moe_launch *launch, const moe_gather_desc &desc)
{
    const Segments segments(device_of(launch), desc.map.rows, desc.out.shape[1]);
    const GatherParams params = {segments,  desc.map,    desc.in_at, desc.out_at, desc.in,
                                 desc.bias, desc.addend, desc.scale, desc.out};
    return with_real_type(desc.in.dtype, [&](auto real) {
        return enqueue(launch, gather_kernel<decltype(real)>, segments.grid(device_of(launch)),
                       params);
    });
}

} // namespace moe
