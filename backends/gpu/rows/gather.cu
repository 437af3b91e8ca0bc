/* The kernels that move vectors between places: gather, dispatch and fill. A warp takes one segment
 * of one vector. */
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

/* Every type is a whole number of these, so one kernel copies the bits of all. */
using Half = bf16;

struct DispatchParams {
    Segments segments;
    const int32_t *row_to_slot;
    Vectors<Half> x, rows;
    int64_t slots;
    int top_k;
};

__global__ void __launch_bounds__(Segments::threads) dispatch_kernel(const DispatchParams p)
{
    int column;
    const int64_t row = p.segments.locate(&column);
    const int count = p.segments.width - column;
    port::enter_kernel();
    if (count <= 0 || row >= p.segments.vectors)
        return;
    const int slot = p.row_to_slot[row];
    StoredChunk<Half> bits = {};
    if (slot >= 0 && slot < p.slots)
        bits = fetch_chunk(p.x[slot / p.top_k] + column, count);
    Half *to = p.rows[row] + column;
    if (is_whole_pack(to, count, 1)) {
        *reinterpret_cast<StoredChunk<Half> *>(to) = bits;
        return;
    }
#pragma unroll
    for (int i = 0; i < chunk_size; i++) {
        if (i < count)
            to[i].bits = uint16_t(bits.packs[0].words[i / 2] >> (i % 2 * 16));
    }
}

struct FillParams {
    RowMap map; /* if it has offsets, lines that belong to a row are left alone */
    moe_place at;
    int value;
    void *data;
    int64_t lines, height, width;
    int64_t stride[3];
};

/* A warp takes a line, since most lines of a planned map are left alone. */
template <typename Word>
__global__ void __launch_bounds__(Segments::threads) fill_kernel(const FillParams p)
{
    port::enter_kernel();
    const int64_t line = warp_in_grid();
    if (line >= p.lines)
        return;
    if (p.map.offsets && line < p.map.rows &&
        (p.at == MOE_AT_ROW ? p.map.all_rows().holds(line) : p.map.row_of(int(line)) >= 0))
        return;
    Word *to =
        static_cast<Word *>(p.data) + line / p.height * p.stride[0] + line % p.height * p.stride[1];
    for (int64_t i = blockIdx.y * warp + lane_index(); i < p.width; i += gridDim.y * warp)
        to[i * p.stride[2]] = Word(p.value);
}

Vectors<Half> in_halves(const moe_tensor &tensor)
{
    Vectors<Half> vectors = tensor;
    vectors.stride *= size_of(tensor.dtype) / 2;
    return vectors;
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

moe_status dispatch(moe_launch *launch, const moe_dispatch_desc &desc)
{
    const Segments segments(device_of(launch), desc.rows.shape[0],
                            desc.rows.shape[1] * size_of(desc.rows.dtype) / 2);
    const DispatchParams params = {segments,
                                   data_of<int32_t>(desc.row_to_slot),
                                   in_halves(desc.x),
                                   in_halves(desc.rows),
                                   desc.x.shape[0] * desc.top_k,
                                   int(desc.top_k)};
    return enqueue(launch, dispatch_kernel, segments.grid(device_of(launch)), params);
}

moe_status fill(moe_launch *launch, const moe_fill_desc &desc)
{
    const moe_tensor &out = desc.out;
    const int last = out.rank - 1;
    const int64_t height = out.rank == 3 ? out.shape[1] : 1;
    const FillParams params = {desc.map,
                               desc.at,
                               desc.value,
                               data_of(out),
                               out.shape[0] * height,
                               height,
                               out.shape[last],
                               {out.stride[0], out.stride[1], out.stride[last]}};
    Grid grid = grid_of_warps(device_of(launch), params.lines, Segments::threads);
    grid.blocks_y = int(lesser<int64_t>(ceil_div(params.width, 8192), 1024));
    const int size = size_of(out.dtype);
    return enqueue(launch,
                   size == 2   ? fill_kernel<int16_t>
                   : size == 4 ? fill_kernel<int32_t>
                               : fill_kernel<int64_t>,
                   grid, params);
}

} // namespace moe
