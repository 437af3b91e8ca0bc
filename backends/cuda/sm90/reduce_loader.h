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

    __device__ uint32_t slot_of(int step, int copy) const
    {
        return port::shuffle(step & 2 ? slots[1] : slots[0],
                             step % 2 * 16 + copy * 4 + threadIdx.x % 32 / 8);
    }
};

/* Copies the `lines` of a step, with zeros around them as far as its instructions reach. */
template <int most_boxes, typename SlotOf>
__device__ inline void copy_step(const Source &source, SlotOf slot_of, uint32_t to, int boxes,
                                 int first_column, Span lines)
{
    static_assert(lines_per_copy == instruction_depth);
    const int line = threadIdx.x / 8;
    const int column = first_column + threadIdx.x % 8 * 8;
    to += swizzled(line, threadIdx.x % 8);
    if (lines.size() == box && first_column + most_boxes * box <= source.width) {
#pragma unroll
        for (int i = 0; i < step_copies; i++) {
            const char *from = source.vector_of(slot_of(i)) + 2 * column;
#pragma unroll
            for (int j = 0; j < most_boxes; j++)
                copy_pack(to + j * box_bytes + i * lines_per_copy * line_bytes,
                          from + j * line_bytes, 16);
        }
        return;
    }
#pragma unroll 1
    for (int i = 0; i == 0 || i * lines_per_copy < lines.end; i++) {
        const char *from = source.vector_of(slot_of(i));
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

__device__ inline void load_run(const ReduceParams &p, Ring &ring, const Run &run, int warp)
{
    const ReduceTile &tile = run.tile;
    const int a_count = tile.a_boxes(p);
    const int b_count = 2 * tile.halves(p);
    const int a_column = tile.down * tile_height;
    const int b_column = tile.across * tile_width;
    const bool copies_b = p.b.gathered || tile.rows < instruction_depth;
    const int end = lesser(run.first_step + steps_per_run, tile.steps());
#pragma unroll 1
    for (int step = run.first_step; step < end; step++, ring.step++) {
        const int row = run.row_of(step);
        const int overlap = step == tile.steps() - 1 ? tile.overlap() : 0;
        const Span lines = {overlap, overlap + lesser(tile.rows - step * box, box)};
        const bool copies_a = p.a.gathered || copies_b || overlap > 0;
        ring.wait_until_empty();
        if (warp == 0 && elect_one()) {
            if (step == 0)
                ring.post(tile);
            barrier_expect(ring.full(), (!copies_a * a_count + !copies_b * b_count) * box_bytes);
#pragma unroll 1
            for (int i = 0; !copies_a && i < a_count; i++)
                load_box(ring.a() + i * box_bytes, p.a.boxes, a_column + i * box, row, 0,
                         ring.full());
#pragma unroll 1
            for (int i = run.shared ? blockIdx.x % cluster_size : 0; !copies_b && i < b_count;
                 i += 1 + run.shared) {
                if (run.shared)
                    load_box_for_both(ring.b() + i * box_bytes, p.b.boxes, b_column + i * box, row,
                                      0, ring.full());
                else
                    load_box(ring.b() + i * box_bytes, p.b.boxes, b_column + i * box, row, 0,
                             ring.full());
            }
        }
        __syncwarp();
        if (copies_a)
            copy_step<a_boxes>(
                p.a, [&](int copy) { return run.slot_of(step, copy); }, ring.a(), a_count, a_column,
                lines);
        if (copies_b)
            copy_step<b_boxes>(
                p.b,
                [&](int copy) {
                    return p.b.slot_of(row + threadIdx.x / 8 + copy * lines_per_copy);
                },
                ring.b(), b_count, b_column, lines);
        barrier_arrive_after_copies(ring.full());
    }
}

__device__ inline void load_reductions(const ReduceParams &p, int warp)
{
    Ring ring;
    ReduceWalk walk(p);
    Run next = {};
    next.tile = walk.next(&next.first_row, &next.shared);
    next.fetch_slots(p.a);
    while (next.tile.group >= 0) {
        const Run run = next;
        next.first_step += steps_per_run;
        if (next.first_step >= next.tile.steps()) {
            next.first_step = 0;
            next.tile = walk.next(&next.first_row, &next.shared);
        }
        next.fetch_slots(p.a);
        load_run(p, ring, run, warp);
    }
    post_last_tile(ring, next.tile, true, warp);
}

} // namespace moe::sm90
#endif
