/* Both GEMMs for fp32, on the tiles of fp32_tile.h, with one block for each tile. */
#include "backends/cuda/sm90/fp32_tile.h"
#include "backends/cuda/sm90/kernels.h"
#include "backends/gpu/gemm/reduce_tile.h"
#include "backends/gpu/gemm/row_epilogue.h"
#include "backends/gpu/support/maths.h"

namespace moe::sm90
{
namespace
{

using namespace fp32_terms;

template <typename Gemm>
struct Params : Gemm {
    bool exact;
};

using Rows = RowGemm<float, Activation<float>>;
using List = RowList<float, tile>;

bool is_exact(const moe_desc &head)
{
    return !(head.flags & MOE_ALLOW_TF32);
}

/* The input's rows, or a weight stored [N,K]. */
struct LineSource {
    static constexpr bool along_depth = true;
    const float *at[passes];
    int depth_left;

    template <typename Line>
    __device__ LineSource(int depth, Line line) : depth_left(depth - Quad<true>::depth(0))
    {
#pragma unroll
        for (int pass = 0; pass < passes; pass++)
            at[pass] = line(Quad<true>::line(pass)) + Quad<true>::depth(0);
    }

    __device__ void next(float4 *quads)
    {
#pragma unroll
        for (int pass = 0; pass < passes; pass++) {
            quads[pass] = load_quad(at[pass], depth_left > 0);
            at[pass] += step_depth;
        }
        depth_left -= step_depth;
    }
};

/* A weight stored [K,N]. */
struct CrossSource {
    static constexpr bool along_depth = false;
    const float *at;
    int64_t stride;
    int depth_left;

    __device__ void next(float4 *quads)
    {
#pragma unroll
        for (int pass = 0; pass < passes; pass++, at += 4 * stride, depth_left -= 4)
            quads[pass] = load_quad(at, depth_left > 0);
    }
};

/* Lines past a tile's edge read one inside it, and their sums go unused. */
template <bool along_depth>
__global__ void __launch_bounds__(threads, 1) fp32_row_kernel(const Params<Rows> p)
{
    const auto product = Product<List>::start();
    List &list = product.shared.extra;
    port::enter_kernel();
    RowTile<tile, tile> own;
    if (!own.find(p, &list))
        return;
    const int steps = ceil_div(p.depth, step_depth);
    for (int segment = 0; product.warpgroup < 0 && segment < p.segments; segment++) {
        const LineSource in(p.depth, [&](int line) {
            return p.in[list.in[lesser(line, own.count - 1)]] + segment * p.depth;
        });
        const auto line = [&](int column) { return own.line_or_first(p, segment, column); };
        const int first = segment * steps;
        if constexpr (along_depth) {
            product.load(first, first + steps, in, LineSource(p.depth, line));
        } else {
            const int64_t stride = p.weights[0].stride[2];
            const int depth = Quad<false>::depth(0);
            product.load(
                first, first + steps, in,
                CrossSource{line(Quad<false>::line(0)) + depth * stride, stride, p.depth - depth});
        }
    }
    product.multiply<true, along_depth>(p.segments * steps, uniform(own.count), p.exact);
    RowEpilogue<float, Activation<float>, tile, tile, threads, true>{
        p, own, list, product.shared.staged, staged_stride, 0, own.count}
        .finish();
}

bool accepts_rows(const Device &, const moe_row_gemm_desc &desc, int64_t *scratch_bytes)
{
    const int inner = runs_along_depth(desc.weight) ? 2 : 1;
    const bool halved = is_paired(desc) || (desc.head.extras & MOE_EXTRA_ACTIVATION);
    const bool ungated = desc.head.extras & epilogue_extras && desc.act.gating == MOE_GATE_NONE;
    *scratch_bytes = scale_parts_bytes(desc, tile);
    return !ungated && desc.in.dtype == MOE_F32 && tiles_accept(desc) && joined_alike(desc) &&
           desc.weight.shape[2] % 4 == 0 && width_of(desc) % (chunk_size << halved) == 0 &&
           strides_in_packs(desc.weight, inner) && strides_in_packs(desc.weight2, inner) &&
           every_vector(desc, vectors_in_packs);
}

moe_status launch_rows(moe_launch *launch, const moe_row_gemm_desc &desc)
{
    return run_row_gemm(launch, desc,
                        runs_along_depth(desc.weight) ? fp32_row_kernel<true>
                                                      : fp32_row_kernel<false>,
                        Params<Rows>{{launch, desc, tile, tile}, is_exact(desc.head)}, threads,
                        sizeof(Shared<List>));
}

/* Either operand of the reduction. Each lane fetches the slot of one of a step's rows, a step
 * ahead.
 */
struct RowSource {
    static constexpr bool along_depth = false;
    const RowMap &map;
    const ReduceOperand<float> &operand;
    Span rows;
    int column;
    uint32_t slot = fetch_slot();

