/* The table entries of a tier whose products are a library's grouped GEMM. That reads whole
 * matrices with the copy engine, so a gathered operand is first copied to the scratch, a bias is
 * first written to the output, and core runs the epilogues as kernels of their own.
 *
 * A Gemm has `tier`, `workspace_bytes(device)` and `run(launch, problems, blocks)`. Its blocks are
 * persistent, and may work in pairs. */
#ifndef MOE_CUDA_GROUPED_TIER_H
#define MOE_CUDA_GROUPED_TIER_H

#include "backends/cuda/grouped/problems.h"
#include "backends/gpu/gemm/reduce_tile.h"
#include "backends/gpu/gemm/row_tile.h"
#include "backends/gpu/rows/segments.h"
#include "backends/gpu/slots.h"

namespace moe::grouped
{

constexpr int tile_side = 256;
constexpr int narrowest = 64; /* an adapter's GEMM would cost less than its gathered copy */
constexpr int few_rows = 16;  /* of an expert, on average */

/* Whether the copy engine takes these lines. */
inline bool has_lines(const moe_tensor &tensor)
{
    constexpr int64_t longest = 1 << 30, longest_stride = int64_t(1) << 37;
    if (!present(tensor))
        return true;
    const int line = tensor.rank - 2;
    const int64_t length = tensor.shape[line + 1], stride = tensor.stride[line];
    return vectors_in_packs(tensor) && length >= narrowest && length < longest &&
           tensor.shape[line] < longest &&
           (tensor.shape[line] == 1 || (stride >= length && stride < longest_stride));
}

/* Hands out a launch's scratch, or with none counts what would be handed out. */
struct Scratch {
    moe_buffer whole = {};
    int64_t used = 0;

    moe_tensor take(moe_dtype dtype, int64_t lines, int64_t length)
    {
        moe_tensor tensor = moe_tensor_2d(whole.memory, dtype, lines, length);
        tensor.offset = whole.offset + used;
        used +=
            ceil_div(lines * length * size_of(dtype), MOE_BUFFER_ALIGNMENT) * MOE_BUFFER_ALIGNMENT;
        return tensor;
    }

    /* Where the vectors will lie at their rows. */
    moe_tensor rows_for(const moe_row_map &map, const moe_tensor &vectors, moe_place at)
    {
        return at == MOE_AT_ROW ? vectors : take(vectors.dtype, map.rows, vectors.shape[1]);
    }
};

struct BiasParams {
    Segments segments;
    RowMap map;
    Floats bias, out;
};

/* Gives each row its expert's bias. A warp takes one segment of one row. */
template <typename Gemm>
__global__ void __launch_bounds__(Segments::threads) bias_kernel(const BiasParams p)
{
    int column;
    const int64_t row = p.segments.locate(&column);
    const int count = p.segments.width - column;
    port::enter_kernel();
    if (count > 0 && p.map.all_rows().holds(row))
        store_chunk(p.out, row, column, count,
                    load_chunk<float>(p.bias, p.map.expert_of(int(row)), column, count));
}

template <typename Gemm>
struct Tier {
    static bool accepts(const Device &device, const moe_row_gemm_desc &desc, int64_t *scratch_bytes)
    {
        constexpr uint32_t extras =
            MOE_EXTRA_PLACES | MOE_EXTRA_BIAS | MOE_EXTRA_ADDEND | MOE_EXTRA_JOIN_OUT;
        /* The output holds a bias exactly only in its own type, and with nothing added. */
        const auto holds = [&](const moe_tensor &bias) {
            return !present(bias) || (bias.dtype == desc.out.dtype && !present(desc.addend));
        };
        /* Small batches go to other kernels, so here a token's bits would depend on its batch. */
        if (desc.head.flags & MOE_BATCH_INVARIANT)
            return false;
        if (!leads(device) || desc.head.extras & ~extras || desc.out_at != MOE_AT_ROW ||
            size_of(desc.in.dtype) != 2 || desc.weight.dtype != desc.in.dtype ||
            desc.out.dtype != desc.in.dtype || !holds(desc.bias) || !holds(desc.bias2) ||
            !has_many_rows(desc.map) || !every_vector(desc, has_lines) ||
            !has_lines(as_stored(desc.weight)) || !has_lines(as_stored(desc.weight2)) ||
            desc.weight.shape[1] % 8 != 0)
            return false;
        Scratch scratch;
        Lists(device, desc.map, &scratch);
        scratch.rows_for(desc.map, desc.in, desc.in_at);
        *scratch_bytes = scratch.used;
        return true;
    }

