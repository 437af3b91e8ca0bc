/* The reduction GEMM's loader. A step is 64 of an expert's rows, as the lines of both operands'
 * boxes.
 *
 * The copy engine cannot stop where the next expert's rows begin, and those may hold NaN. So a
 * ragged last step moves back until its instructions end with the expert's rows, and A is copied
 * pack by pack, with zeros for the rows that are thus seen twice. An expert with too few rows to
 * move back has both operands copied, and padded with zeros. */
#ifndef MOE_SM90_REDUCE_LOADER_H
#define MOE_SM90_REDUCE_LOADER_H

#include "backends/cuda/sm90/reduce_schedule.h"

namespace moe::sm90
{

constexpr int step_copies = box / lines_per_copy;
constexpr int steps_per_run = 4;

/* A few steps of a tile. The slots of A's rows are fetched a run ahead, spread over each warp's
 * lanes, as a fetch takes about as long as a step. */
struct Run {
    ReduceTile tile;
    int first_row; /* the tile's */
    bool shared;
    int first_step;
    uint32_t slots[steps_per_run / 2];

    __device__ uint32_t row_of(int step) const
    {
        return uint32_t(first_row) + step * box - (step == tile.steps() - 1 ? tile.overlap() : 0);
    }

    __device__ void fetch_slots(const Source &a)
    {
        const int lane = threadIdx.x % 32;
        const int line = lane % 16 / 4 * lines_per_copy + threadIdx.x / 32 * 4 + lane % 4;
#pragma unroll
        for (int i = 0; i < steps_per_run / 2; i++)
            slots[i] = a.slot_of(row_of(first_step + 2 * i + lane / 16) + line);
    }

    /* Once they have arrived, `slots` are transposed into places. */
    __device__ void find_places(const Source &a)
    {
#pragma unroll
        for (uint32_t &slot : slots)
            slot = a.place_of(slot);
    }

