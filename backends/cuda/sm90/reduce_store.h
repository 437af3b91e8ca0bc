/* How a tile of the reduction GEMM leaves. */
#ifndef MOE_SM90_REDUCE_STORE_H
#define MOE_SM90_REDUCE_STORE_H

#include "backends/cuda/sm90/reduce_schedule.h"

namespace moe::sm90
{

/* By the copy engine, contiguous across the tile or down it; or straight from the registers. */
enum class Store { across, down, direct };

/* A warpgroup's rounded result, which leaves in two halves of two boxes each. */
template <Store how>
struct RoundedTile {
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
            const int inner = how == Store::across ? across : down;
            const int outer = how == Store::across ? down : across;
            if (across < p.b.width && p.accumulate)
                add_box(p.out_boxes, inner, outer, tile.group, staging + i * box_bytes);
            else if (across < p.b.width)
                store_box(p.out_boxes, inner, outer, tile.group, staging + i * box_bytes);
        }
    }
};

/* Sends for the values that a warpgroup will add to, a line of L2 for every 32. */
__device__ inline void prefetch_direct(const ReduceParams &p, const ReduceTile &tile, int warp)
{
    const bool runs_down = p.runs_down;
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

/* A thread's sums go in pairs. Where the result runs across, a pair is one access. Where it runs
 * down, a pair is 8 rows apart, and neighbouring lanes fill the gap. */
template <typename U, bool runs_down>
__device__ inline void store_pairs(const ReduceParams &p, const ReduceTile &tile, int warp,
                                   const float (&sums)[tile_sums])
{
    struct alignas(2 * sizeof(U)) Pair {
        U first, second;
    };
    constexpr int batch = 16; /* pairs in flight at once */
    const int down = tile.down * tile_height + warp * 16 + threadIdx.x % 32 / 4;
    const int across = tile.across * tile_width + threadIdx.x % 4 * 2;
    const int rows_left = p.a.width - down, columns_left = p.b.width - across;
    const int64_t stride = p.out_stride[runs_down ? 2 : 1];
    U *corner = static_cast<U *>(p.out) + tile.group * p.out_stride[0] + down * p.out_stride[1] +
                across * p.out_stride[2];
#pragma unroll
    for (int first = 0; first < tile_sums / 2; first += batch) {
        const auto at = [&](int i) {
            return corner +
                   (runs_down ? (i / 2 * 8 + i % 2) * stride : i % 2 * 8 * stride + i / 2 * 8);
        };
        const auto exists = [&](int i, int lower) {
            return (runs_down ? lower : i % 2) * 8 < rows_left &&
                   (first + i) / 2 * 8 + (runs_down ? i % 2 : 0) < columns_left;
        };
        Pair pairs[batch] = {};
#pragma unroll
        for (int i = 0; i < batch && p.accumulate; i++) {
            if (!runs_down && exists(i, 0))
                pairs[i] = *reinterpret_cast<const Pair *>(at(i));
            if (runs_down && exists(i, 0))
                pairs[i].first = at(i)[0];
            if (runs_down && exists(i, 1))
                pairs[i].second = at(i)[8];
        }
#pragma unroll
        for (int i = 0; i < batch; i++) {
            const float *own = sums + (first + i) / 2 * 4 + i % 2 * (runs_down ? 1 : 2);
            const Pair pair = {narrow<U>(widen(pairs[i].first) + own[0]),
                               narrow<U>(widen(pairs[i].second) + own[runs_down ? 2 : 1])};
            if (!runs_down && exists(i, 0))
                *reinterpret_cast<Pair *>(at(i)) = pair;
            if (runs_down && exists(i, 0))
                at(i)[0] = pair.first;
            if (runs_down && exists(i, 1))
                at(i)[8] = pair.second;
        }
        corner = at(batch);
    }
}

template <typename U>
__device__ inline void store_direct(const ReduceParams &p, const ReduceTile &tile, int warp,
                                    const float (&sums)[tile_sums])
{
    if (p.runs_down)
        store_pairs<U, true>(p, tile, warp, sums);
    else
        store_pairs<U, false>(p, tile, warp, sums);
}

} // namespace moe::sm90
#endif
