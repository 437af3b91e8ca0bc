/* The reduce GEMM on matrix instructions: the tile loop of matrix_tile.h, with an expert's rows for
 * its depth. Both operands are gathered, and rows past the expert's last become zeros. */
#ifndef MOE_GPU_GEMM_MATRIX_REDUCE_GEMM_H
#define MOE_GPU_GEMM_MATRIX_REDUCE_GEMM_H

#include "backends/gpu/gemm/matrix_tile.h"
#include "backends/gpu/gemm/reduce_tile.h"

namespace moe
{

/* Each step's slots are looked up during the step before, as its copies would else wait on them. */
template <typename T, typename PanelLayout>
struct RowSource {
    using Layout = PanelLayout;
    const RowMap &map;
    const ReduceOperand<T> &operand;
    int column;    /* the thread's first */
    unsigned row;  /* the thread's first of the next step */
    int rows_left; /* from its first of this step on */
    const T *at[Layout::passes];
    unsigned slots[Layout::passes] = {}; /* of the next step, if the operand is gathered */

    __device__ RowSource(const RowMap &row_map, const ReduceOperand<T> &own, Span rows, int corner)
        : map(row_map), operand(own), column(corner + Layout::column(0)),
          row(rows.begin + Layout::row(0)), rows_left(rows.size() - Layout::row(0))
    {
        look_up();
        take_next();
    }

    __device__ const T *find(int pass, int span, bool *exists) const
    {
        const int ahead = span * Layout::across * 8;
        *exists = pass * Layout::down < rows_left && column + ahead < operand.width;
        return at[pass] + ahead;
    }

    __device__ void advance()
    {
        rows_left -= Layout::height;
        take_next();
    }

  private:
    __device__ bool is_gathered() const
    {
        return operand.at != MOE_AT_ROW && map.row_to_slot;
    }

    __device__ unsigned within_rows(unsigned index) const
    {
        return lesser<unsigned>(index, map.rows - 1);
    }

    __device__ void look_up()
    {
#pragma unroll
        for (int pass = 0; pass < Layout::passes; pass++)
            if (is_gathered())
                slots[pass] = map.row_to_slot[within_rows(row + pass * Layout::down)];
    }

    __device__ void take_next()
    {
#pragma unroll
        for (int pass = 0; pass < Layout::passes; pass++) {
            const unsigned slot = is_gathered() ? slots[pass] : row + pass * Layout::down;
            at[pass] = operand.vectors[operand.divisor.divide(within_rows(slot))] + column;
        }
        row += Layout::height;
        look_up();
    }
};

template <typename Matrix, typename Shape, typename T>
__global__ void __launch_bounds__((MatrixTile<Matrix, Shape, T>::threads))
    matrix_reduce_gemm_kernel(const ReduceGemm<T> p)
{
    if constexpr (Matrix::in_this_pass) {
        using Product = MatrixTile<Matrix, Shape, T>;
        using Left = RowSource<T, typename Product::template LeftPanel<false>>;
        using Right = RowSource<T, typename Product::template RightPanel<false>>;
        port::enter_kernel();
        const ReduceTile<Shape::rows, Shape::columns> tile(p);
        Product product;
        product.multiply(tile.rows.size(), Left(p.map, p.left, tile.rows, tile.top),
                         Right(p.map, p.right, tile.rows, tile.left));
        product.drain(lesser(Shape::rows, p.left.width - tile.top),
                      [&](const float *staged, int stride, int first, int end) {
                          tile.template store<Product::threads>(p, staged, stride, first, end);
                      });
    }
}

template <typename Matrix, typename Shape>
struct MatrixReduceGemm {
    static constexpr ReduceGemmKernel entry(const char *name, int tier)
    {
        return {name, tier, accepts, fits, launch};
    }

    /* For a Shape that is short one way. */
    static constexpr ReduceGemmKernel narrow_entry(const char *name, int tier)
    {
        return {name, tier, accepts_narrow, fits, launch};
    }

  private:
    static constexpr int threads = MatrixTile<Matrix, Shape, f16>::threads;
    static constexpr int shared_bytes = MatrixTile<Matrix, Shape, f16>::shared_bytes;

    static bool accepts(const Device &device, const moe_reduce_gemm_desc &desc,
                        int64_t *scratch_bytes)
    {
        *scratch_bytes = splits_bytes(device, desc, {Shape::rows, Shape::columns});
        return !(desc.head.extras & ~reduce_extras) && size_of(desc.left.dtype) == 2 &&
               vectors_in_packs(desc.left) && vectors_in_packs(desc.right) &&
               shared_bytes <= device.shared_limit;
    }

    static bool accepts_narrow(const Device &device, const moe_reduce_gemm_desc &desc,
                               int64_t *scratch_bytes)
    {
        const int short_side = (Shape::rows < Shape::columns) != is_transposed(desc) ? 1 : 2;
        return is_narrow(desc.map, desc.out.shape[short_side], desc.out.shape[3 - short_side]) &&
               accepts(device, desc, scratch_bytes);
    }

    static bool fits(const moe_reduce_gemm_desc &desc)
    {
        return starts_on_pack(desc.left) && starts_on_pack(desc.right);
    }

    static moe_status launch(moe_launch *call, const moe_reduce_gemm_desc &desc)
    {
        return with_16_bit_type(desc.left.dtype, [&](auto type) {
            return run_reduce_gemm(call, desc, {Shape::rows, Shape::columns},
                                   matrix_reduce_gemm_kernel<Matrix, Shape, decltype(type)>,
                                   threads, shared_bytes);
        });
    }
};

} // namespace moe
#endif
