/* The row GEMM on matrix instructions: the tile loop of matrix_tile.h between a gather of the
 * input's rows and the epilogues of row_epilogue.h. It fuses the gate of gate.h and no other.
 *
 * With a Shape of few rows and deep stages, it is also the decoding kernel. There a block streams
 * its columns of one expert's weights once, for all the tokens that chose that expert. */
#ifndef MOE_GPU_GEMM_MATRIX_ROW_GEMM_H
#define MOE_GPU_GEMM_MATRIX_ROW_GEMM_H

#include "backends/gpu/gemm/gate.h"
#include "backends/gpu/gemm/matrix_tile.h"
#include "backends/gpu/gemm/row_epilogue.h"

namespace moe
{

/* A Source whose lines run along the depth: the input, or a weight stored [N,K]. Sources step their
 * pointers along because ptxas, short of registers, would else work each one out again every step.
 */
template <typename T, typename PanelLayout>
struct LineSource {
    using Layout = PanelLayout;
    const T *at[Layout::passes];
    int lines_left; /* from the thread's first on */
    int depth_left; /* likewise */

    __device__ const T *find(int pass, int span, bool *exists) const
    {
        const int ahead = span * Layout::across * 8;
        *exists = pass * Layout::down < lines_left && ahead < depth_left;
        return at[pass] + ahead;
    }

    __device__ void advance()
    {
        depth_left -= Layout::width;
#pragma unroll
        for (const T *&pointer : at)
            pointer += Layout::width;
    }
};

/* A weight stored [K,N]. */
template <typename T, typename PanelLayout>
struct CrossSource {
    using Layout = PanelLayout;
    const T *at[Layout::spans];
    int64_t stride;
    int depth_left;

    __device__ const T *find(int pass, int span, bool *exists) const
    {
        *exists = pass * Layout::down < depth_left;
        return at[span] + pass * Layout::down * stride;
    }

    __device__ void advance()
    {
        depth_left -= Layout::height;
#pragma unroll
        for (const T *&pointer : at)
            pointer += Layout::height * stride;
    }
};

/* Columns past the output's edge read the tile's first, and their sums go unused. */
template <typename Layout, typename T, typename Tile>
__device__ inline auto weight_source(const RowGemm<T, Gate> &p, const Tile &tile, int segment,
                                     int depth)
{
    if constexpr (Layout::along_depth) {
        LineSource<T, Layout> source = {{}, Layout::height, depth - Layout::column(0)};
#pragma unroll
        for (int pass = 0; pass < Layout::passes; pass++)
            source.at[pass] = tile.line_or_first(p, segment, Layout::row(pass)) + Layout::column(0);
        return source;
    } else {
        CrossSource<T, Layout> source = {
            {}, segment ? p.weights[1].stride[2] : p.weights[0].stride[2], depth - Layout::row(0)};
#pragma unroll
        for (int span = 0; span < Layout::spans; span++)
            source.at[span] = tile.line_or_first(p, segment, Layout::column(span)) +
                              Layout::row(0) * source.stride;
        return source;
    }
}

template <typename Matrix, typename Shape, typename T, bool AlongDepth>
__global__ void __launch_bounds__((MatrixTile<Matrix, Shape, T>::threads))
    matrix_row_gemm_kernel(const RowGemm<T, Gate> p)
{
    if constexpr (Matrix::in_this_pass) {
        using Product = MatrixTile<Matrix, Shape, T>;
        using InLayout = typename Product::template LeftPanel<true>;
        using WeightLayout = typename Product::template RightPanel<AlongDepth>;
        __shared__ RowList<float, Shape::rows> list;
        port::enter_kernel();
        RowTile<Shape::rows, Shape::columns> tile;
        if (!tile.find(p, &list))
            return;

        Product product;
#pragma unroll 1
        for (int segment = 0; segment < p.segments + (p.rank > 0); segment++) {
            const bool is_adapter = segment == p.segments;
            const int depth = is_adapter ? p.rank : p.depth;
            LineSource<T, InLayout> in = {
                {}, tile.count - InLayout::row(0), depth - InLayout::column(0)};
#pragma unroll
            for (int pass = 0; pass < InLayout::passes; pass++) {
                const int i = lesser(InLayout::row(pass), tile.count - 1);
                in.at[pass] =
                    (is_adapter ? p.low_in[list.row[i]] : p.in[list.in[i]] + segment * p.depth) +
                    InLayout::column(0);
            }
            const auto weights = weight_source<WeightLayout>(p, tile, segment, depth);
            if (Product::can_halve && tile.count <= Shape::rows / 2)
                product.template multiply<ceil_div(Product::down, 2)>(depth, in, weights);
            else
                product.multiply(depth, in, weights);
        }
        product.drain(tile.count, [&](const float *staged, int stride, int first, int end) {
            RowEpilogue<T, Gate, Shape::rows, Shape::columns, Product::threads, true>{
                p, tile, list, staged, stride, first, end}
                .finish();
        });
    }
}

/* Whether a RowEpilogue with a Gate and whole packs will do. */
inline bool has_packed_gate_epilogue(const moe_row_gemm_desc &desc)
{
    const bool fused = desc.head.extras & epilogue_extras;
    const bool halved = is_paired(desc) || (desc.head.extras & MOE_EXTRA_ACTIVATION);
    return (!fused || Gate::covers(desc.act)) &&
           width_of(desc) % (halved ? 2 * chunk_size : chunk_size) == 0 &&
           every_vector(desc, vectors_in_packs);
}

template <typename Matrix, typename Shape>
struct MatrixRowGemm {
    static constexpr RowGemmKernel entry(const char *name, int tier)
    {
        return {name, tier, accepts, operands_start_on_packs, launch};
    }

