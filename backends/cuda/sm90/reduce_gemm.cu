/* The reduction GEMM for 16-bit types on wgmma. A block owns a 128x256 tile of one expert's result
 * and walks all its rows, so nothing is zeroed first or added atomically. A gathered operand takes
 * the tile's short side, which leaves the long side to be loaded once for both blocks of a cluster;
 * the result is transposed on its way out if need be. pipeline.h describes the block. */
#include "backends/cuda/sm90/kernels.h"
#include "backends/cuda/sm90/reduce_loader.h"
#include "backends/cuda/sm90/reduce_store.h"

namespace moe::sm90
{
namespace
{

template <typename T, Store how>
__device__ inline void multiply_reductions(const ReduceParams &p, int warp)
{
    Leftover<T, how> backlog = {p, warp};
    Reader ring;
    float sums[tile_sums] = {};
    for (bool more = true; more;) {
        const ReduceTile tile = ring.next_tile<ReduceTile>();
        more = tile.group >= 0;
        const int halves = warp / 4 < tile.a_boxes(p) ? tile.halves(p) : 0;
        const int steps = tile.steps();
        const int prefetch_step = p.accumulate && halves > 0 ? greater(steps - 4, 0) : steps;
        const Work work = {halves * (tile_width / 2), steps, tile.last_parts(),
                           how == Store::direct ? prefetch_step : 0};
        const bool has_factor = is_same<T, f16> && p.factors && more;
        const float factor = has_factor ? p.factors[tile.group % p.map.experts] : 1;
        multiply_tile<T, true, true, true>(sums, ring, warp / 4, work, [&](int step) {
            if constexpr (how == Store::direct) {
                prefetch_direct(p, tile, warp);
            } else {
                if (step == 0)
                    backlog.template store<0>();
                if (step < steps / 2)
                    return steps / 2;
                backlog.template store<1>();
            }
            return steps;
        });
#pragma unroll
        for (int i = 0; is_same<T, f16> && i < tile_sums; i++)
            sums[i] *= factor;
        if (how == Store::wide && p.accumulate && more)
            add_loaded_result(p, ring, warp, halves, sums);
        if constexpr (how != Store::direct) {
            backlog.tile = tile;
            backlog.halves = halves;
            backlog.take(sums);
        } else if (halves > 0 && p.is_wide) {
            store_direct<float>(p, tile, warp, sums);
        } else if (halves > 0) {
            store_direct<T>(p, tile, warp, sums);
        }
    }
    wait_for_box_stores();
}

template <typename T, Store how>
__global__ void __launch_bounds__(block_threads, 1)
    reduce_kernel(const __grid_constant__ ReduceParams p)
{
    enter_block(true);
    if (p.is_sorted)
        sort_experts(p.map);
    run_block([&](int warp) { load_reductions<how == Store::wide>(p, warp); },
              [&](int warp) { multiply_reductions<T, how>(p, warp); });
}

/* Whether `right` takes the tile's short side. */
bool is_swapped(const moe_reduce_gemm_desc &desc)
{
    const bool left = Source::must_gather(desc.left, desc.left_at);
    const bool right = Source::must_gather(desc.right, desc.right_at);
    return right && !left;
}

int64_t turns_per_expert(const moe_reduce_gemm_desc &desc)
{
    const int swapped = is_swapped(desc);
    return count_turns(ceil_div(desc.out.shape[1 + swapped], tile_height),
                       ceil_div(desc.out.shape[2 - swapped], tile_width));
}

/* A small result, such as a router's, is shared out by rows. */
int splits_of(const Device &device, const moe_reduce_gemm_desc &desc)
{
    constexpr int fewest_rows = 256;
    constexpr int most_clusters = 64; /* bounds the scratch to 16 MiB */
    return count_splits(desc.map, turns_per_expert(desc) * desc.map.experts,
                        lesser(device.multiprocessors / cluster_size, most_clusters), fewest_rows);
}

/* What the kernel writes, as [groups, down, across]. */
moe_tensor result_of(const moe_reduce_gemm_desc &desc, int splits, moe_buffer scratch)
{
    const int64_t *shape = desc.out.shape;
    moe_tensor out = desc.out;
    if (splits > 1) {
        out = moe_tensor_3d(scratch.memory, MOE_F32, splits * shape[0], shape[1], shape[2]);
        out.offset = scratch.offset + counter_bytes;
    }
    return is_swapped(desc) ? moe_tensor_transpose(out) : out;
}

bool runs_down(const moe_tensor &result)
{
    return result.stride[1] == 1;
}

bool runs_across_in_pairs(const moe_tensor &result)
{
    return result.stride[2] == 1 &&
           (result.shape[2] | result.stride[0] | result.stride[1]) % 2 == 0;
}

bool accepts(const Device &device, const moe_reduce_gemm_desc &desc, int64_t *scratch_bytes)
{
    const int64_t *shape = desc.out.shape;
    if (desc.head.extras & ~reduce_extras || size_of(desc.left.dtype) != 2 ||
        !Source::takes(desc.left) || !Source::takes(desc.right) || shape[1] >= longest ||
        shape[2] >= longest || turns_per_expert(desc) * shape[0] >= longest)
        return false;
    const int splits = splits_of(device, desc);
    *scratch_bytes = counter_bytes;
    if (splits > 1)
        *scratch_bytes += splits * shape[0] * shape[1] * shape[2] * int64_t(sizeof(float));
    const moe_tensor result = result_of(desc, splits, {});
    return runs_down(result) || runs_across_in_pairs(result);
}

bool fits(const moe_reduce_gemm_desc &desc)
{
    return starts_on_pack(desc.left) && starts_on_pack(desc.right) &&
           reinterpret_cast<uintptr_t>(data_of(desc.out)) % (2 * size_of(desc.out.dtype)) == 0;
}

/* The copy engine adds a rounded sum, which in fp16 could overflow where the total does not. */
Store store_for(const moe_tensor &out, bool accumulate)
{
    if ((accumulate && out.dtype == MOE_F16) || !starts_on_pack(out))
        return Store::direct;
    const moe_tensor in_lines = runs_down(out) ? moe_tensor_transpose(out) : out;
    if (!can_map(in_lines) || !vectors_in_packs(in_lines))
        return Store::direct;
    return out.dtype == MOE_F32 ? Store::wide : runs_down(out) ? Store::down : Store::across;
}

moe_status launch_reductions(moe_launch *launch, const moe_reduce_gemm_desc &desc)
{
    const bool swapped = is_swapped(desc);
    ReduceParams p = {};
    p.map = desc.map;
    p.factors = data_of<float>(desc.factors);
    p.splits = splits_of(device_of(launch), desc);
    p.is_sorted = p.splits == 1 && desc.map.experts > 1 && desc.map.experts <= most_sorted;
    p.turns_per_group = int(turns_per_expert(desc));
    p.accumulate = desc.accumulate && p.splits == 1;

    const int groups = p.splits * desc.map.experts;
    const moe_tensor out = result_of(desc, p.splits, launch->scratch);
    p.tiles_down = int(ceil_div(out.shape[1], tile_height));
    p.tiles_across = int(ceil_div(out.shape[2], tile_width));
    p.out = data_of(out);
    p.runs_down = runs_down(out);
    p.is_wide = out.dtype == MOE_F32;
    for (int d = 0; d < 3; d++)
        p.out_stride[d] = out.stride[d];

    const Store how = store_for(out, p.accumulate);
    moe_status status = (swapped ? p.b : p.a).set(launch, desc.map, desc.left, desc.left_at);
    if (status == MOE_OK)
        status = (swapped ? p.a : p.b).set(launch, desc.map, desc.right, desc.right_at);
    if (status == MOE_OK && how != Store::direct)
        status = map_boxes(launch, p.runs_down ? moe_tensor_transpose(out) : out, &p.out_boxes,
                           p.is_wide ? wide_line : box);
    Grid grid = {};
    if (status == MOE_OK)
        status = prepare_claims(launch, int64_t(groups) * p.turns_per_group, &grid, &p.counter);
    if (status != MOE_OK)
        return status;
    status = with_16_bit_type(desc.left.dtype, [&](auto type) {
        using T = decltype(type);
        return enqueue(launch,
                       how == Store::across ? reduce_kernel<T, Store::across>
                       : how == Store::down ? reduce_kernel<T, Store::down>
                       : how == Store::wide ? reduce_kernel<T, Store::wide>
                                            : reduce_kernel<T, Store::direct>,
                       grid, p);
    });
    if (status != MOE_OK || p.splits == 1)
        return status;
    return add_splits(launch, p.out, p.splits, desc.left.dtype, desc.out, desc.accumulate);
}

} // namespace

const ReduceGemmKernel reduce_gemm = {"sm90/reduce_gemm", port::tier_sm90, accepts, fits,
                                      launch_reductions};

} // namespace moe::sm90
