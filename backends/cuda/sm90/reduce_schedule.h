/* The reduction GEMM's arguments on the device, and which tiles a block takes. */
#ifndef MOE_SM90_REDUCE_SCHEDULE_H
#define MOE_SM90_REDUCE_SCHEDULE_H

#include "backends/cuda/sm90/claims.h"
#include "backends/cuda/sm90/source.h"

namespace moe::sm90
{

struct ReduceParams {
    Source a; /* its columns run down a tile */
    Source b;
    CUtensorMap out_boxes;
    RowMap map;
    uint32_t *counter; /* see claims.h */
    int splits;        /* of each expert's rows */
    bool is_sorted;    /* the experts go by falling size */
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

/* A warpgroup's part of an fp32 result moves in quarters of two boxes. */
constexpr int wide_quarters = 4;
constexpr int wide_line = line_bytes / sizeof(float);

/* How far across and down that part box i of a quarter is. */
__device__ inline int2 wide_corner(const ReduceParams &p, int quarter, int i)
{
    return p.runs_down ? int2{quarter * box, i * wide_line}
                       : int2{quarter * box + i * wide_line, 0};
}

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
 * as many as others. So turns are claimed from the longest down. This gives the block's tile of
 * one, with its first row and whether it shares B. */
__device__ inline ReduceTile tile_of_turn(const ReduceParams &p, unsigned turn, int *first_row,
                                          bool *shared)
{
    const unsigned position = turn / p.turns_per_group;
    if (position >= p.splits * p.map.experts)
        return {-1, 0, 0, p.tiles_across};
    const int group = p.is_sorted ? uniform(shared_state().order[position]) : position;
    const Span rows = rows_of_group(p, group);
    const Turn own = find_turn(turn % p.turns_per_group, p.tiles_down, p.tiles_across);
    *first_row = rows.begin;
    *shared = own.shared;
    return {group, rows.size(), own.down, own.across};
}

} // namespace moe::sm90
#endif
