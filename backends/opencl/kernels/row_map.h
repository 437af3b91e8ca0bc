/* moe_row_map on the device, in its dense and planned forms. The arrays may be a caller's own, so
 * every value is clamped before it becomes an address. */
#ifndef MOE_OPENCL_ROW_MAP_H
#define MOE_OPENCL_ROW_MAP_H

#include "backends/opencl/kernels/tensor.h"

typedef struct row_map {
    global const int *offsets, *row_to_slot, *slot_to_row; /* null if absent */
    int rows, experts, top_k;
} row_map;

/* As TENSOR and OPEN, for the row_map `map`. */
#define MAP                                                                                        \
    TENSOR(map_offsets), TENSOR(map_slots), TENSOR(map_rows), const int map_size,                  \
        const int map_experts, const int map_top_k
#define MAP_ARRAY(name) (name##_layout.dtype ? ints(tensor_of(name##_memory, name##_layout)) : 0)
#define OPEN_MAP                                                                                   \
    const row_map map = {MAP_ARRAY(map_offsets), MAP_ARRAY(map_slots),                             \
                         MAP_ARRAY(map_rows),    map_size,                                         \
                         max(map_experts, 1),    max(map_top_k, 1)}

FUNCTION int first_row(row_map map, int expert)
{
    return map.offsets ? clamp(map.offsets[expert], 0, map.rows) : expert > 0 ? map.rows : 0;
}

FUNCTION int count_rows(row_map map, int expert)
{
    return max(first_row(map, expert + 1) - first_row(map, expert), 0);
}

FUNCTION bool row_exists(row_map map, int row)
{
    return row >= first_row(map, 0) && row < first_row(map, map.experts);
}

FUNCTION int slot_of(row_map map, int row)
{
    return map.row_to_slot ? clamp(map.row_to_slot[row], 0, map.rows - 1) : row;
}

/* A slot's row, or -1 if it has none. */
FUNCTION int row_of(row_map map, int slot)
{
    const int row = map.slot_to_row ? map.slot_to_row[slot] : slot;
    return row_exists(map, row) ? row : -1;
}

/* The expert of a row that exists. */
FUNCTION int expert_of(row_map map, int row)
{
    int low = 0;
    for (int high = map.experts; high - low > 1;) {
        const int middle = (low + high) / 2;
        if (first_row(map, middle) <= row)
            low = middle;
        else
            high = middle;
    }
    return low;
}

/* Where an operand holds the vector of a row and its slot. */
FUNCTION int place_of(row_map map, int place, int row, int slot)
{
    return place == MOE_AT_ROW ? row : place == MOE_AT_SLOT ? slot : slot / map.top_k;
}

#endif