    __device__ uint32_t fetch_slot() const
    {
        const uint32_t row = lesser<uint32_t>(rows.begin + threadIdx.x % 32, map.rows - 1);
        return operand.at != MOE_AT_ROW && map.row_to_slot ? map.row_to_slot[row] : row;
    }

    __device__ void next(float4 *quads)
    {
        const uint32_t place = operand.divisor.divide(lesser<uint32_t>(slot, map.rows - 1));
        const int count = column < operand.width ? rows.size() : 0;
#pragma unroll
        for (int pass = 0; pass < passes; pass++) {
            const int depth = Quad<false>::depth(pass);
            quads[pass] =
                load_quad(operand.vectors[port::shuffle(place, depth)] + column, depth < count);
        }
        rows.begin += lesser(step_depth, rows.size());
        slot = fetch_slot();
    }
};

template <bool exact>
__global__ void __launch_bounds__(threads, 1) fp32_reduce_kernel(const ReduceGemm<float> p)
{
    const auto product = Product<char>::start();
    port::enter_kernel();
    const ReduceTile<tile> own(p);
    const int steps = uniform(ceil_div(own.rows.size(), step_depth));
    const int line = Quad<false>::line(0);
    if (product.warpgroup < 0)
        product.load(0, steps, RowSource{p.map, p.left, own.rows, own.top + line},
                     RowSource{p.map, p.right, own.rows, own.left + line});
    product.multiply<false, false>(steps, p.left.width - own.top, exact);
    own.store<threads>(p, product.shared.staged, staged_stride, 0, tile);
}

bool accepts_reductions(const Device &device, const moe_reduce_gemm_desc &desc,
                        int64_t *scratch_bytes)
{
    *scratch_bytes = splits_bytes(device, desc, tile);
    return desc.left.dtype == MOE_F32 && !(desc.head.extras & ~uint32_t(MOE_EXTRA_PLACES)) &&
           vectors_in_packs(desc.left) && vectors_in_packs(desc.right);
}

bool fits_reductions(const moe_reduce_gemm_desc &desc)
{
    return starts_on_pack(desc.left) && starts_on_pack(desc.right);
}

moe_status launch_reductions(moe_launch *launch, const moe_reduce_gemm_desc &desc)
{
    return run_reduce_gemm(launch, desc, tile,
                           is_exact(desc.head) ? fp32_reduce_kernel<true>
                                               : fp32_reduce_kernel<false>,
                           threads, sizeof(Shared<char>));
}

} // namespace

const RowGemmKernel fp32_row_gemm = {"sm90/fp32_row_gemm", port::tier_sm90, accepts_rows,
                                     operands_start_on_packs, launch_rows};
const ReduceGemmKernel fp32_reduce_gemm = {"sm90/fp32_reduce_gemm", port::tier_sm90,
                                           accepts_reductions, fits_reductions, launch_reductions};

} // namespace moe::sm90