    static moe_status launch(moe_launch *call, const moe_row_gemm_desc &desc)
    {
        Scratch scratch = {call->scratch};
        const Lists lists(device_of(call), desc.map, &scratch);
        const moe_tensor in = scratch.rows_for(desc.map, desc.in, desc.in_at);
        moe_status status = bring_to_rows(call, desc.map, desc.in, desc.in_at, in);
        const int64_t width = desc.weight.shape[1];
        for (int part = 0; part * width < width_of(desc) && status == MOE_OK; part++) {
            const moe_tensor &weight = part ? desc.weight2 : desc.weight;
            const moe_tensor &bias = part ? desc.bias2 : desc.bias;
            const moe_tensor out = columns_of(desc.out, part * width, width);
            if (present(bias)) {
                const Segments segments(device_of(call), desc.map.rows, width);
                status = enqueue(call, bias_kernel<Gemm>, segments.grid(device_of(call)),
                                 BiasParams{segments, desc.map, bias, out});
            }
            const Form form = runs_along_depth(weight) ? Form::rows : Form::rows_transposed;
            const moe_tensor addend =
                present(bias) ? out : columns_of(desc.addend, part * width, width);
            if (status == MOE_OK)
                status = multiply(call, {lists.problems(form, in, addend, out),
                                         desc.map,
                                         {0, int(width), int(weight.shape[2])},
                                         in,
                                         as_stored(weight),
                                         addend,
                                         out});
        }
        return status;
    }

    /* One dense matrix with few tiles, such as a router's, is left to a kernel that splits rows. */
    static bool accepts(const Device &device, const moe_reduce_gemm_desc &desc,
                        int64_t *scratch_bytes)
    {
        if (!leads(device) || desc.head.extras & ~reduce_extras || size_of(desc.left.dtype) != 2 ||
            (desc.out.dtype != desc.left.dtype && desc.out.dtype != MOE_F32) ||
            !has_many_rows(desc.map) || !has_lines(desc.left) || !has_lines(desc.right) ||
            !has_lines(result_of(desc)) ||
            (desc.map.experts == 1 && 4 * tiles_of(desc, tile_side) < device.multiprocessors))
            return false;
        Scratch scratch;
        Lists(device, desc.map, &scratch);
        scratch.rows_for(desc.map, desc.left, desc.left_at);
        scratch.rows_for(desc.map, desc.right, desc.right_at);
        *scratch_bytes = scratch.used;
        return true;
    }

    static bool fits(const moe_reduce_gemm_desc &desc)
    {
        return starts_on_pack(desc.left) && starts_on_pack(desc.right) && starts_on_pack(desc.out);
    }

