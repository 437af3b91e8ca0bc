/* Which strips a block takes. Every block lists the tiles of rows that exist, from the plan or from
 * the ids, and takes an equal share of their strips' cost. So no block is idle, however few experts
 * are in use. */
#ifndef MOE_GPU_STREAM_SHARE_H
#define MOE_GPU_STREAM_SHARE_H

#include "backends/gpu/stream/params.h"

namespace moe::streaming
{

static_assert(threads >= most_ids);

/* In shared memory. Every thread calls `find`, and later `list_rows`. A tile's place here is its
 * number modulo most_tiles. */
struct Share {
    RowList<float, most_rows> lists[most_tiles];
    int counts[most_tiles]; /* 0 for a place that is not in use */
    int firsts[most_tiles]; /* a tile's first row, or by ids its first slot */
    int numbers[most_tiles];
    Span strips[most_tiles];
    alignas(16) int ids[threads]; /* -1 if absent */

    /* Sets each tile's expert and count. It reads only the map. */
    template <typename P>
    __device__ Run find(const P &p)
    {
        if (threadIdx.x < most_tiles)
            counts[threadIdx.x] = 0;
        if (p.ids.data)
            find_by_ids(p);
        else
            find_in_plan(p);
        __syncthreads();
        Run run = {0, 0};
#pragma unroll
        for (int tile = 0; tile < most_tiles; tile++) {
            if (counts[tile] == 0)
                continue;
            if (run.strips_left == 0 || numbers[tile] < numbers[run.tile])
                run = {run.strips_left, strips[tile].begin, tile};
            run.strips_left += strips[tile].size();
        }
        return {uniform(run.strips_left), uniform(run.first_strip), uniform(run.tile)};
    }

    template <typename P>
    __device__ void list_rows(const P &p)
    {
        const int tile = warp_in_block();
        if (tile < most_tiles && p.ids.data)
            list_by_ids(p, tile);
        else if (tile < most_tiles && lane_index() < counts[tile])
            list_planned(p, tile);
        __syncthreads();
    }

  private:
    /* each_tile(visit) calls visit(expert, first, count) for the tiles that this thread has found.
     * Offsets that do not rise may make more than the launch has room for, and those are left out.
     */
    template <typename P, typename EachTile>
    __device__ void divide(const P &p, EachTile each_tile)
    {
        const auto cost_of = [](int count) { return unsigned(strip_cost + (count - 1) / 8); };
        uint64_t own = 0, all; /* tiles in the high word, and a strip of each in the low one */
        each_tile([&](int, int, int count) { own += uint64_t(1) << 32 | cost_of(count); });
        const uint64_t before = block_scan<threads>(own, &all);
        const unsigned total = lesser(unsigned(all), p.most_cost) * p.column_tiles;
        const unsigned each = total / gridDim.x, more = total % gridDim.x;
        const unsigned begin = blockIdx.x * each + lesser<unsigned>(blockIdx.x, more);
        const unsigned end = begin + each + (blockIdx.x < more);
        int number = int(before >> 32);
        unsigned reached = unsigned(before) * p.column_tiles;
        each_tile([&](int expert, int first, int count) {
            const unsigned cost = cost_of(count), next = reached + cost * p.column_tiles;
            const auto strip_at = [&](unsigned at) {
                return int(ceil_div(clamp(at, reached, next) - reached, cost));
            };
            if (number < p.row_tiles && reached < end && begin < next &&
                strip_at(begin) < strip_at(end)) {
                const int tile = number % most_tiles;
                lists[tile].expert = expert;
                counts[tile] = count;
                firsts[tile] = first;
                numbers[tile] = number;
                strips[tile] = {strip_at(begin), strip_at(end)};
            }
            number++;
            reached = next;
        });
    }

    /* A thread takes a run of experts. */
    template <typename P>
    __device__ void find_in_plan(const P &p)
    {
        const Span experts = Span{0, p.map.experts}.part(threadIdx.x, threads);
        divide(p, [&](auto visit) {
            for (int expert = experts.begin; expert < experts.end; expert++) {
                for (Span rows = p.map.rows_of(expert); rows.size() > 0; rows.begin += p.tile_rows)
                    visit(expert, rows.begin, lesser(rows.size(), p.tile_rows));
            }
        });
    }

