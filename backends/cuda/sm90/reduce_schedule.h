/* The reduction GEMM's arguments on the device, and which tiles a block takes. */
#ifndef MOE_SM90_REDUCE_SCHEDULE_H
#define MOE_SM90_REDUCE_SCHEDULE_H

#include "backends/cuda/sm90/source.h"

namespace moe::sm90
{

struct ReduceParams {
    Source a; /* its columns run down a tile */
    Source b;
    CUtensorMap out_boxes;
    RowMap map;
    int splits;     /* of each expert's rows */
    bool is_sorted; /* the experts go by falling size */
    int tiles_down;
    int tiles_across;
    int turns_per_group;
    const float *factors; /* optional, and only beside fp16 */

    /* For outputs that go straight from the registers. */
    void *out;
    int64_t out_stride[3]; /* by group, down and across */
    bool runs_down;
    bool is_wide;
    bool accumulate;
};

/* A group is one split of one expert. A tile with none is the last. */
struct ReduceTile {
    int group;
    int rows;
    int down;
    int across;

    __device__ int steps() const
    {
        return greater(ceil_div(rows, box), 1);
    }

    /* How many instructions deep the last step is. Even no rows take one, to give zeros. */
    __device__ int last_parts() const
    {
        return greater(ceil_div(rows - (steps() - 1) * box, instruction_depth), 1);
    }

    /* Whether the only step is ragged. It then has no rows of its own to move back over. */
    __device__ bool is_short() const
    {
        return rows < box && (rows == 0 || rows % instruction_depth != 0);
    }

    /* How many rows the last step moves back. */
    __device__ int overlap() const
    {
        return rows < box ? 0 : -rows & (instruction_depth - 1);
    }

    __device__ int halves(const ReduceParams &p) const
    {
        const int columns = p.b.width - across * tile_width;
        return (columns > 0) + (columns > tile_width / 2);
    }

    __device__ int a_boxes(const ReduceParams &p) const
    {
        return halves(p) ? lesser(ceil_div(p.a.width - down * tile_height, box), 2) : 0;
    }
};

__device__ inline Span rows_of_group(const ReduceParams &p, int group)
{
    if (p.splits == 1)
        return p.map.rows_of(group);
    const Span all = p.map.rows_of(group % p.map.experts);
    const int64_t each = int64_t(ceil_div(ceil_div(all.size(), p.splits), box)) * box;
    const int64_t begin = all.begin + group / p.map.experts * each;
    return {int(lesser<int64_t>(begin, all.end)), int(lesser<int64_t>(begin + each, all.end))};
}

/* Has the whole block list the experts in `order`, largest first. */
__device__ inline void sort_experts(const RowMap &map)
{
    constexpr unsigned most_rows = UINT32_MAX / most_sorted;
    uint32_t *keys = reinterpret_cast<uint32_t *>(shared_state().staging);
    const int quads = ceil_div(map.experts, 4);
    for (int expert = threadIdx.x; expert < 4 * quads; expert += block_threads) {
        const unsigned rows = expert < map.experts ? map.rows_of(expert).size() : 0;
        keys[expert] = lesser(rows, most_rows) * most_sorted + (most_sorted - 1 - expert);
    }
    __syncthreads();
    for (int expert = threadIdx.x; expert < map.experts; expert += block_threads) {
        const uint32_t own = keys[expert];
        int rank = 0;
#pragma unroll 4
        for (int i = 0; i < quads; i++) {
            const uint4 other = reinterpret_cast<const uint4 *>(keys)[i];
            rank += (other.x > own) + (other.y > own) + (other.z > own) + (other.w > own);
        }
        shared_state().order[rank] = uint16_t(expert);
    }
    __syncthreads();
}

/* A turn lasts as long as its expert has rows, and a router may give some experts hundreds of times
 * as many as others. So turns are dealt out from the longest down, to and fro along the clusters.
 * The largest expert may dwarf the next: the clusters that take its last few turns first sit out as
 * many rounds as one of those turns is worth. */
struct ReduceWalk {
    const ReduceParams &p;
    unsigned all_return; /* the first turn after those rounds */
    unsigned turn = cluster();
    unsigned stride = 2 * cluster() + 1; /* from there on */

    __device__ explicit ReduceWalk(const ReduceParams &params) : p(params)
    {
        constexpr unsigned overhead = box; /* of a tile, in rows */
        const auto cost = [&](int position) {
            return p.is_sorted ? p.map.rows_of(group_at(position)).size() + overhead : 1;
        };
        const unsigned most = cost(0), usual = cost(1);
        const unsigned rounds = clamp((most + usual / 2) / usual, 1u, 1u << 20);
        all_return = uniform(p.turns_per_group + rounds * free_clusters());
    }

    __device__ int group_at(unsigned position) const
    {
        return p.is_sorted ? uniform(shared_state().order[position]) : position;
    }

    __device__ static unsigned cluster()
    {
        return blockIdx.x / cluster_size;
    }

    __device__ static unsigned clusters()
    {
        return gridDim.x / cluster_size;
    }

    __device__ unsigned free_clusters() const
    {
        return clusters() - p.turns_per_group % clusters();
    }

    /* The block's next tile, with its first row and whether it shares B. */
    __device__ ReduceTile next(int *first_row, bool *shared)
    {
        const unsigned each = p.turns_per_group;
        const unsigned position = turn / each;
        if (position >= p.splits * p.map.experts)
            return {-1, 0, 0, p.tiles_across};
        const int group = group_at(position);
        const Span rows = rows_of_group(p, group);
        const Turn own = find_turn(turn % each, p.tiles_down, p.tiles_across);
        *first_row = rows.begin;
        *shared = own.shared;

        if (turn >= all_return) {
            turn += stride;
            stride = 2 * clusters() - stride;
        } else if (turn < each - each % clusters()) {
            turn += clusters();
        } else if (turn >= each && turn + free_clusters() < all_return) {
            turn += free_clusters();
        } else {
            turn = all_return + clusters() - 1 - cluster();
        }
        return {group, rows.size(), own.down, own.across};
    }
};

} // namespace moe::sm90
#endif