    __device__ uint32_t place_of(int step, int copy) const
    {
        return port::shuffle(step & 2 ? slots[1] : slots[0],
                             step % 2 * 16 + copy * 4 + threadIdx.x % 32 / 8);
    }
};

/* Copies the `lines` of a step, with zeros around them as far as its instructions reach. */
template <int most_boxes, typename PlaceOf>
__device__ inline void copy_step(const Source &source, PlaceOf place_of, uint32_t to, int boxes,
                                 int first_column, Span lines)
{
    static_assert(lines_per_copy == instruction_depth);
    const int line = threadIdx.x / 8;
    const int column = first_column + threadIdx.x % 8 * 8;
    to += swizzled(line, threadIdx.x % 8);
#pragma unroll 1
    for (int i = 0; i == 0 || i * lines_per_copy < lines.end; i++) {
        const char *from = source.vector_at(place_of(i));
#pragma unroll
        for (int j = 0; j < most_boxes; j++) {
            const int bytes =
                lines.holds(line + i * lines_per_copy) ? source.bytes_at(column + j * box) : 0;
            if (j < boxes)
                copy_pack(to + j * box_bytes + i * lines_per_copy * line_bytes,
                          bytes ? from + 2 * (column + j * box) : source.data, bytes);
        }
    }
}

/* The usual step: 64 rows, with A gathered into whole boxes. Its addresses are ready beforehand. */
__device__ inline void gather_step(const ReduceParams &p, const Ring &ring, const Run &run,
                                   const Share &share, int step, int a_count)
{
    const int column = run.tile.down * tile_height + threadIdx.x % 8 * 8;
    const char *from[step_copies];
#pragma unroll
    for (int i = 0; i < step_copies; i++)
        keep(from[i] = p.a.vector_at(run.place_of(step, i)) + 2 * column);
    const uint32_t to = ring.a() + swizzled(threadIdx.x / 8, threadIdx.x % 8);
    ring.wait_until_empty();
    if (elect_one()) {
        if (step == 0 && share.b_index == 0)
            ring.post(run.tile);
        share.load_b(ring, p.b.boxes, run.tile.across * tile_width + share.b_index * box,
                     run.first_row + step * box, 0);
        share.announce(ring, false);
    }
#pragma unroll
    for (int j = 0; j < a_boxes && j < a_count; j++)
#pragma unroll
        for (int i = 0; i < step_copies; i++)
            copy_pack(to + j * box_bytes + i * lines_per_copy * line_bytes,
                      from[i] + j * line_bytes);
    barrier_arrive_after_copies(ring.full());
}

__device__ inline void load_any_step(const ReduceParams &p, const Ring &ring, const Run &run,
                                     const Share &share, int step, bool copies_b)
{
    const ReduceTile &tile = run.tile;
    const int a_column = tile.down * tile_height;
    const int b_column = tile.across * tile_width;
    const int row = run.row_of(step);
    const int overlap = step == tile.steps() - 1 ? tile.overlap() : 0;
    const Span lines = {overlap, overlap + lesser(tile.rows - step * box, box)};
    const bool copies_a = p.a.gathered || copies_b || overlap > 0;
    ring.wait_until_empty();
    if (elect_one()) {
        if (step == 0 && share.b_index == 0)
            ring.post(tile);
        share.load_b(ring, p.b.boxes, b_column + share.b_index * box, row, 0);
        if (!copies_a)
            share.load_a(ring, p.a.boxes, a_column + share.a_index * box, row);
        share.announce(ring, !copies_a);
    }
    __syncwarp();
    if (copies_a)
        copy_step<a_boxes>(
            p.a, [&](int copy) { return run.place_of(step, copy); }, ring.a(), tile.a_boxes(p),
            a_column, lines);
    if (copies_b)
        copy_step<b_boxes>(
            p.b,
            [&](int copy) {
                return p.b.place_of(p.b.slot_of(row + threadIdx.x / 8 + copy * lines_per_copy));
            },
            ring.b(), 2 * tile.halves(p), b_column, lines);
    barrier_arrive_after_copies(ring.full());
}

__device__ inline void load_run(const ReduceParams &p, Ring &ring, const Run &run, int warp)
{
    const ReduceTile &tile = run.tile;
    const int a_count = tile.a_boxes(p);
    const bool copies_b = p.b.gathered || tile.is_short();
    const Share share(warp, run.shared, a_count, copies_b ? 0 : 2 * tile.halves(p));
    const int end = lesser(run.first_step + steps_per_run, tile.steps());
    int step = run.first_step;
    if (p.a.gathered && !copies_b && tile.down * tile_height + a_count * box <= p.a.width) {
#pragma unroll 1
        for (const int whole = lesser(end, tile.rows / box); step < whole; step++, ring.step++)
            gather_step(p, ring, run, share, step, a_count);
    }
#pragma unroll 1
    for (; step < end; step++, ring.step++)
        load_any_step(p, ring, run, share, step, copies_b);
}

/* A step for each quarter of what the tile will be added to, in the place of B. */
__device__ inline void load_result(const ReduceParams &p, Ring &ring, const ReduceTile &tile,
                                   int warp)
{
#pragma unroll 1
    for (int quarter = 0; quarter < wide_quarters; quarter++, ring.step++) {
        const int2 corner = wide_corner(p, quarter, warp % 2);
        const int across = tile.across * tile_width + corner.x;
        const int down = tile.down * tile_height + warp / 2 * box + corner.y;
        const bool exists = across < p.b.width && down < p.a.width;
        ring.wait_until_empty();
        if (elect_one()) {
            if (exists)
                load_box(ring.b() + warp * box_bytes, p.out_boxes, p.runs_down ? down : across,
                         p.runs_down ? across : down, tile.group, ring.full());
            barrier_expect(ring.full(), exists * box_bytes);
        }
        barrier_arrive_after_copies(ring.full());
    }
}

template <bool is_wide>
__device__ inline void load_reductions(const ReduceParams &p, int warp)
{
    Ring ring;
    Claims claims = {p.counter};
    Run next = {};
    const auto is_last = [](const Run &run) {
        return run.first_step + steps_per_run >= run.tile.steps();
    };
    /* A turn is asked for only a run before it is needed, as tiles may be very long. */
    const auto move_on = [&](bool to_new_tile) {
        next.first_step = to_new_tile ? 0 : next.first_step + steps_per_run;
        if (to_new_tile)
            next.tile = tile_of_turn(p, claims.take(), &next.first_row, &next.shared);
        if (is_last(next))
            claims.request();
        next.fetch_slots(p.a);
    };
    claims.request();
    move_on(true);
    while (next.tile.group >= 0) {
        Run run = next;
        run.find_places(p.a);
        move_on(is_last(run));
        load_run(p, ring, run, warp);
        if (is_wide && p.accumulate && is_last(run))
            load_result(p, ring, run.tile, warp);
    }
    post_last_tile(ring, next.tile, true, warp);
}

} // namespace moe::sm90
#endif
