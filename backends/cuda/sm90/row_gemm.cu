/* The row GEMM for 16-bit types on wgmma: 128 of an expert's rows by 256 columns a tile, with the
 * gather, the bias and either epilogue fused. pipeline.h describes the block. */
#include "backends/cuda/sm90/kernels.h"
#include "backends/cuda/sm90/row_epilogue.h"
#include "backends/cuda/sm90/row_loader.h"
#include "backends/cuda/sm90/row_setup.h"
#include "backends/cuda/sm90/row_sums.h"

namespace moe::sm90
{
namespace
{

template <typename T, bool transposed, Epilogue kind>
__device__ inline void multiply_rows(const RowParams &p, int warp)
{
    char *staging = shared_state().staging[warp];
    Backlog<T, kind> backlog = {p, shared_address(staging)};
    Reader ring;
    float sums[tile_sums] = {};
    for (bool more = true; more;) {
        RowTile tile = ring.next_tile<RowTile>();
        more = tile.expert >= 0;
        const bool has_rows = tile.rows > warp / 4 * box;
        const bool biased = kind != Epilogue::gradient && (p.bias[0].data || p.bias[1].data);
        const int steps = more ? p.steps : 1;
        Pace pace(more ? p.spacing : 0, warp);
        const Work work = {has_rows ? p.columns.halves_in(tile.across) * (tile_width / 2) : 0,
                           steps, 0, pace.next_due(backlog, steps - biased)};
        Bias bias;
        multiply_tile<T, false, transposed, false>(sums, ring, warp / 4, work, [&](int step) {
            if (biased && has_rows && step == steps - 1)
                bias.fetch(p, tile);
            pace.catch_up(backlog, step);
            return pace.next_due(backlog, steps - biased);
        });

        tile = tile.of_warp(warp);
        if (tile.rows <= 0)
            continue;
        if (biased)
            bias.add(p, reinterpret_cast<float *>(staging), sums);
        if constexpr (kind == Epilogue::none || kind == Epilogue::wide)
            add_and_scale<T>(p, tile, sums);
        if constexpr (kind == Epilogue::wide)
            store_wide(p, tile, sums);
        else
            backlog.begin(tile, sums);
    }
}

/* The weight is `transposed` if it is contiguous along the product's columns. */
template <typename T, bool transposed, Epilogue kind>
__global__ void __launch_bounds__(block_threads, 1) row_kernel(const __grid_constant__ RowParams p)
{
    using Boxes = PlainBoxes<transposed>;
    if (threadIdx.x == 32)
        prefetch_map(p.weight[0]);
    enter_block(p.in.gathered);
    run_block([&](int warp) { load_rows<Boxes, Boxes>(p, warp); },
              [&](int warp) { multiply_rows<T, transposed, kind>(p, warp); });
}

bool accepts(const Device &, const moe_row_gemm_desc &desc, int64_t *scratch_bytes)
{
    *scratch_bytes = rows_scratch(desc);
    return desc.weight.dtype == desc.in.dtype && rows_accept(desc);
}

template <typename T, bool transposed>
RowKernel kernel_for(Epilogue kind)
{
    switch (kind) {
    case Epilogue::none:
        return row_kernel<T, transposed, Epilogue::none>;
    case Epilogue::wide:
        return row_kernel<T, transposed, Epilogue::wide>;
    case Epilogue::activation:
        return row_kernel<T, transposed, Epilogue::activation>;
    case Epilogue::gradient:
        return row_kernel<T, transposed, Epilogue::gradient>;
    }
    return nullptr;
}

moe_status launch_rows(moe_launch *launch, const moe_row_gemm_desc &desc)
{
    const Epilogue kind = epilogue_of(desc);
    return run_rows(launch, desc, with_16_bit_type(desc.in.dtype, [&](auto type) {
                        using T = decltype(type);
                        return is_transposed(desc) ? kernel_for<T, true>(kind)
                                                   : kernel_for<T, false>(kind);
                    }));
}

} // namespace

const RowGemmKernel row_gemm = {"sm90/row_gemm", port::tier_sm90, accepts, rows_fit, launch_rows};

} // namespace moe::sm90
