/* The row GEMM in FP8 arithmetic. A box of 64 by 128 codes has the bytes of a 16-bit one, so the
 * tiles and the loader are row_gemm.cu's, which is shown pairs of codes as its elements. A step is
 * then one run of the depth, and comes with a scale for each row and each box of weights.
 *
 * Each half of a step's product is made apart, and then added to the sums with its scales.
 * Meanwhile the other warpgroup has the tensor cores. That takes the registers in which a finished
 * tile would wait, so its epilogue runs at once. Under the activation, a tile's row is one run of
 * the result.
 *
 * MXFP4 weights are first converted to FP8, a few experts at a time: see mxfp4.h. */
#include <initializer_list>

#include "backends/cuda/sm90/fp8/mxfp4.h"
#include "backends/cuda/sm90/fp8/runs.h"
#include "backends/cuda/sm90/kernels.h"
#include "backends/cuda/sm90/row_epilogue.h"
#include "backends/cuda/sm90/row_loader.h"
#include "backends/cuda/sm90/row_setup.h"
#include "backends/cuda/sm90/row_sums.h"

namespace moe::sm90
{
namespace
{

static_assert(MOE_FP8_RUN == line_bytes && MOE_FP8_RUN == tile_width / 2);

/* For load_rows. Each thread sends for a row's scale, and each warp for its box's. */
struct ScaledBoxes : PlainBoxes<false> {
    static constexpr bool copies_scales = true;
    const RowParams &p;
    const float *of_box;
    const bool has_row;

    __device__ ScaledBoxes(const RowParams &params, const RowTile &tile, int warp)
        : PlainBoxes(params, tile, warp), p(params), has_row(FoundTile::own_line() < tile.rows)
    {
        const Scales &scales = p.scales[p.columns.run_of(warp)];
        const int column = lesser(p.columns.start_of(tile.across, warp), p.columns.width - 1);
        of_box = static_cast<const float *>(scales.data) + tile.expert * scales.stride[0] +
                 p.block_out.divide(scales.first_output + column) * scales.stride[1];
    }