    template <typename P>
    __device__ static int row_of(const P &p, int slot)
    {
        return p.map.slot_to_row ? p.map.slot_to_row[slot] : slot;
    }

    /* A thread takes a slot. An expert's first slot starts a tile, and so on for every tile_rows.
     */
    template <typename P>
    __device__ void find_by_ids(const P &p)
    {
        const int slot = threadIdx.x;
        int id = -1;
        if (slot < p.map.rows) {
            const int row = row_of(p, slot);
            id = int(p.ids.load_below(p.ids.at_slot(slot), p.map.experts));
            id = Span{0, p.map.rows}.holds(row) ? id : -1;
        }
        ids[slot] = id;
        __syncthreads();
        int earlier = 0, all = 0;
        for (int first = 0; first < p.map.rows && id >= 0; first += 4) {
            const Pack<float> four = *reinterpret_cast<const Pack<float> *>(ids + first);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                all += int(four.words[i]) == id;
                earlier += int(four.words[i]) == id && first + i < slot;
            }
        }
        divide(p, [&](auto visit) {
            if (id >= 0 && earlier % p.tile_rows == 0)
                visit(id, slot, lesser(all - earlier, p.tile_rows));
        });
    }

    template <typename P>
    __device__ void enter(const P &p, int tile, int position, int row, int slot)
    {
        RowList<float, most_rows> &list = lists[tile];
        list.row[position] = row;
        list.in[position] = p.map.place(p.in_at, row, slot);
        list.out[position] = p.map.place(p.out_at, row, slot);
        list.scale[position] = p.scale.load_slot(slot, 1.0f);
    }

    template <typename P>
    __device__ void list_planned(const P &p, int tile)
    {
        const int row = firsts[tile] + lane_index();
        const bool needs_slot = p.in_at != MOE_AT_ROW || p.out_at != MOE_AT_ROW || p.scale.data;
        enter(p, tile, lane_index(), row, needs_slot ? p.map.slot_of(row) : 0);
    }

    template <typename P>
    __device__ void list_by_ids(const P &p, int tile)
    {
        for (int found = 0, slot = firsts[tile] + lane_index(); found < counts[tile];
             slot += warp) {
            const bool is_ours = slot < p.map.rows && ids[slot] == lists[tile].expert;
            const LaneMask ours = port::ballot(is_ours);
            const int position = found + count_lanes_below(ours);
            if (is_ours && position < counts[tile])
                enter(p, tile, position, row_of(p, slot), slot);
            found += count_lanes(ours);
        }
    }
};

/* The first item of a run. It is as wide as the format allows, which reads the inputs least often.
 * With fewer strips than warps it is deep instead, as far as its inputs fit. */
struct Item : Run {
    int strips = 0; /* none after the last item */
    int count = 0;  /* of rows */
    int deep_log2 = 0;

    template <typename P>
    __device__ Item(const P &p, const Share &share, const Run &run) : Run(run)
    {
        constexpr int cheap_rounds = 12; /* to leave idle, where another item would cost more */
        if (strips_left <= 0)
            return;
        strips = lesser(lesser(warps, p.column_tiles - first_strip), strips_left);
        count = uniform(share.counts[tile]);
#pragma unroll 1
        while ((deep_log2 < p.least_deep_log2 ||
                (across() - strips) * p.rounds > (strips <= across() / 2 ? 0 : cheap_rounds)) &&
               1 << deep_log2 < p.rounds && count << (deep_log2 + 1) <= p.input_room)
            deep_log2++;
        strips = lesser(strips, across());
    }

    template <typename P>
    __device__ Item next(const P &p, const Share &share) const
    {
        const bool ends_tile = first_strip + strips == p.column_tiles;
        return {p,
                share,
                {strips_left - strips, ends_tile ? 0 : first_strip + strips,
                 (tile + ends_tile) % most_tiles}};
    }

    __device__ int across() const
    {
        return warps >> deep_log2;
    }

    __device__ int strip_of(int own_warp) const
    {
        return own_warp & (across() - 1);
    }

    __device__ int round_of(int own_warp) const
    {
        return own_warp >> (warps_log2 - deep_log2);
    }
};

} // namespace moe::streaming
#endif
