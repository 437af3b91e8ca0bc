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
    int splits; /* of each expert's rows */
    int tiles_down;
    int tiles_across;
    int turns_per_group;

    /* For outputs that go straight from the registers. */
    void *out;
    int64_t out_stride[3]; /* by group, down and across */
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

/* A turn lasts as long as its expert has rows. So the largest expert goes first, and the clusters
 * that take its last few turns sit out as many rounds of the rest as one of those turns is worth.
 */
struct ReduceWalk {
    const ReduceParams &p;
    unsigned largest = 0;
    unsigned all_return; /* the first turn after those rounds */
    unsigned turn = cluster();

    __device__ explicit ReduceWalk(const ReduceParams &params) : p(params)
    {
        unsigned rounds = 1;
        if (p.splits == 1 && p.map.experts > 1) {
            constexpr int overhead = box; /* of a tile, in rows */
            unsigned most = 0;
            for (int expert = threadIdx.x % 32; expert < p.map.experts; expert += 32) {
                const unsigned rows = p.map.rows_of(expert).size();
                largest = rows > most ? expert : largest;
                most = greater(most, rows);
            }
            const unsigned own = most;
            most = __reduce_max_sync(~0u, own);
            largest = __reduce_max_sync(~0u, own == most ? largest : 0);
            const unsigned all = greater<unsigned>(p.map.all_rows().size(), most);
            const unsigned usual = (all - most) / (p.map.experts - 1) + overhead;
            rounds = clamp((most + overhead + usual / 2) / usual, 1u, 1u << 20);
        }
        all_return = uniform(p.turns_per_group + rounds * free_clusters());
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
        const int group = position == 0 ? largest : position - (position <= largest);
        const Span rows = rows_of_group(p, group);
        const Turn own = find_turn(turn % each, p.tiles_down, p.tiles_across);
        *first_row = rows.begin;
        *shared = own.shared;

        if (turn < each - each % clusters() || turn >= all_return)
            turn += clusters();
        else if (turn >= each && turn + free_clusters() < all_return)
            turn += free_clusters();
        else
            turn = all_return + cluster();
        return {group, rows.size(), own.down, own.across};
    }
};

} // namespace moe::sm90
#endif