    __device__ void copy_scales(const Ring &ring, uint32_t slot, int step) const
    {
        auto &to = shared_state().scales[ring.stage()];
        if (has_row)
            copy_word(shared_address(to.of_rows + FoundTile::own_line()),
                      p.in_scales + (uint64_t(p.in.place_of(slot)) * p.steps + step));
        if (threadIdx.x % 32 == 0)
            copy_word(shared_address(to.of_boxes + threadIdx.x / 32),
                      of_box + p.block_in.divide(step * MOE_FP8_RUN) * p.scales[0].stride[2]);
    }
};

template <int halves>
__device__ inline void multiply_runs(float (&sums)[tile_sums], Reader &ring, int warp, int steps)
{
    constexpr int half_sums = tile_sums / 2;
    float part[half_sums];
#pragma unroll 1
    for (int step = 0; step < steps; step++) {
        ring.wait_until_full();
        const uint64_t a = describe<false>(ring.a() + warp / 4 * box_bytes, 0);
        const uint64_t b = describe<false>(ring.b(), 0);
        const auto &scales = shared_state().scales[ring.stage()];
        const float *of_rows = scales.of_rows + warp * warp_rows + threadIdx.x % 32 / 4;
#pragma unroll
        for (int half = 0; half < halves; half++) {
            begin_products();
#pragma unroll
            for (int i = 0; i < step_parts; i++)
                start_fp8_product(part, further<false>(a, 0, i),
                                  further<false>(b, 2 * half * box_bytes, i), i > 0);
            commit_products();
            float factors[2][2]; /* by box and row */
#pragma unroll
            for (int i = 0; i < 4; i++)
                factors[i / 2][i % 2] = scales.of_boxes[2 * half + i / 2] * of_rows[i % 2 * 8];
            pin(factors[0]);
            pin(factors[1]);
            wait_for_products<0>();
            pin(part);
            if (half == halves - 1) {
                ring.step++;
                ring.release_previous();
            }
#pragma unroll
            for (int i = 0; i < half_sums; i++)
                sums[half * half_sums + i] += factors[i / 32][i / 2 % 2] * part[i];
        }
    }
}

/* Eight lanes have a row, with eight activations each from either half of the tile. */
template <typename T>
__device__ inline void activate_and_quantise(const RowParams &p,
                                             Backlog<T, Epilogue::activation> &staged)
{
    constexpr int row_lanes = 8, rounds = warp_rows / (32 / row_lanes);
    const int lane = threadIdx.x % 32;
    const RowTile &tile = staged.tile;
    float a[rounds][2 * 8] = {};
#pragma unroll
    for (int half = 0; half < 2; half++) {
        if (half > 0)
            staged.stage(staged.second_half);
#pragma unroll
        for (int round = 0; round < rounds; round++) {
            staged.activate(half, 4 * round + lane / row_lanes, [&](const float *eight) {
#pragma unroll
                for (int i = 0; i < 8; i++)
                    a[round][8 * half + i] = eight[i];
            });
        }
    }
#pragma unroll
    for (int round = 0; round < rounds; round++) {
        const RunScale run(a[round], row_lanes);
        const int row = 4 * round + lane / row_lanes;
        const uint64_t place = tile.first_row + row;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int column = staged.activation_column(half);
            if (row < tile.rows && column < p.pairs)
                *reinterpret_cast<uint2 *>(p.out[place] + column) =
                    run.eight_codes(a[round] + 8 * half);
        }
        if (row < tile.rows && lane % row_lanes == 0)
            p.out_scales[place * p.columns.tiles + tile.across] = run.scale();
    }
}

template <typename T, Epilogue kind>
__device__ inline void multiply_rows(const RowParams &p, int warp)
{
    char *staging = shared_state().staging[warp];
    Reader ring;
    for (bool more = true; more;) {
        RowTile tile = ring.next_tile<RowTile>();
        more = tile.expert >= 0;
        const int halves = tile.rows > warp / 4 * box ? p.columns.halves_in(tile.across) : 0;
        if (halves == 0) {
            skip_steps(ring, {0, more ? p.steps : 1, 0, INT32_MAX}, [](int step) { return step; });
            continue;
        }
        float sums[tile_sums] = {};
        if (halves == 2)
            multiply_runs<2>(sums, ring, warp, p.steps);
        else
            multiply_runs<1>(sums, ring, warp, p.steps);

        tile = tile.of_warp(warp);
        if (tile.rows <= 0)
            continue;
        if (p.bias[0].data || p.bias[1].data) {
            Bias bias;
            bias.fetch(p, tile);
            bias.add(p, reinterpret_cast<float *>(staging), sums);
        }
        Backlog<T, kind> staged = {p, shared_address(staging)};
        if constexpr (kind == Epilogue::none)
            add_and_scale<T>(p, tile, sums);
        staged.begin(tile, sums);
        if constexpr (kind == Epilogue::activation) {
            activate_and_quantise(p, staged);
        } else {
#pragma unroll
            for (int slice = 0; slice < 2 * slices_for(kind) && !staged.is_done(); slice++)
                staged.run_slice();
        }
    }
}

template <typename T, Epilogue kind>
__global__ void __launch_bounds__(block_threads, 1) fp8_kernel(const __grid_constant__ RowParams p)
{
    if (threadIdx.x == 32)
        prefetch_map(p.weight[0]);
    enter_block(true);
    run_block([&](int warp) { load_rows<ScaledBoxes>(p, warp); },
              [&](int warp) { multiply_rows<T, kind>(p, warp); });
}

/* The driver's own copy of an input that is not quantised yet, after the rows' scratch. */
struct QuantisedInput {
    moe_tensor codes, scales;
    int64_t scratch_bytes;

    QuantisedInput(const moe_row_gemm_desc &desc, moe_buffer scratch)
        : codes(desc.in), scales(desc.in_scales), scratch_bytes(rows_scratch(desc))
    {
        const int64_t *shape = desc.in.shape;
        const auto take = [&](moe_dtype dtype, int64_t width) {
            moe_tensor taken = moe_tensor_2d(scratch.memory, dtype, shape[0], width);
            taken.offset = scratch.offset + scratch_bytes;
            scratch_bytes += shape[0] * width * size_of(dtype);
            return taken;
        };
        if (present(scales))
            return;
        codes = take(MOE_E4M3, shape[1]);
        scales = take(MOE_F32, ceil_div(shape[1], MOE_FP8_RUN));
    }

