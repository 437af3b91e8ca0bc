/* The row GEMM for quantised weights on wgmma. Its tiles, loader and epilogues are row_gemm.cu's,
 * but the product is turned: only A can come from registers, so the decoded weights are A, and the
 * tile's rows are B. Each multiplying warpgroup has half of the columns, for all the rows.
 *
 * A finished tile is rounded and turned back on its way to shared memory, where it takes the second
 * half of each box. Each warp then finds its 16 rows there, during the next tile's steps. */
#include "backends/cuda/sm90/decoder.h"
#include "backends/cuda/sm90/kernels.h"
#include "backends/cuda/sm90/row_epilogue.h"
#include "backends/cuda/sm90/row_loader.h"
#include "backends/cuda/sm90/row_setup.h"
#include "backends/gpu/coded_row_gemm.h"

namespace moe::sm90
{
namespace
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

/* One block is decoded while the one before it is multiplied. */
template <int rows, typename Format, typename T, typename Between>
__device__ inline void run_coded_steps(float (&sums)[tile_sums], Reader &ring,
                                       const Decoder<Format, T> &decoder, const Work &work,
                                       Between between)
{
    Fragments first, second;
    int step = 0;
    int due = work.first_due;
#pragma unroll 1
    do {
        ring.wait_until_full();
        decoder.decode(ring, 0, first);
        start_block<T, rows>(sums, first, ring, 0, step);
        wait_for_products<1>();
        if (step > 0)
            ring.release_previous();
        decoder.decode(ring, 1, second);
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

/* A thread has four of a tile's columns: two in each of its warpgroup's boxes. */
struct OwnColumns {
    const RowParams &p;
    const RowTile &tile;
    const int warp;
    float bias[4] = {};

    /* Past the last column, it gives that one. */
    __device__ int column(int i) const
    {
        const int first = p.columns.start_of(tile.across, warp / 4 * 2 + i / 2) + warp % 4 * 16;
        return lesser<int>(first + i % 2 * 8 + threadIdx.x % 32 / 4, p.columns.width - 1);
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

    __device__ void add_bias(float (&sums)[tile_sums]) const
    {
#pragma unroll
        for (int i = 0; i < tile_sums; i++)
            sums[i] += bias[i / box_sums * 2 + i / 2 % 2];
    }

    template <typename T>
    __device__ void add_addend(float (&sums)[tile_sums]) const
    {
        const int own = tile.across * tile_width + warp / 4 * 2 * box + warp % 4 * 16;
        uint32_t lane = threadIdx.x % 32;
#pragma unroll
        for (int first = 0; first < tile_height && first < tile.rows; first += 32) {
            keep(lane); /* or every row's address would be worked out at once */
#pragma unroll
            for (int i = first / 4; i < first / 4 + 8; i++) { /* two rows of every eight */
                const int row = lesser<int>(i / 2 * 8 + lane % 4 * 2 + i % 2, tile.rows - 1);
                const uint16_t *addend = p.addend[tile.first_row + row] + own + lane / 4;
#pragma unroll
                for (int c = 0; c < 4; c++) {
                    const int further = c / 2 * box + c % 2 * 8;
                    const T value = {own + further < p.columns.width ? addend[further]
                                                                     : uint16_t()};
                    sums[c / 2 * box_sums + i / 2 * 4 + c % 2 * 2 + i % 2] += widen(value);
                }
            }
        }
    }
};

template <typename T>
__device__ inline void stage_turned(const Ring &ring, int warp, int rows,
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

template <typename Format, typename T, Epilogue kind>
__device__ inline void multiply_coded_rows(const RowParams &p, int warp)
{
    Reader ring;
    Backlog<T, kind, half_distance> backlog = {p, staging_of(ring, warp)};
    const Decoder<Format, T> decoder(warp);
    float sums[tile_sums] = {};
    for (bool more = true; more;) {
        const RowTile tile = ring.next_tile<RowTile>();
        more = tile.expert >= 0;
        const bool has_work = tile.rows > 0 && warp / 4 < p.columns.halves_in(tile.across);
        const bool biased = has_work && (p.bias[0].data || p.bias[1].data);
        const Work work = {0, more ? p.steps : 1, 0, 0};
        Pace pace(more ? p.spacing : 0, warp);
        OwnColumns own = {p, tile, warp};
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
            skip_steps(ring, work, between);
        else if (tile.rows > box)
            run_coded_steps<tile_height>(sums, ring, decoder, work, between);
        else
            run_coded_steps<box>(sums, ring, decoder, work, between);

        if (biased)
            own.add_bias(sums);
        if (kind == Epilogue::none && has_work && p.addend.data)
            own.add_addend<T>(sums);
        sync_multipliers(); /* and read */
        if (has_work)
            stage_turned<T>(ring, warp, tile.rows, sums);
        if (const RowTile rows = tile.of_warp(warp); rows.rows > 0)
            backlog.begin(rows);
    }
}

template <typename Format, typename T, Epilogue kind>
__global__ void __launch_bounds__(block_threads, 1)
    coded_kernel(const __grid_constant__ RowParams p)
{
    if (threadIdx.x == 32)
        prefetch_map(p.weight[0]);
    enter_block(p.in.gathered);
    run_block<72>([&](int warp) { load_rows<CodedBoxes<Format>>(p, warp); },
                  [&](int warp) { multiply_coded_rows<Format, T, kind>(p, warp); });
}

/* With fewer rows, or too few tiles to fill the device, the mma.sync kernel is faster. With more,
 * it is cheaper to have core widen the weights once, as decoding slows each tile by a third. */
bool is_worthwhile(const Device &device, const moe_row_gemm_desc &desc)
{
    constexpr int most_rows = 6 * tile_height; /* of an expert, on average */
    const int64_t experts = desc.map.experts;
    const bool fills = experts * ceil_div(width_of(desc), tile_width) >= device.multiprocessors;
    /* A gap between the two kernels would be widened, and need more workspace than more rows do. */
    const int64_t fewest = fills ? experts * coded_tile_rows : experts * most_coded_rows + 1;
    return desc.map.rows >= fewest && desc.map.rows <= experts * most_rows;
}

/* FP8 must have one scale for a whole box. */
bool takes_scales(const moe_row_gemm_desc &desc)
{
    return desc.weight.dtype == MOE_E2M1 ||
           (desc.scaling.block_out % box == 0 && desc.scaling.block_in % box == 0 &&
            (!has_halves(desc) || width_of(desc) / 2 % box == 0));
}

bool accepts(const Device &device, const moe_row_gemm_desc &desc, int64_t *)
{
    return coded_tiles_can_run(desc) && is_worthwhile(device, desc) && takes_scales(desc) &&
           !(desc.head.extras & (MOE_EXTRA_JOIN_IN | MOE_EXTRA_GRADIENT | MOE_EXTRA_SCALE)) &&
           epilogue_of(desc) != Epilogue::wide && !is_transposed(desc) && rows_accept(desc);
}

moe_status launch_coded(moe_launch *launch, const moe_row_gemm_desc &desc)
{
    return with_format(desc.weight.dtype, [&](auto format) {
        return with_16_bit_type(desc.in.dtype, [&](auto type) {
            using Format = decltype(format);
            using T = decltype(type);
            return run_rows(launch, desc,
                            epilogue_of(desc) == Epilogue::none
                                ? coded_kernel<Format, T, Epilogue::none>
                                : coded_kernel<Format, T, Epilogue::activation>);
        });
    });
}

} // namespace

const RowGemmKernel coded_row_gemm = {"sm90/row_gemm_quantised", port::tier_sm90, accepts, rows_fit,
                                      launch_coded};

} // namespace moe::sm90
