/* Fill: one value everywhere, or in the places that belong to no row. */
#include "backends/gpu/rows/segments.h"
#include "backends/gpu/slots.h"
#include "backends/gpu/support/row_map.h"

namespace moe
{
namespace
{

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

} // namespace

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
