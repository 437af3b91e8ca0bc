/* The portable row GEMM: any type, stride and address, every extra, on the tiles of fma_tile.h. It
 * is also where a matrix tier's descriptors go when their addresses are awkward. */
#include "backends/gpu/fma_tile.h"
#include "backends/gpu/maths.h"
#include "backends/gpu/row_epilogue.h"

namespace moe
{
namespace
{

template <typename T>
using Params = RowGemm<T, Activation<Real<T>>>;

template <typename T, int Tile>
__global__ void __launch_bounds__(fma_threads, 2) row_gemm_kernel(const Params<T> p)
{
    using R = Real<T>;
    using Product = FmaTile<T, Tile>;
    __shared__ typename Product::Shared shared;
    __shared__ RowList<R, Tile> list;
    port::enter_kernel();
    RowTile<Tile, Tile> tile;
    if (!tile.find(p, &list))
        return;

    Product product;
#pragma unroll 1
    for (int segment = 0; segment < p.segments; segment++) {
        const QuadPlace in_place = {true};
        const QuadPlace weight_place = {segment ? p.along_depth[1] : p.along_depth[0]};
        const T *in[Product::parts];
        WeightLines<T> weight[Product::parts];
#pragma unroll
        for (int part = 0; part < Product::parts; part++) {
            const int i = part * 64 + in_place.line();
            in[part] = i < tile.count ? p.in[list.in[i]] + segment * p.depth : nullptr;
            weight[part] = tile.lines(p, segment, part * 64 + weight_place.line());
        }
        product.multiply(
            &shared, p.depth, in_place,
            [&](int part, int first) {
                const int d = first + in_place.depth();
                return in[part] ? load_quad(in[part] + d, 1, p.depth - d) : Quad<T>{};
            },
            weight_place,
            [&](int part, int first) {
                const WeightLines<T> &w = weight[part];
                const int d = first + weight_place.depth();
                const bool along = weight_place.along_depth;
                if (w.count <= 0 || d >= p.depth)
                    return Quad<T>{};
                return load_quad(w.data + d * w.depth_stride,
                                 along ? w.depth_stride : w.line_stride,
                                 along ? p.depth - d : w.count);
            });
    }
    product.drain(&shared, tile.count, [&](const R *staged, int stride, int first, int end) {
        RowEpilogue<T, Activation<R>, Tile, Tile, fma_threads, false>{p,      tile,  list, staged,
                                                                      stride, first, end}
            .finish();
    });
}

/* Large tiles need enough rows to fill them, and enough of them to fill the device. */
bool takes_large_tiles(const Device &device, const moe_row_gemm_desc &desc)
{
    const int64_t rows = desc.map.rows;
    return width_of(desc) > 64 && rows > 64 * greater(desc.map.experts, 1) &&
           ceil_div(rows, 128) * column_tiles_of(desc, 128) >= device.multiprocessors;
}

template <typename T, int Tile>
moe_status run(moe_launch *launch, const moe_row_gemm_desc &desc)
{
    return Params<T>(launch, desc, Tile, Tile)
        .run(launch, desc, row_gemm_kernel<T, Tile>, fma_threads, 0);
}

bool accepts(const Device &, const moe_row_gemm_desc &desc, int64_t *scratch_bytes)
{
    *scratch_bytes = scale_parts_bytes(desc, 64);
    return tiles_accept(desc);
}

moe_status launch_tiles(moe_launch *launch, const moe_row_gemm_desc &desc)
{
    /* The order of d_scale's sum follows the tile's width. */
    const bool fixed =
        (desc.head.flags & MOE_BATCH_INVARIANT) && (desc.head.extras & MOE_EXTRA_GRADIENT);
    return with_type(desc.in.dtype, [&](auto type) {
        using T = decltype(type);
        if constexpr (sizeof(T) < 8) {
            if (!fixed && takes_large_tiles(device_of(launch), desc))
                return run<T, 128>(launch, desc);
        }
        return run<T, 64>(launch, desc);
    });
}

} // namespace

const RowGemmKernel *portable_row_gemm()
{
    static const RowGemmKernel kernel = {"portable/row_gemm", tier_portable, accepts, nullptr,
                                         launch_tiles};
    return &kernel;
}

} // namespace moe