    static constexpr RowGemmKernel gemv_entry(const char *name, int tier)
    {
        return {name, tier, accepts_few, operands_start_on_packs, launch};
    }

    static constexpr RowGemmKernel narrow_entry(const char *name, int tier)
    {
        return {name, tier, accepts_narrow, operands_start_on_packs, launch};
    }

  private:
    static constexpr int threads = MatrixTile<Matrix, Shape, f16>::threads;
    static constexpr int shared_bytes = MatrixTile<Matrix, Shape, f16>::shared_bytes;

    static bool can_run(const Device &device, const moe_row_gemm_desc &desc)
    {
        const int inner = runs_along_depth(desc.weight) ? 2 : 1;
        return size_of(desc.in.dtype) == 2 && tiles_accept(without_adapter(desc)) &&
               adapter_in_packs(desc, inner) && joined_alike(desc) &&
               has_packed_gate_epilogue(desc) && desc.weight.shape[2] % chunk_size == 0 &&
               strides_in_packs(desc.weight, inner) && strides_in_packs(desc.weight2, inner) &&
               shared_bytes + int(sizeof(RowList<float, Shape::rows>)) <= device.shared_limit;
    }

    static bool accepts(const Device &device, const moe_row_gemm_desc &desc, int64_t *scratch_bytes)
    {
        *scratch_bytes = scale_parts_bytes(desc, Shape::columns);
        return !(desc.head.extras & MOE_EXTRA_IDS) && can_run(device, desc);
    }

    /* For the decoding Shape: few enough rows that nearly every expert's fit one tile. A token's
     * bits would then depend on its batch, by which kernel ran. */
    static bool accepts_few(const Device &device, const moe_row_gemm_desc &desc, int64_t *)
    {
        const int64_t few =
            desc.map.experts > 1 ? desc.map.experts * (Shape::rows / 2) : Shape::rows;
        return !(desc.head.flags & MOE_BATCH_INVARIANT) &&
               !(desc.head.extras & MOE_EXTRA_GRADIENT) && desc.map.rows <= few &&
               can_run(device, desc);
    }

    static bool accepts_narrow(const Device &device, const moe_row_gemm_desc &desc,
                               int64_t *scratch_bytes)
    {
        return is_narrow(desc.map, width_of(desc), depth_of(desc)) &&
               !(desc.head.extras & epilogue_extras) && accepts(device, desc, scratch_bytes);
    }

    static moe_status launch(moe_launch *call, const moe_row_gemm_desc &desc)
    {
        return with_16_bit_type(desc.in.dtype, [&](auto type) {
            using T = decltype(type);
            return run_row_gemm(
                call, desc,
                runs_along_depth(desc.weight) ? matrix_row_gemm_kernel<Matrix, Shape, T, true>
                                              : matrix_row_gemm_kernel<Matrix, Shape, T, false>,
                RowGemm<T, Gate>(call, desc, Shape::rows, Shape::columns), threads, shared_bytes);
        });
    }
};

} // namespace moe
#endif
