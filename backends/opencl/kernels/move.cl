/* The kernels that move vectors between places. A work-group takes one segment of one vector. */
#include "backends/opencl/kernels/row_map.h"

KERNEL(ITEMS)
void gather(MAP, TENSOR(in), TENSOR(bias), TENSOR(addend), TENSOR(scale), TENSOR(out),
            const int in_at, const int out_at)
{
    OPEN_MAP;
    OPEN(in);
    OPEN(bias);
    OPEN(addend);
    OPEN(scale);
    OPEN(out);
    int column, end;
    const int row = find_segment(out.columns, &column, &end);
    if (column >= end || !row_exists(map, row))
        return;
    const int slot = slot_of(map, row), expert = bias.dtype ? expert_of(map, row) : 0;
    const int from = place_of(map, in_at, row, slot), to = place_of(map, out_at, row, slot);
    const real weight = load_weight(scale, slot);
    for (; column < end; column += ITEMS)
        store(out, at(out, to, column),
              weight * (load(in, at(in, from, column)) + load_optional(bias, expert, column) +
                        load_optional(addend, row, column)));
}

KERNEL(ITEMS)
void dispatch(TENSOR(row_to_slot), TENSOR(x), TENSOR(rows), const long slots, const int top_k)
{
    OPEN(row_to_slot);
    OPEN(x);
    OPEN(rows);
    int column, end;
    const int row = find_segment(rows.columns, &column, &end);
    const int slot = load_below(row_to_slot, row, slots);
    for (; column < end; column += ITEMS)
        store_integer(rows, at(rows, row, column),
                      slot < 0 ? 0 : load_integer(x, at(x, slot / top_k, column)));
}

/* `out` has rank 3, and `height` is its second dimension. Under a planned map, the lines that
 * belong to a row are left alone. */
KERNEL(ITEMS) void fill(MAP, TENSOR(out), const int height, const int place, const int value)
{
    OPEN_MAP;
    OPEN(out);
    int column, end;
    const int line = find_segment(out.columns, &column, &end);
    if (map.offsets && line < map.rows &&
        (place == MOE_AT_ROW ? row_exists(map, line) : row_of(map, line) >= 0))
        return;
    for (; column < end; column += ITEMS)
        store_integer(out, at(out, line / height, line % height) + column * out.stride[2], value);
}
