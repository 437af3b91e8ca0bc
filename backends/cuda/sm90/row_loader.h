/* The row GEMM's loader: A is a tile's input rows, and B its expert's weights. */
#ifndef MOE_SM90_ROW_LOADER_H
#define MOE_SM90_ROW_LOADER_H

#include "backends/cuda/sm90/row_params.h"

namespace moe::sm90
{

/* The boxes of one step. Rows that belong to the next expert may come too: nothing stores theirs.
 */
template <bool transposed>
__device__ inline void load_row_boxes(const RowParams &p, const Ring &ring, const RowTile &tile,
                                      bool shared, int weight, int depth)
{
    const int in_boxes = p.in.gathered ? 0 : ceil_div(tile.rows, box);
    const int weight_boxes = 2 * p.columns.halves_in(tile.across);
    barrier_expect(ring.full(), (in_boxes + weight_boxes) * box_bytes);
    for (int i = 0; i < in_boxes; i++)
        load_box(ring.a() + i * box_bytes, p.in.boxes, weight * p.depth + depth,
                 tile.first_row + i * box, 0, ring.full());
#pragma unroll 1
    for (int i = shared ? blockIdx.x % cluster_size : 0; i < weight_boxes; i += 1 + shared) {
        const CUtensorMap &map = p.weight[weight + p.columns.run_of(i)];
        const int column = p.columns.start_of(tile.across, i);
        const int inner = transposed ? column : depth;
        const int outer = transposed ? depth : column;
        if (shared)
            load_box_for_both(ring.b() + i * box_bytes, map, inner, outer, tile.expert,
                              ring.full());
        else
            load_box(ring.b() + i * box_bytes, map, inner, outer, tile.expert, ring.full());
    }
}

/* A tile that is found while the one before it loads, so that its slots have time to arrive. */
struct FoundTile {
    RowTile tile;
    bool shared;
    uint32_t slot; /* a warp's lanes hold those of its 32 lines */

    __device__ FoundTile(const RowParams &p, ExpertWalk &walk, int index)
        : tile{-1, 0, 0, 0}, shared(false), slot(0)
    {
        int expert;
        Span rows;
        if (!walk.find(p.map, p.columns.tiles, &index, &expert, &rows))
            return;
        const Turn turn = find_turn(index, ceil_div(rows.size(), tile_height), p.columns.tiles);
        const int first_row = rows.begin + turn.down * tile_height;
        const int height =
            turn.across < p.columns.tiles ? lesser(rows.end - first_row, tile_height) : 0;
        const int lane = threadIdx.x % 32;
        tile = {expert, first_row, height, turn.across};
        shared = turn.shared;
        slot =
            p.in.slot_of(first_row + lane / 4 * lines_per_copy + threadIdx.x / 32 * 4 + lane % 4);
    }
};

/* Calls `meanwhile` once the tile's first step is on its way. */
template <bool transposed, typename Meanwhile>
__device__ inline void load_row_tile(const RowParams &p, Ring &ring, const FoundTile found,
                                     int warp, Meanwhile meanwhile)
{
    constexpr int copies = tile_height / lines_per_copy;
    const RowTile &tile = found.tile;
    const int line = threadIdx.x / 8;
    const int pack = threadIdx.x % 8;
    const char *vectors[copies];
#pragma unroll
    for (int i = 0; i < copies; i++)
        vectors[i] = p.in.vector_of(port::shuffle(found.slot, 4 * i + line % 4));
#pragma unroll 1
    for (int step = 0; step < p.steps; step++, ring.step++) {
        const int weight = step >= p.steps_per_weight;
        const int depth = (step - weight * p.steps_per_weight) * box;
        ring.wait_until_empty();
        if (warp == 0 && elect_one()) {
            if (step == 0)
                ring.post(tile);
            load_row_boxes<transposed>(p, ring, tile, found.shared, weight, depth);
        }
        if (p.in.gathered) {
            const int column = weight * p.depth + depth + 8 * pack;
            const int bytes = p.in.bytes_at(column);
            const uint32_t offset = bytes ? 2u * column : 0;
            const uint32_t to = ring.a() + swizzled(line, pack);
#pragma unroll
            for (int i = 0; i < copies; i++)
                if (line + i * lines_per_copy < tile.rows)
                    copy_pack(to + i * lines_per_copy * line_bytes, vectors[i] + offset, bytes);
            barrier_arrive_after_copies(ring.full());
        }
        if (step == 0)
            meanwhile();
    }
}

template <bool transposed>
__device__ inline void load_rows(const RowParams &p, int warp)
{
    Ring ring;
    ExpertWalk walk;
    int turn = blockIdx.x / cluster_size;
    FoundTile next(p, walk, turn);
    while (next.tile.expert >= 0)
        load_row_tile<transposed>(p, ring, next, warp, [&] {
            next = FoundTile(p, walk, turn += gridDim.x / cluster_size);
        });
    post_last_tile(ring, next.tile, p.in.gathered, warp);
}

} // namespace moe::sm90
#endif
