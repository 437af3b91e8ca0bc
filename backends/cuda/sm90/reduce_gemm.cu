/* The reduction GEMM for 16-bit types on wgmma. A block owns a 128x256 tile of one expert's result
 * and walks all its rows, so nothing is zeroed first or added atomically. A gathered operand takes
 * the tile's short side, which leaves the long side to be loaded once for both blocks of a cluster;
 * the result is transposed on its way out if need be. pipeline.h describes the block. */
#include "backends/cuda/sm90/kernels.h"
#include "backends/cuda/sm90/reduce_loader.h"

namespace moe::sm90
{
namespace
{

/* By the copy engine, contiguous across the tile or down it; or straight from the registers. */
enum class Store { across, down, direct };

/* A warpgroup's rounded result, which leaves in two halves of two boxes each. */
template <Store how>
struct Backlog {
    const ReduceParams &p;
    const int warp;
    ReduceTile tile = {};
    int halves = 0;
    uint32_t words[tile_sums / 2] = {};

    template <int half>
    __device__ void store() const
    {
        if (half >= halves)
            return;
        const int lane = threadIdx.x % 32;
        const int warpgroup = warp / 4;
        const uint32_t staging = shared_address(shared_state().staging[4 * warpgroup]);
        if (warp % 4 == 0)
            wait_for_box_reads();
        sync_warpgroup(warpgroup);
#pragma unroll
        for (int i = 0; i < 8; i++) { /* sixteen columns each */
            const uint32_t within =
                how == Store::across
                    ? swizzled(warp % 4 * 16 + lane % 16, i % 4 * 2 + lane / 16)
                    : swizzled(lane / 16 * 8 + lane % 8, warp % 4 * 2 + lane / 8 % 2) +
                          i % 4 * 16 * line_bytes;
            store_matrices<how == Store::down>(staging + i / 4 * box_bytes + within,
                                               words + half * tile_sums / 4 + 4 * i);
        }
        publish_shared();
        sync_warpgroup(warpgroup);
        if (warp % 4 != 0 || !elect_one())
            return;
        const int down = tile.down * tile_height + warpgroup * box;
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const int across = tile.across * tile_width + (2 * half + i) * box;
            if (across < p.b.width)
                store_box(p.out_boxes, how == Store::across ? across : down,
                          how == Store::across ? down : across, tile.group,
                          staging + i * box_bytes);
        }
    }
};

/* Sends for the values that a warpgroup will add to, a line of L2 for every 32. */
__device__ inline void prefetch_direct(const ReduceParams &p, const ReduceTile &tile, int warp)
{
    const bool runs_down = p.out_stride[1] == 1;
#pragma unroll 1
    for (int i = threadIdx.x % 128; i < box * tile_width / 32; i += 128) {
        const int down =
            tile.down * tile_height + warp / 4 * box + (runs_down ? i % 2 * 32 : i / 8);
        const int across = tile.across * tile_width + (runs_down ? i / 2 : i % 8 * 32);
        const int64_t at =
            tile.group * p.out_stride[0] + down * p.out_stride[1] + across * p.out_stride[2];
        if (down < p.a.width && across < p.b.width)
            prefetch_to_l2(static_cast<const char *>(p.out) + at * (p.is_wide ? 4 : 2));
    }
}

template <typename U>
__device__ inline void store_direct(const ReduceParams &p, const ReduceTile &tile, int warp,
                                    const float (&sums)[tile_sums])
{
    constexpr int batch = 32; /* loads in flight at once */
    const int down = tile.down * tile_height + warp * 16 + threadIdx.x % 32 / 4;
    const int across = tile.across * tile_width + threadIdx.x % 4 * 2;
    U *out = static_cast<U *>(p.out) + tile.group * p.out_stride[0] + down * p.out_stride[1] +
             across * p.out_stride[2];
    const auto exists = [&](int i) {
        return down + i / 2 % 2 * 8 < p.a.width && across + i / 4 * 8 + i % 2 < p.b.width;
    };
    const auto at = [&](int i) {
        return out + i / 2 % 2 * 8 * p.out_stride[1] + (i / 4 * 8 + i % 2) * p.out_stride[2];
    };
#pragma unroll
    for (int first = 0; first < tile_sums; first += batch) {
        float before[batch];
#pragma unroll
        for (int i = 0; i < batch; i++)
            before[i] = p.accumulate && exists(first + i) ? widen(*at(first + i)) : 0;
#pragma unroll
        for (int i = 0; i < batch; i++)
            if (exists(first + i))
                *at(first + i) = narrow<U>(before[i] + sums[first + i]);
    }
}

template <typename T, Store how>
__device__ inline void multiply_reductions(const ReduceParams &p, int warp)
{
    Backlog<how> backlog = {p, warp};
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
        if constexpr (how != Store::direct) {
            round_sums<T, tile_sums / 2>(backlog.words, sums);
            backlog.tile = tile;
            backlog.halves = halves;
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
    run_block(
        true, [&](int warp) { load_reductions(p, warp); },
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
    constexpr int least_rows = 256;
    constexpr int most_clusters = 64; /* bounds the scratch to 16 MiB */
    const int64_t room = lesser(device.multiprocessors / cluster_size, most_clusters) /
                         (turns_per_expert(desc) * desc.map.experts);
    return int(greater<int64_t>(lesser(room, desc.map.rows / desc.map.experts / least_rows), 1));
}

bool accepts(const Device &device, const moe_reduce_gemm_desc &desc, int64_t *scratch_bytes)
{
    constexpr int64_t longest =
        1 << 28; /* keeps columns, turns and their small multiples in an int */
    const int64_t *shape = desc.out.shape;
    if (desc.head.extras & ~MOE_EXTRA_PLACES || size_of(desc.left.dtype) != 2 ||
        !Source::takes(desc.left) || !Source::takes(desc.right) || shape[1] >= longest ||
        shape[2] >= longest || turns_per_expert(desc) * shape[0] >= longest)
        return false;
    if (const int splits = splits_of(device, desc); splits > 1)
        *scratch_bytes = splits * shape[0] * shape[1] * shape[2] * int64_t(sizeof(float));
    return true;
}

bool fits(const moe_reduce_gemm_desc &desc)
{
    return starts_on_pack(desc.left) && starts_on_pack(desc.right);
}

/* `out` is [groups, down, across]. */
Store store_for(const moe_tensor &out, bool accumulate)
{
    if (accumulate || size_of(out.dtype) != 2 || !starts_on_pack(out))
        return Store::direct;
    if (can_map(out) && vectors_in_packs(out))
        return Store::across;
    const moe_tensor transposed = moe_tensor_transpose(out);
    return can_map(transposed) && vectors_in_packs(transposed) ? Store::down : Store::direct;
}

moe_status launch_reductions(moe_launch *launch, const moe_reduce_gemm_desc &desc)
{
    const bool swapped = is_swapped(desc);
    ReduceParams p = {};
    p.map = desc.map;
    p.splits = splits_of(device_of(launch), desc);
    p.turns_per_group = int(turns_per_expert(desc));
    p.accumulate = desc.accumulate && p.splits == 1;

    const int groups = p.splits * desc.map.experts;
    moe_tensor out = desc.out;
    if (p.splits > 1)
        out = moe_tensor_3d(scratch_of(launch), MOE_F32, groups, out.shape[1], out.shape[2]);
    if (swapped)
        out = moe_tensor_transpose(out);
    p.tiles_down = int(ceil_div(out.shape[1], tile_height));
    p.tiles_across = int(ceil_div(out.shape[2], tile_width));
    p.out = data_of(out);
    p.is_wide = out.dtype == MOE_F32;
    for (int d = 0; d < 3; d++)
        p.out_stride[d] = out.stride[d];

    const Store how = store_for(out, p.accumulate);
    moe_status status = (swapped ? p.b : p.a).set(launch, desc.map, desc.left, desc.left_at);
    if (status == MOE_OK)
        status = (swapped ? p.a : p.b).set(launch, desc.map, desc.right, desc.right_at);
    if (status == MOE_OK && how != Store::direct)
        status =
            map_boxes(launch, how == Store::down ? moe_tensor_transpose(out) : out, &p.out_boxes);
    if (status != MOE_OK)
        return status;
    status = with_16_bit_type(desc.left.dtype, [&](auto type) {
        using T = decltype(type);
        return enqueue(launch,
                       how == Store::across ? reduce_kernel<T, Store::across>
                       : how == Store::down ? reduce_kernel<T, Store::down>
                                            : reduce_kernel<T, Store::direct>,
                       persistent_grid(device_of(launch), int64_t(groups) * p.turns_per_group), p);
    });
    if (status != MOE_OK || p.splits == 1)
        return status;
    return add_splits(launch, p.out, p.splits, desc.left.dtype, desc.out, desc.accumulate);
}

} // namespace

const ReduceGemmKernel reduce_gemm = {"sm90/reduce_gemm", port::tier_sm90, accepts, fits,
                                      launch_reductions};

} // namespace moe::sm90
