/* A grouped GEMM as CUTLASS reads it: one problem for each expert, in arrays on the device, and the
 * kernel that fills those arrays from a plan. So the host never learns an expert's row count.
 *
 * A problem is out [m,n] = factor * left [m,k] * right [k,n] + addend. */
#ifndef MOE_CUDA_GROUPED_PROBLEMS_H
#define MOE_CUDA_GROUPED_PROBLEMS_H

#include "backends/gpu/support/launch.h"
#include "backends/gpu/support/row_map.h"

namespace moe::grouped
{

/* Which index of each factor has a unit stride. That of `out` and the addend is always n. */
enum class Form {
    rows,            /* k and k: a weight stored [N,K] */
    rows_transposed, /* k and n: a weight stored [K,N] */
    reduction        /* m and n, and k counts an expert's rows */
};

struct Shape {
    int32_t m, n, k;
};

/* One operand of every problem. A stride leads from one line to the next, in elements. */
struct Matrices {
    void **start;
    int64_t *stride;
};

struct Problems {
    int count;
    Form form;
    moe_dtype dtype, out_dtype;
    Shape *shapes;
    Matrices left, right, addend, out; /* the addend's arrays are null if there is none */
    const float *factors;              /* optional */
    void *workspace;                   /* the GEMM's own, which need not be zeroed */
};

/* One operand on the host's side: an expert's matrix starts at its own number, its first row, or
 * both. */
struct Operand {
    char *data;
    int64_t expert_bytes, row_bytes;
    int64_t stride;

    Operand() = default;

    /* Of vectors at rows, or of [E,lines,elements]. The stride of a single line may be anything,
     * and the copy engine must not see it. */
    Operand(const moe_tensor &tensor) : data(data_of(tensor)), expert_bytes(0), row_bytes(0)
    {
        const int line = greater(tensor.rank - 2, 0);
        stride = tensor.shape[line] > 1 ? tensor.stride[line] : tensor.shape[line + 1];
        if (data)
            (tensor.rank == 3 ? expert_bytes : row_bytes) =
                tensor.stride[0] * size_of(tensor.dtype);
    }

    __device__ char *find(int expert, Span rows) const
    {
        return data + expert * expert_bytes + rows.begin * row_bytes;
    }

    __device__ void list(const Matrices &to, int expert, Span rows) const
    {
        to.start[expert] = find(expert, rows);
        to.stride[expert] = stride;
    }
};

struct ListParams {
    Problems problems;
    RowMap map;
    Shape shape; /* but for the side that counts rows */
    Operand left, right, addend, out;
    int packs_to_zero = 0;  /* in each line of `out`, if an expert has no rows */
    int64_t line_bytes = 0; /* from one such line to the next */
};

constexpr int list_threads = 256;

/* The blocks of one x serve one expert. If it has no rows, its m is 0, which makes no tiles, and
 * they zero a reduction's result: before 4.3, CUTLASS does not provide for k = 0. */
template <typename Gemm>
__global__ void __launch_bounds__(list_threads) list_kernel(const ListParams p)
{
    port::enter_kernel();
    const int expert = int(blockIdx.x);
    const Span rows = p.map.rows_of(expert);
    if (threadIdx.x == 0 && blockIdx.y == 0) {
        const Problems &to = p.problems;
        Shape shape = p.shape;
        (to.form == Form::reduction ? shape.k : shape.m) = rows.size();
        to.shapes[expert] = rows.size() > 0 ? shape : Shape{0, shape.n, greater(shape.k, 1)};
        p.left.list(to.left, expert, rows);
        p.right.list(to.right, expert, rows);
        p.out.list(to.out, expert, rows);
        if (to.addend.start)
            p.addend.list(to.addend, expert, rows);
    }
    if (rows.size() > 0 || p.packs_to_zero == 0)
        return;
    char *const first = p.out.find(expert, rows);
    for (int line = int(blockIdx.y); line < p.shape.m; line += int(gridDim.y)) {
        auto *packs = reinterpret_cast<Pack<float> *>(first + line * p.line_bytes);
        for (int i = int(threadIdx.x); i < p.packs_to_zero; i += list_threads)
            packs[i] = {};
    }
}

} // namespace moe::grouped
#endif
