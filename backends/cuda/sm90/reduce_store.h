/* How a tile of the reduction GEMM leaves. */
#ifndef MOE_SM90_REDUCE_STORE_H
#define MOE_SM90_REDUCE_STORE_H

#include "backends/cuda/sm90/reduce_schedule.h"

namespace moe::sm90
{

/* By the copy engine: in 16 bits, contiguous across the tile or down it, or in fp32. Or else
 * straight from the registers. */
enum class Store { across, down, wide, direct };

/* A warpgroup's result leaves two boxes at a time. `fill(staging)` writes them, and `corner(i)`
 * says how far across and down the warpgroup's part of the tile box i is. */
template <typename Fill, typename Corner>
__device__ inline void send_boxes(const ReduceParams &p, const ReduceTile &tile, int warp,
                                  bool runs_down, Fill fill, Corner corner)
{
    const int warpgroup = warp / 4;
    const uint32_t staging = shared_address(shared_state().staging[4 * warpgroup]);
    if (warp % 4 == 0)
        wait_for_box_reads();
    sync_warpgroup(warpgroup);
    fill(staging);
    publish_shared();
    sync_warpgroup(warpgroup);
    if (warp % 4 != 0 || !elect_one())
        return;
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const int across = tile.across * tile_width + corner(i).x;
        const int down = tile.down * tile_height + warpgroup * box + corner(i).y;
        const int inner = runs_down ? down : across, outer = runs_down ? across : down;
        if (across < p.b.width && p.accumulate && !p.is_wide)
            add_box(p.out_boxes, inner, outer, tile.group, staging + i * box_bytes);
        else if (across < p.b.width)
            store_box(p.out_boxes, inner, outer, tile.group, staging + i * box_bytes);
    }
}

/* What is left of a warpgroup's last result, which leaves in two parts during the next tile. Here
 * it is all of it, rounded. */
template <typename T, Store how>
struct Leftover {
    const ReduceParams &p;
    const int warp;
    ReduceTile tile = {};
    int halves = 0;
    uint32_t words[tile_sums / 2] = {};

    __device__ void take(const float (&sums)[tile_sums])
    {
        round_sums<T, tile_sums / 2>(words, sums);
    }

    template <int half>
    __device__ void store() const
    {
        const int lane = threadIdx.x % 32;
        const auto fill = [&](uint32_t staging) {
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
        };
        if (half < halves)
            send_boxes(p, tile, warp, how == Store::down, fill, [](int i) {
                return int2{(2 * half + i) * box, 0};
            });
    }
};

constexpr int quarter_sums = tile_sums / wide_quarters;

/* Calls visit(address, i, runs_down) for a thread's sums of a quarter, whose two boxes are at
 * `boxes`. Where the result runs across, sums i and i + 1 are neighbours, and it skips the odd. */
template <typename Visit>
__device__ inline void each_wide_place(const ReduceParams &p, int warp, uint32_t boxes, Visit visit)
{
    uint32_t lane = threadIdx.x % 32;
    keep(lane); /* or its addresses would hold registers throughout the tile */
    const auto each = [&](bool runs_down) {
#pragma unroll
        for (int i = 0; i < quarter_sums; i += runs_down ? 1 : 2) {
            const unsigned down = warp % 4 * 16 + i / 2 % 2 * 8 + lane / 4;
            const unsigned across = i / 4 * 8 + lane % 4 * 2 + i % 2;
            const unsigned inner = runs_down ? down : across;
            visit(boxes + (runs_down ? warp % 4 / 2 : i / 16) * box_bytes + inner % 4 * 4 +
                      swizzled(runs_down ? across : down, inner % wide_line / 4),
                  i, runs_down);
        }
    };
    p.runs_down ? each(true) : each(false);
}

/* Adds what the result holds, which follows the tile's steps through the ring. */
__device__ inline void add_loaded_result(const ReduceParams &p, Reader &ring, int warp, int halves,
                                         float (&sums)[tile_sums])
{
#pragma unroll
    for (int quarter = 0; quarter < wide_quarters; quarter++) {
        float *const own = sums + quarter * quarter_sums;
        ring.wait_until_full();
        if (quarter / 2 < halves)
            each_wide_place(p, warp, ring.b() + warp / 4 * 2 * box_bytes,
                            [&](uint32_t at, int i, bool runs_down) {
                                if (runs_down) {
                                    own[i] += bit_cast<float>(load_shared<4>(at));
                                } else {
                                    const uint2 two = load_shared_words(at);
                                    own[i] += bit_cast<float>(two.x);
                                    own[i + 1] += bit_cast<float>(two.y);
                                }
                            });
        ring.step++;
        ring.release_previous();
    }
}

/* In fp32 the registers can keep only the second half, so the first leaves at once. */
template <typename T>
struct Leftover<T, Store::wide> {
    const ReduceParams &p;
    const int warp;
    ReduceTile tile = {};
    int halves = 0;
    float kept[2 * quarter_sums] = {};

    __device__ void take(const float (&sums)[tile_sums])
    {
#pragma unroll
        for (int quarter = 0; quarter < 2 && halves > 0; quarter++)
            send(quarter, sums + quarter * quarter_sums);
#pragma unroll
        for (int i = 0; i < 2 * quarter_sums; i++)
            kept[i] = sums[2 * quarter_sums + i];
    }

    template <int part>
    __device__ void store() const
    {
        if (halves == 2)
            send(2 + part, kept + part * quarter_sums);
    }

  private:
    __device__ void send(int quarter, const float *sums) const
    {
        const auto store = [&](uint32_t at, int i, bool runs_down) {
            if (runs_down)
                store_shared_word(at, bit_cast<uint32_t>(sums[i]));
            else
                store_shared_words(at, bit_cast<uint32_t>(sums[i]),
                                   bit_cast<uint32_t>(sums[i + 1]));
        };
        send_boxes(
            p, tile, warp, p.runs_down,
            [&](uint32_t staging) { each_wide_place(p, warp, staging, store); },
            [&](int i) { return wide_corner(p, quarter, i); });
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
