/* The row GEMM for quantised weights on wgmma. Its tiles, loader and epilogues are row_gemm.cu's,
 * but the product is transposed: only A can come from registers, so the dequantised weights are A,
 * and the tile's rows are B. Each multiplying warpgroup has half of the columns, for all the rows.
 *
 * A finished tile is rounded and transposed back on its way to shared memory, where it takes the
 * second half of each box. Each warp then finds its 16 rows there, during the next tile's steps. */
#ifndef MOE_SM90_QUANT_KERNEL_H
#define MOE_SM90_QUANT_KERNEL_H

#include "backends/cuda/sm90/quant/decoder.h"
#include "backends/cuda/sm90/row_epilogue.h"
#include "backends/cuda/sm90/row_loader.h"
#include "backends/cuda/sm90/row_setup.h"

namespace moe::sm90
{

constexpr int box_sums = tile_sums / 2;
constexpr int half_distance = 2 * box_bytes;
static_assert(warp_staging_bytes == box_bytes / 2 && 2 * stages >= multiplier_warps);

/* Where the first half of a warp's rows is staged. */
__device__ inline uint32_t staging_of(const Ring &ring, int warp)
{
    return ring.base + warp / 2 * stage_bytes + (a_boxes + warp % 2) * box_bytes + box_bytes / 2;
}

template <typename T, int rows>
__device__ inline void start_block(float (&sums)[tile_sums], const Fragments &weights,
                                   const Ring &ring, int block, bool adds)
{
    begin_products();
#pragma unroll
    for (int part = 0; part < block_parts; part++) {
#pragma unroll
        for (int b = 0; b < 2; b++)
            start_product_from_registers<T, rows>(
                sums + b * box_sums, weights.words[b][part],
                describe<false>(ring.a(), block * block_parts + part), adds || part > 0);
    }
    commit_products();
}

/* One block is dequantised while the one before it is multiplied. */
template <int rows, typename T, typename Decoder, typename Between>
__device__ inline void run_quant_steps(float (&sums)[tile_sums], Reader &ring,
                                       const Decoder &decoder, const Work &work, Between between)
{
    Fragments first, second;
    int step = 0;
    int due = work.first_due;
#pragma unroll 1
    do {
        ring.wait_until_full();
        decoder.dequantise(ring, 0, first);
        start_block<T, rows>(sums, first, ring, 0, step);
        wait_for_products<1>();
        if (step > 0)
            ring.release_previous();
        decoder.dequantise(ring, 1, second);
        start_block<T, rows>(sums, second, ring, 1, true);
        ring.step++;
        if (__builtin_expect(step >= due, false))
            due = between(step);
        wait_for_products<1>();
    } while (++step < work.steps);
    wait_for_products<0>();
    ring.release_previous();
    pin(sums);
}

/* These follow a tile's own. */
template <typename T, typename Decoder, bool transposed>
__device__ inline void run_adapter_steps(float (&sums)[tile_sums], Reader &ring, int warp,
                                         int steps)
{
    pin(sums);
#pragma unroll 1
    for (int step = 0; step < steps; step++) {
        Fragments weights;
        ring.wait_until_full();
        read_adapter<Decoder, transposed>(ring, warp, weights);
        start_block<T, tile_height>(sums, weights, ring, 0, true);
        ring.step++;
        wait_for_products<0>();
        ring.release_previous();
    }
    pin(sums);
}

/* The four columns of a tile that the decoder gives a thread. */
template <typename Decoder>
struct OwnColumns {
    const RowParams &p;
    const RowTile &tile;
    const int warp;
    float bias[4] = {};

    /* Within its run. Past the last column, it gives that one. */
    __device__ int column(int i) const
    {
        const int in_half = Decoder::first_column(warp) + Decoder::further(i);
        return lesser(p.columns.start_of(tile.across, warp / 4 * 2 + i / 2) + in_half % box,
                      p.columns.width - 1);
    }

    __device__ void fetch_bias()
    {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const Floats &from = p.bias[p.columns.run_of(i / 2)];
            if (from.data)
                bias[i] = from.load<float>(tile.expert, column(i));
        }
    }

    __device__ void apply_tensor_scale(float (&sums)[tile_sums]) const
    {
#pragma unroll
        for (int b = 0; b < 2; b++) {
            const float factor =
                p.tensor_scales[p.columns.run_of(b)].of(tile.expert) * (1 << Nvfp4::excess_log2);
#pragma unroll
            for (int i = 0; i < box_sums; i++)
                sums[b * box_sums + i] *= factor;
        }
    }

    __device__ void add_bias(float (&sums)[tile_sums]) const
    {
#pragma unroll
        for (int i = 0; i < tile_sums; i++)
            sums[i] += bias[i / box_sums * 2 + i / 2 % 2];
    }

    template <typename T>
    __device__ void add_addend(float (&sums)[tile_sums]) const
    {
        const int own = tile.across * tile_width + warp / 4 * 2 * box + Decoder::first_column(warp);
        uint32_t lane = threadIdx.x % 32;
#pragma unroll
        for (int first = 0; first < tile_height && first < tile.rows; first += 32) {
            keep(lane); /* or every row's address would be worked out at once */
#pragma unroll
            for (int i = first / 4; i < first / 4 + 8; i++) { /* two rows of every eight */
                const int row = lesser<int>(i / 2 * 8 + lane % 4 * 2 + i % 2, tile.rows - 1);
                const uint16_t *addend = p.addend[tile.first_row + row] + own;
#pragma unroll
                for (int c = 0; c < 4; c++) {
                    const int further = Decoder::further(c);
                    const T value = {own + further < p.columns.width ? addend[further]
                                                                     : uint16_t()};
                    sums[c / 2 * box_sums + i / 2 * 4 + c % 2 * 2 + i % 2] += widen(value);
                }
            }
        }
    }
};