    /* Where converted weights start in the scratch. */
    int64_t aligned_end() const
    {
        return ceil_div(scratch_bytes, MOE_BUFFER_ALIGNMENT) * MOE_BUFFER_ALIGNMENT;
    }
};

bool is_in_packs(const moe_tensor &codes)
{
    return !present(codes) || (codes.dtype == MOE_E4M3 && vectors_in_packs(codes));
}

/* The descriptor as the loader sees it. */
moe_row_gemm_desc in_pairs(moe_row_gemm_desc desc, const QuantisedInput &input)
{
    desc.head.extras &= ~uint32_t(MOE_EXTRA_FP8);
    desc.in = input.codes;
    desc.in_scales = input.scales;
    for (moe_tensor *codes : {&desc.in, &desc.weight, &desc.weight2}) {
        if (!present(*codes))
            continue;
        codes->dtype = MOE_F16;
        codes->shape[codes->rank - 1] /= 2;
        for (int d = 0; d < codes->rank - 1; d++)
            codes->stride[d] /= 2;
    }
    return desc;
}

/* Below a few rows an expert, reading the weights takes all of the time either way, and the
 * streaming kernel neither rounds nor needs a pass to quantise. Converting MXFP4 is a pass over the
 * weights, which an H100 wins back from about 300 rows on. Under batch invariance the other way is
 * to dequantise, which costs more. */
bool is_worthwhile(const moe_row_gemm_desc &desc)
{
    const int64_t fewest = desc.weight.dtype == MOE_E2M1 ? 3 * tile_height
                           : desc.map.experts > 1        ? 4
                                                         : 32;
    return desc.head.flags & MOE_BATCH_INVARIANT || desc.map.rows >= desc.map.experts * fewest;
}

bool can_multiply(const moe_row_gemm_desc &desc, const QuantisedInput &input)
{
    const bool activates = epilogue_of(desc) == Epilogue::activation;
    return size_of((activates ? desc.in : desc.out).dtype) == 2 && is_in_packs(input.codes) &&
           is_in_packs(desc.weight) && is_in_packs(desc.weight2) && has_scale_for_each_box(desc) &&
           desc.scaling.block_in % MOE_FP8_RUN == 0 &&
           (!present(desc.weight2) ||
            desc.scaling2.scales.stride[2] == desc.scaling.scales.stride[2]) &&
           input.scales.shape[0] * input.scales.shape[1] < longest &&
           rows_accept(in_pairs(desc, input));
}

bool accepts(const Device &, const moe_row_gemm_desc &desc, int64_t *scratch_bytes)
{
    if (!(desc.head.extras & MOE_EXTRA_FP8) || !is_worthwhile(desc))
        return false;
    const QuantisedInput input(desc, {});
    *scratch_bytes = input.scratch_bytes;
    if (!Mxfp4Batches::takes(desc))
        return can_multiply(desc, input);
    const Mxfp4Batches batches(desc, {});
    *scratch_bytes = input.aligned_end() + batches.bytes;
    return can_multiply(batches.gemm(batches.count - 1), input); /* none has more experts */
}

moe_status multiply(moe_launch *launch, const moe_row_gemm_desc &desc, const QuantisedInput &input)
{
    const bool activates = epilogue_of(desc) == Epilogue::activation;
    return with_16_bit_type((activates ? desc.in : desc.out).dtype, [&](auto type) {
        using T = decltype(type);
        return run_rows(launch, in_pairs(desc, input),
                        activates ? fp8_kernel<T, Epilogue::activation>
                                  : fp8_kernel<T, Epilogue::none>);
    });
}

moe_status launch_fp8(moe_launch *launch, const moe_row_gemm_desc &desc)
{
    const QuantisedInput input(desc, launch->scratch);
    moe_status status = epilogue_of(desc) == Epilogue::activation
                            ? quantise_runs(launch, desc.in, input.codes, input.scales)
                            : MOE_OK;
    if (!Mxfp4Batches::takes(desc))
        return status == MOE_OK ? multiply(launch, desc, input) : status;
    moe_buffer room = launch->scratch;
    room.offset += input.aligned_end();
    const Mxfp4Batches batches(desc, room);
    for (int64_t i = 0; i < batches.count && status == MOE_OK; i++) {
        status = batches.convert(launch, i);
        if (status == MOE_OK)
            status = multiply(launch, batches.gemm(i), input);
    }
    return status;
}

} // namespace

const RowGemmKernel fp8_row_gemm = {"sm90/row_gemm_fp8", port::tier_sm90, accepts, nullptr,
                                    launch_fp8};

} // namespace moe::sm90
