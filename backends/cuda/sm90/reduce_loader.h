/* The reduction GEMM's loader. A step is 64 of an expert's rows, as the lines of both operands'
 * boxes. The last step must end in zeros where the next expert's rows begin, which the copy engine
 * cannot do, so a ragged step is copied pack by pack as gathered operands are. */
#ifndef MOE_SM90_REDUCE_LOADER_H
#define MOE_SM90_REDUCE_LOADER_H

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

constexpr int step_copies = box / lines_per_copy;

struct Slots {
    uint32_t of_copy[step_copies];

    __device__ void load(const Source &source, int first_row)
    {
#pragma unroll
        for (int i = 0; i < step_copies; i++)
            of_copy[i] = source.slot_of(first_row + threadIdx.x / 8 + i * lines_per_copy);
    }
};

/* Copies a step's `rows`, and zeros up to the depth of an instruction. */
template <int most_boxes>
__device__ inline void copy_step(const Source &source, const Slots &slots, uint32_t to, int boxes,
                                 int first_column, int rows)
{
    static_assert(lines_per_copy == instruction_depth);
    const int line = threadIdx.x / 8;
    const int column = first_column + threadIdx.x % 8 * 8;
    to += swizzled(line, threadIdx.x % 8);
    if (rows >= box && first_column + most_boxes * box <= source.width) {
#pragma unroll
        for (int i = 0; i < step_copies; i++) {
            const char *from = source.vector_of(slots.of_copy[i]) + 2 * column;
#pragma unroll
            for (int j = 0; j < most_boxes; j++)
                copy_pack(to + j * box_bytes + i * lines_per_copy * line_bytes,
                          from + j * line_bytes, 16);
        }
        return;
    }
#pragma unroll
    for (int i = 0; i < step_copies; i++) {
        if (i > 0 && i * lines_per_copy >= rows)
            return;
        const char *from = source.vector_of(slots.of_copy[i]);
#pragma unroll
        for (int j = 0; j < most_boxes; j++) {
            const int bytes =
                line + i * lines_per_copy < rows ? source.bytes_at(column + j * box) : 0;
            if (j < boxes)
                copy_pack(to + j * box_bytes + i * lines_per_copy * line_bytes,
                          bytes ? from + 2 * (column + j * box) : source.data, bytes);
        }
    }
}

__device__ inline void load_reduce_tile(const ReduceParams &p, Ring &ring, const ReduceTile &tile,
                                        int row, bool shared, int warp)
{
    const int a_count = tile.a_boxes(p);
    const int b_count = 2 * tile.halves(p);
    const int a_column = tile.down * tile_height;
    const int b_column = tile.across * tile_width;
    Slots a_slots;
    a_slots.load(p.a, row);
#pragma unroll 1
    for (int step = 0; step < tile.steps(); step++, row += box, ring.step++) {
        const int rows = tile.rows - step * box;
        const bool copies_a = p.a.gathered || rows < box;
        const bool copies_b = p.b.gathered || rows < box;
        ring.wait_until_empty();
        if (warp == 0 && elect_one()) {
            if (step == 0)
                ring.post(tile);
            barrier_expect(ring.full(), (!copies_a * a_count + !copies_b * b_count) * box_bytes);
            for (int i = 0; !copies_a && i < a_count; i++)
                load_box(ring.a() + i * box_bytes, p.a.boxes, a_column + i * box, row, 0,
                         ring.full());
#pragma unroll 1
            for (int i = shared ? blockIdx.x % cluster_size : 0; !copies_b && i < b_count;
                 i += 1 + shared) {
                if (shared)
                    load_box_for_both(ring.b() + i * box_bytes, p.b.boxes, b_column + i * box, row,
                                      0, ring.full());
                else
                    load_box(ring.b() + i * box_bytes, p.b.boxes, b_column + i * box, row, 0,
                             ring.full());
            }
        }
        if (copies_a)
            copy_step<a_boxes>(p.a, a_slots, ring.a(), a_count, a_column, rows);
        if (copies_b) {
            Slots b_slots;
            b_slots.load(p.b, row);
            copy_step<b_boxes>(p.b, b_slots, ring.b(), b_count, b_column, rows);
        }
        barrier_arrive_after_copies(ring.full());
        a_slots.load(p.a, row + box);
    }
}

__device__ inline Span rows_of_group(const ReduceParams &p, int group)
{
    if (p.splits == 1)
        return p.map.rows_of(group);
    const Span all = p.map.rows_of(group % p.map.experts);
    const int64_t each = int64_t(ceil_div(ceil_div(all.size(), p.splits), box)) * box;
    const int64_t begin = all.begin + group / p.map.experts * each;
    return {int(lesser<int64_t>(begin, all.end)), int(lesser<int64_t>(begin + each, all.end))};
}

__device__ inline void load_reductions(const ReduceParams &p, int warp)
{
    Ring ring;
    const unsigned turns = p.splits * p.map.experts * p.turns_per_group;
    for (unsigned next = blockIdx.x / cluster_size; next < turns;
         next += gridDim.x / cluster_size) {
        const int group = next / p.turns_per_group;
        const Span rows = rows_of_group(p, group);
        const Turn turn = find_turn(next % p.turns_per_group, p.tiles_down, p.tiles_across);
        load_reduce_tile(p, ring, {group, rows.size(), turn.down, turn.across}, rows.begin,
                         turn.shared, warp);
    }
    post_last_tile(ring, ReduceTile{-1, 0, 0, p.tiles_across}, true, warp);
}

} // namespace moe::sm90
#endif