    static moe_status launch(moe_launch *call, const moe_reduce_gemm_desc &desc)
    {
        Scratch scratch = {call->scratch};
        const Lists lists(device_of(call), desc.map, &scratch);
        const moe_tensor left = scratch.rows_for(desc.map, desc.left, desc.left_at);
        const moe_tensor right = scratch.rows_for(desc.map, desc.right, desc.right_at);
        moe_status status = bring_to_rows(call, desc.map, desc.left, desc.left_at, left);
        if (status == MOE_OK)
            status = bring_to_rows(call, desc.map, desc.right, desc.right_at, right);
        const moe_tensor out = result_of(desc), addend = desc.accumulate ? out : moe_tensor{};
        const int size = size_of(out.dtype);
        ListParams params = {lists.problems(Form::reduction, left, addend, out),
                             desc.map,
                             {int(out.shape[1]), int(out.shape[2]), 0},
                             is_transposed(desc) ? right : left,
                             is_transposed(desc) ? left : right,
                             addend,
                             out,
                             desc.accumulate ? 0 : int(out.shape[2] * size / 16),
                             out.stride[1] * size};
        params.problems.factors = data_of<float>(desc.factors);
        return status == MOE_OK ? multiply(call, params) : status;
    }

  private:
    /* The problems' arrays and the GEMM's workspace. */
    struct Lists {
        moe_tensor shapes, starts, strides, workspace;

        Lists(const Device &device, const moe_row_map &map, Scratch *scratch)
            : shapes(scratch->take(MOE_I32, map.experts, 3)),
              starts(scratch->take(MOE_I64, 4, map.experts)),
              strides(scratch->take(MOE_I64, 4, map.experts)),
              workspace(scratch->take(MOE_U8, 1, Gemm::workspace_bytes(device)))
        {
        }

        Problems problems(Form form, const moe_tensor &left, const moe_tensor &addend,
                          const moe_tensor &out) const
        {
            const int64_t count = shapes.shape[0];
            const auto operand = [&](int i) {
                return Matrices{data_of<void *>(starts) + i * count,
                                data_of<int64_t>(strides) + i * count};
            };
            return {int(count),
                    form,
                    left.dtype,
                    out.dtype,
                    data_of<Shape>(shapes),
                    operand(0),
                    operand(1),
                    present(addend) ? operand(2) : Matrices{},
                    operand(3),
                    nullptr,
                    data_of(workspace)};
        }
    };

    /* Only the best tier is checked as the device opens. So on an H100 this runs on request. */
    static bool leads(const Device &device)
    {
        return best_tier(device) == Gemm::tier;
    }

    static bool has_many_rows(const moe_row_map &map)
    {
        return map.rows > greater<int64_t>(int64_t(map.experts) * few_rows, narrowest);
    }

    /* These two have their contiguous dimension last. */
    static moe_tensor as_stored(const moe_tensor &weight)
    {
        return runs_along_depth(weight) ? weight : moe_tensor_transpose(weight);
    }

    static moe_tensor result_of(const moe_reduce_gemm_desc &desc)
    {
        return is_transposed(desc) ? moe_tensor_transpose(desc.out) : desc.out;
    }

    static moe_tensor columns_of(moe_tensor vectors, int64_t first, int64_t count)
    {
        vectors.shape[1] = count;
        vectors.offset += first * size_of(vectors.dtype);
        return vectors;
    }

    static moe_status bring_to_rows(moe_launch *call, const moe_row_map &map,
                                    const moe_tensor &vectors, moe_place at, const moe_tensor &rows)
    {
        moe_gather_desc desc = {};
        desc.map = map;
        desc.in_at = at;
        desc.in = vectors;
        desc.out = rows;
        return at == MOE_AT_ROW ? MOE_OK : gather(call, desc);
    }

    static moe_status multiply(moe_launch *call, const ListParams &params)
    {
        constexpr int packs_a_block = 32 * list_threads, most_sharers = 64;
        const int64_t packs = int64_t(params.shape.m) * params.packs_to_zero;
        const int sharers = int(clamp<int64_t>(packs / packs_a_block, 1, most_sharers));
        const moe_status status = enqueue(
            call, list_kernel<Gemm>, {params.problems.count, list_threads, 0, sharers}, params);
        const int pairs = persistent_clusters(call, 2);
        return status == MOE_OK ? Gemm::run(call, params.problems, 2 * pairs) : status;
    }
};

} // namespace moe::grouped
#endif
