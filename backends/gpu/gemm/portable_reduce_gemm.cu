/* The portable reduce GEMM: any type, stride and address, on the tiles of fma_tile.h. The depth is
 * an expert's rows, so both operands are fetched across their lines. */
#include "backends/gpu/gemm/fma_tile.h"
#include "backends/gpu/gemm/reduce_tile.h"

namespace moe
{
namespace
{

/* Either operand, for FmaTile. */
template <typename T>
struct Operand {
    const RowMap &map;
    const ReduceOperand<T> &operand;
    Span rows;
    int corner; /* the tile's first column in it */
    QuadPlace place = {false};

    __device__ const T *vector(int first) const
    {
        const int row = rows.begin + first + place.depth();
        return operand
            .vectors[operand.divisor.divide(operand.at == MOE_AT_ROW ? row : map.slot_of(row))];
    }

    template <int Parts>
    __device__ void whole(int first, Quad<T> (&quads)[Parts]) const
    {
        const T *data = vector(first);
#pragma unroll
        for (int part = 0; part < Parts; part++)
            quads[part] =
                load_quad(data + lesser(corner + part * 64 + place.line(), operand.width - 4));
    }

    __device__ Quad<T> any(int part, int first) const
    {
        const int column = corner + part * 64 + place.line();
        if (place.depth() >= rows.size() - first)
            return {};
        return load_quad(vector(first) + column, 1, operand.width - column);
    }
};

template <typename T, int Tile>
__global__ void __launch_bounds__(fma_threads, port::gemm_blocks)
    reduce_gemm_kernel(const ReduceGemm<T> p)
{
    using Product = FmaTile<T, Tile>;
    __shared__ typename Product::Shared shared;
    port::enter_kernel();
    const ReduceTile<Tile> tile(p);
    Product product;
    constexpr int run_depth = is_same<T, float> ? 2 * MOE_RUN_TERMS : 4096;
    product.template multiply<run_depth>(&shared, tile.rows.size(), p.packed,
                                         Operand<T>{p.map, p.left, tile.rows, tile.top},
                                         Operand<T>{p.map, p.right, tile.rows, tile.left});
    product.drain(&shared, lesser(Tile, p.left.width - tile.top),
                  [&](const Real<T> *staged, int stride, int first, int end) {
                      tile.template store<fma_threads>(p, staged, stride, first, end);
                  });
}

int tile_of(const moe_reduce_gemm_desc &desc)
{
    return desc.left.dtype != MOE_F64 && lesser(desc.out.shape[1], desc.out.shape[2]) > 64 ? 128
                                                                                           : 64;
}

bool accepts(const Device &device, const moe_reduce_gemm_desc &desc, int64_t *scratch_bytes)
{
    *scratch_bytes = splits_bytes(device, desc, tile_of(desc));
    return !(desc.head.extras & ~reduce_extras);
}

moe_status launch_tiles(moe_launch *launch, const moe_reduce_gemm_desc &desc)
{
    return with_type(desc.left.dtype, [&](auto type) {
        using T = decltype(type);
        if constexpr (sizeof(T) < 8) {
            if (tile_of(desc) == 128)
                return run_reduce_gemm(launch, desc, 128, reduce_gemm_kernel<T, 128>, fma_threads,
                                       0);
        }
        return run_reduce_gemm(launch, desc, 64, reduce_gemm_kernel<T, 64>, fma_threads, 0);
    });
}

} // namespace

const ReduceGemmKernel *portable_reduce_gemm()
{
    static const ReduceGemmKernel kernel = {"portable/reduce_gemm", tier_portable, accepts, nullptr,
                                            launch_tiles};
    return &kernel;
}

} // namespace moe
