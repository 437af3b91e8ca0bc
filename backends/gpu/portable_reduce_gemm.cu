/* The portable reduce GEMM: any type, stride and address, on the tiles of fma_tile.h. The depth is
 * an expert's rows, so both operands are fetched across their lines. */
#include "backends/gpu/fma_tile.h"
#include "backends/gpu/reduce_tile.h"

namespace moe
{
namespace
{

template <typename T, int Tile>
__global__ void __launch_bounds__(fma_threads, 2) reduce_gemm_kernel(const ReduceGemm<T> p)
{
    using Product = FmaTile<T, Tile>;
    __shared__ typename Product::Shared shared;
    port::enter_kernel();
    const ReduceTile<Tile> tile(p);
    const QuadPlace place = {false};
    const auto fetch = [&](const ReduceOperand<T> &operand, int corner, int first) {
        const int column = corner + place.line();
        if (place.depth() >= tile.rows.size() - first)
            return Quad<T>{};
        const int at = p.map.place(operand.at, tile.rows.begin + first + place.depth());
        return load_quad(operand.vectors[at] + column, 1, operand.width - column);
    };

    Product product;
    product.multiply(
        &shared, tile.rows.size(), place,
        [&](int part, int first) { return fetch(p.left, tile.top + part * 64, first); }, place,
        [&](int part, int first) { return fetch(p.right, tile.left + part * 64, first); });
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
    return !(desc.head.extras & ~uint32_t(MOE_EXTRA_PLACES));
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
