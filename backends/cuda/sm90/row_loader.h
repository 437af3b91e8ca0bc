/* The row GEMM's loader: A is a tile's input rows, and B its expert's weights. */
#ifndef MOE_SM90_ROW_LOADER_H
#define MOE_SM90_ROW_LOADER_H

#include "backends/cuda/sm90/claims.h"
#include "backends/cuda/sm90/row_params.h"

namespace moe::sm90
{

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
        tile = {expert, first_row, height, turn.across};
        shared = turn.shared;
        slot = p.in.slot_of(first_row + own_line());
    }

    __device__ static int own_line()
    {
        const int lane = threadIdx.x % 32;
        return lane / 4 * lines_per_copy + threadIdx.x / 32 * 4 + lane % 4;
    }
};

/* A thread's packs of a tile's gathered rows. */
struct GatheredRows {
    static constexpr int copies = tile_height / lines_per_copy;
    static constexpr int copy_bytes = lines_per_copy * line_bytes;
    const int line = threadIdx.x / 8;
    const int pack = threadIdx.x % 8;
    const char *from[copies];

    __device__ GatheredRows(const Source &in, uint32_t slot)
    {
        const uint32_t place = in.place_of(slot);
#pragma unroll
        for (int i = 0; i < copies; i++)
            from[i] = in.vector_at(port::shuffle(place, 4 * i + line % 4)) + 16 * pack;
        advance(0);
    }

    __device__ void advance(int columns)
    {
#pragma unroll
        for (const char *&address : from)
            keep(address += 2 * columns);
    }

    template <int count>
    __device__ void copy_whole(uint32_t to) const
    {
#pragma unroll
        for (int i = 0; i < count; i++)
            copy_pack(to + i * copy_bytes, from[i]);
    }

    /* The step that starts at `column`. Rows past the last may come too: nothing stores theirs. */
    __device__ void copy(const Source &in, uint32_t to, int rows, int column) const
    {
        to += swizzled(line, pack);
        if (__builtin_expect(column + box > in.width, false)) {
            const int bytes = in.bytes_at(column + 8 * pack);
#pragma unroll
            for (int i = 0; i < copies; i++)
                copy_pack(to + i * copy_bytes, bytes ? from[i] : in.data, bytes);
        } else if (rows > box) {
            copy_whole<copies>(to);
        } else if (rows > lines_per_copy) {
            copy_whole<copies / 2>(to);
        } else {
            copy_whole<1>(to);
        }
    }
};

/* Boxes of 16-bit weights. quant/boxes.h has those of codes. */
template <bool transposed>
struct PlainBoxes {
    static constexpr int depth = box;
    static constexpr int bytes = box_bytes;
    static constexpr int storing_lanes = 0;
    static constexpr bool copies_scales = false;

    __device__ PlainBoxes(const RowParams &, const RowTile &, int)
    {
    }

    __device__ static int2 corner(int at, int column)
    {
        return transposed ? int2{column, at} : int2{at, column};
    }
};

/* Loads the steps of a tile's weights, or `is_low` those of its adapter. Calls `meanwhile` once
 * the tile's first step is on its way. */
template <typename Boxes, bool gathered, bool is_low, typename Meanwhile>
__device__ inline void load_steps(const RowParams &p, Ring &ring, const FoundTile &found, int warp,
                                  Meanwhile meanwhile)
{
    const RowTile &tile = found.tile;
    const Source &in = is_low ? p.low_in : p.in;
    const int steps = is_low ? p.low_steps : p.weight_steps;
    const int end = is_low ? in.width : p.depth;
    Boxes boxes(p, tile, warp);
    const Share share(warp, found.shared, gathered ? 0 : ceil_div(tile.rows, box),
                      2 * p.columns.halves_in(tile.across));
    const int column = p.columns.start_of(tile.across, warp);
    const int row = tile.first_row + share.a_index * box;
    const CUtensorMap *weight = (is_low ? p.low_weight : p.weight) + p.columns.run_of(warp);
    GatheredRows rows(in, is_low ? tile.first_row + FoundTile::own_line() : found.slot);
    int depth = 0;     /* in the weight */
    int in_column = 0; /* the same, in the input */
#pragma unroll 1
    for (int step = 0; step < steps; step++, ring.step++) {
        ring.wait_until_empty();
        if (elect_one()) {
            if (!is_low && step == 0 && warp == 0)
                ring.post(tile);
            const int2 corner = Boxes::corner(depth, column);
            share.load_b(ring, *weight, corner.x, corner.y, tile.expert);
            if (!gathered)
                share.load_a(ring, in.boxes, in_column, row);
            share.announce(ring, !gathered, Boxes::bytes);
        }
        if (gathered)
            rows.copy(in, ring.a(), tile.rows, in_column);
        if constexpr (Boxes::copies_scales)
            boxes.copy_scales(ring, found.slot, step);
        if (gathered || Boxes::copies_scales)
            barrier_arrive_after_copies(ring.full());
        if constexpr (Boxes::storing_lanes > 0) {
            boxes.store_scales(ring);
            boxes.fetch_scales(depth + box);
        }

        const int columns = lesser(end - depth, Boxes::depth);
        in_column += columns;
        if (gathered)
            rows.advance(columns);
        if ((depth += Boxes::depth) >= end) {
            depth = 0;
            weight++;
        }
        if (__builtin_expect(!is_low && step == 0, false))
            meanwhile();
    }
}

template <typename Boxes, typename Low, bool gathered, typename Meanwhile>
__device__ inline void load_row_tile(const RowParams &p, Ring &ring, const FoundTile found,
                                     int warp, Meanwhile meanwhile)
{
    load_steps<Boxes, gathered, false>(p, ring, found, warp, meanwhile);
    if constexpr (!is_same<Low, void>) {
        if (__builtin_expect(p.low_steps > 0, false))
            load_steps<Low, gathered, true>(p, ring, found, warp, meanwhile);
    }
}

template <typename Boxes, typename Low, bool gathered>
__device__ inline void load_row_tiles(const RowParams &p, int warp)
{
    Ring ring;
    ExpertWalk walk;
    Claims claims = {p.counter};
    const auto claim = [&] {
        const int turn = claims.take();
        claims.request();
        return FoundTile(p, walk, turn);
    };
    claims.request();
    FoundTile next = claim();
    while (next.tile.expert >= 0)
        load_row_tile<Boxes, Low, gathered>(p, ring, next, warp, [&] { next = claim(); });
    post_last_tile(ring, next.tile, gathered || Boxes::copies_scales, warp, Boxes::storing_lanes);
}

/* `Low` is the Boxes of an adapter, if the kernel takes one. */
template <typename Boxes, typename Low = void>
__device__ inline void load_rows(const RowParams &p, int warp)
{
    if (p.in.gathered)
        load_row_tiles<Boxes, Low, true>(p, warp);
    else
        load_row_tiles<Boxes, Low, false>(p, warp);
}

} // namespace moe::sm90
#endif