template <typename T>
__device__ inline void stage_transposed(const Ring &ring, int warp, int rows,
                                        const float (&sums)[tile_sums])
{
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int owner = 0; owner < multiplier_warps && owner * warp_rows < rows; owner++) {
#pragma unroll
        for (int b = 0; b < 2; b++) {
            uint32_t words[4];
            round_sums<T, 4>(words, sums + b * box_sums + 8 * owner);
            store_matrices<true>(
                staging_of(ring, owner) + warp / 4 * half_distance +
                    staged_at(lane / 16 * 8 + lane % 8, 8 * b + warp % 4 * 2 + lane / 8 % 2),
                words);
        }
    }
}

/* The same, for a thread whose columns are neighbours in twos. */
template <typename T, typename Decoder>
__device__ inline void stage_pairs(const Ring &ring, int warp, int rows,
                                   const float (&sums)[tile_sums])
{
#pragma unroll
    for (int owner = 0; owner < multiplier_warps && owner * warp_rows < rows; owner++) {
#pragma unroll
        for (int i = 0; i < 8; i++) { /* two pairs of columns, in two rows of every eight */
            const unsigned column = Decoder::first_column(warp) + Decoder::further(i / 4 * 2);
            const float *two = sums + i / 4 * box_sums + 8 * owner + i / 2 % 2 * 4 + i % 2;
            store_shared_word(
                staging_of(ring, owner) + warp / 4 * half_distance + i / 2 % 2 * staged_at(8, 0) +
                    staged_at(threadIdx.x % 4 * 2 + i % 2, column / 8) + column % 8 * 2,
                narrow_pair<T>(two[0], two[2]));
        }
    }
}

template <typename Format, typename T, bool transposed, Epilogue kind, bool adapted>
__device__ inline void multiply_quant_rows(const RowParams &p, int warp)
{
    using OwnDecoder = Decoder<Format, T, transposed>;
    Reader ring;
    Backlog<T, kind, half_distance> backlog = {p, staging_of(ring, warp)};
    const OwnDecoder decoder(warp);
    float sums[tile_sums] = {};
    for (bool more = true; more;) {
        const RowTile tile = ring.next_tile<RowTile>();
        more = tile.expert >= 0;
        const bool has_work = tile.rows > 0 && warp / 4 < p.columns.halves_in(tile.across);
        const bool biased = !transposed && has_work && (p.bias[0].data || p.bias[1].data);
        const Work work = {0, more ? p.steps : 1, 0, 0};
        Pace pace(more ? p.spacing : 0, warp);
        OwnColumns<OwnDecoder> own = {p, tile, warp};
        const auto between = [&](int step) {
            if (step == 0)
                sync_multipliers(); /* the last tile has been staged */
            if (biased && step == work.steps - 1)
                own.fetch_bias();
            pace.catch_up(backlog, step);
            return pace.next_due(backlog, work.steps - biased);
        };
        pin(sums);
        if (!has_work)
            skip_steps(ring, {0, work.steps + (adapted && more ? p.low_steps : 0), 0, 0}, between);
        else if (tile.rows > box)
            run_quant_steps<tile_height, T>(sums, ring, decoder, work, between);
        else
            run_quant_steps<box, T>(sums, ring, decoder, work, between);

        if (is_same<Format, Nvfp4> && has_work)
            own.apply_tensor_scale(sums);
        if (biased)
            own.add_bias(sums);
        if (adapted && has_work)
            run_adapter_steps<T, OwnDecoder, transposed>(sums, ring, warp, p.low_steps);
        if (kind == Epilogue::none && !adapted && has_work && p.addend.data)
            own.template add_addend<T>(sums);
        sync_multipliers(); /* and read */
        if (has_work && transposed)
            stage_pairs<T, OwnDecoder>(ring, warp, tile.rows, sums);
        else if (has_work)
            stage_transposed<T>(ring, warp, tile.rows, sums);
        if (const RowTile rows = tile.of_warp(warp); rows.rows > 0)
            backlog.begin(rows);
    }
}

template <typename Format, typename T, bool transposed, Epilogue kind, bool adapted>
__global__ void __launch_bounds__(block_threads, 1)
    quant_kernel(const __grid_constant__ RowParams p)
{
    using Boxes = BoxesFor<Format, T, transposed>;
    using Low = std::conditional_t<adapted, LowBoxes<transposed, Boxes::storing_lanes>, void>;
    if (threadIdx.x == 32)
        prefetch_map(p.weight[0]);
    enter_block(p.in.gathered, Boxes::storing_lanes);
    run_block<72>(
        [&](int warp) { load_rows<Boxes, Low>(p, warp); },
        [&](int warp) { multiply_quant_rows<Format, T, transposed, kind, adapted>(p, warp); });
}

template <typename Format, typename T, bool adapted = false>
RowKernel quant_kernel_of(const moe_row_gemm_desc &desc)
{
    const bool is_plain = epilogue_of(desc) == Epilogue::none;
    if (is_transposed(desc))
        return is_plain ? quant_kernel<Format, T, true, Epilogue::none, adapted>
                        : quant_kernel<Format, T, true, Epilogue::gradient, adapted>;
    return is_plain ? quant_kernel<Format, T, false, Epilogue::none, adapted>
                    : quant_kernel<Format, T, false, Epilogue::activation, adapted>;
}

/* Whether the weight is loaded by LineBoxes. */
bool needs_line_boxes(const moe_row_gemm_desc &desc);

/* These kernels are in files of their own, so that they compile side by side. */
RowKernel line_kernel_for(const moe_row_gemm_desc &desc);
RowKernel adapted_kernel_for(const moe_row_gemm_desc &desc);

} // namespace moe::sm90
#endif
