/* The portable row GEMM: any type, stride and address, every extra, on the tiles of fma_tile.h. It
 * is also where a matrix tier's descriptors go when their addresses are awkward. */
#include "backends/gpu/gemm/fma_tile.h"
#include "backends/gpu/gemm/row_epilogue.h"
#include "backends/gpu/support/maths.h"

namespace moe
{
namespace
{

template <typename T>
struct Params : RowGemm<T, Activation<Real<T>>> {
    bool quads; /* see FmaTile::multiply */
};

/* The two operands, for FmaTile. Lines past a tile's edge read its first line instead. */
template <typename T, int Tile>
struct Inputs {
    QuadPlace place = {true};
    const T *rows[Tile / 64];
    int depth;

    __device__ Inputs(const Params<T> &p, const int *places, int count, int segment)
        : depth(p.depth)
    {
#pragma unroll
        for (int part = 0; part < Tile / 64; part++) {
            const int i = part * 64 + place.line();
            rows[part] = p.in[places[i < count ? i : 0]] + segment * depth + place.depth();
        }
    }

    __device__ void whole(int first, Quad<T> *quads) const
    {
#pragma unroll
        for (int part = 0; part < Tile / 64; part++)
            quads[part] = load_quad(rows[part] + first);
    }

    __device__ Quad<T> any(int part, int first) const
    {
        return load_quad((part ? rows[Tile / 64 - 1] : rows[0]) + first, 1,
                         depth - first - place.depth());
    }
};

template <typename T, int Tile>
struct Weights {
    const Params<T> &p;
    const RowTile<Tile, Tile> &tile;
    int segment;
    QuadPlace place;
    const T *starts[Tile / 64];
    int64_t depth_stride; /* in quads, two weights joined along N have the same */

    __device__ Weights(const Params<T> &params, const RowTile<Tile, Tile> &own_tile,
                       int own_segment)
        : p(params), tile(own_tile),
          segment(own_segment), place{segment ? p.along_depth[1] : p.along_depth[0]},
          depth_stride(segment ? p.weights[1].stride[2] : p.weights[0].stride[2])
    {
#pragma unroll
        for (int part = 0; part < Tile / 64; part++)
            starts[part] = tile.line_or_first(p, segment, part * 64 + place.line()) +
                           place.depth() * depth_stride;
    }

    __device__ void whole(int first, Quad<T> *quads) const
    {
#pragma unroll
        for (int part = 0; part < Tile / 64; part++)
            quads[part] = load_quad(starts[part] + first * depth_stride);
    }

    __device__ Quad<T> any(int part, int first) const
    {
        const WeightLines<T> lines = tile.lines(p, segment, part * 64 + place.line());
        const int d = first + place.depth();
        const T *data = lines.data + d * lines.depth_stride;
        if (place.along_depth)
            return load_quad(data, lines.depth_stride, lines.count > 0 ? p.depth - d : 0);
        return load_quad(data, lines.line_stride, d < p.depth ? lines.count : 0);
    }
};

template <typename T, int Tile>
__global__ void __launch_bounds__(fma_threads, port::gemm_blocks) row_gemm_kernel(const Params<T> p)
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
    for (int segment = 0; segment < p.segments; segment++)
        product.multiply(&shared, p.depth, p.quads,
                         Inputs<T, Tile>(p, list.in, tile.count, segment),
                         Weights<T, Tile>(p, tile, segment));
    product.drain(&shared, tile.count, [&](R *staged, int stride, int first, int end) {
        if constexpr (sizeof(T) == 2)
            add_adapter(p, tile, list, staged, stride, first, end);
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

bool reads_quads(const moe_row_gemm_desc &desc)
{
    const int inner = runs_along_depth(desc.weight) ? 2 : 1;
    return in_quads(desc.in, 1) && in_quads(desc.weight, inner) && in_quads(desc.weight2, inner) &&
           joined_alike(desc) &&
           (desc.head.extras & MOE_EXTRA_JOIN_IN ? depth_of(desc) % 8 : 0) == 0 &&
           (inner == 2 || !is_paired(desc) || width_of(desc) % 8 == 0);
}

template <typename T, int Tile>
moe_status run(moe_launch *launch, const moe_row_gemm_desc &desc)
{
    const Params<T> params = {{launch, desc, Tile, Tile}, reads_quads(desc)};
    return run_row_gemm(launch, desc, row_gemm_kernel<T, Tile>, params, fma_threads, 0);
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
