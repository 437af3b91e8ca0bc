/* Reads a dense or planned moe_row_map in host memory, clamping as driver.h asks. */
#ifndef MOE_CORE_HOST_ROW_MAP_H
#define MOE_CORE_HOST_ROW_MAP_H

#include "core/host/element.h"

typedef struct host_range {
    int64_t begin;
    int64_t end;
} host_range;

/* The rows of experts `first` to `last`, the last excluded. */
static inline host_range host_map_rows(const moe_row_map *map, int64_t first, int64_t last)
{
    if (!map->offsets.dtype)
        return (host_range){0, first == 0 ? map->rows : 0};
    const int32_t *offsets = host_data(&map->offsets);
    const int64_t begin = host_clamp(offsets[first], 0, map->rows);
    return (host_range){begin, host_clamp(offsets[last], begin, map->rows)};
}

static inline int host_map_has_row(const moe_row_map *map, int64_t row)
{
    const host_range rows = host_map_rows(map, 0, map->experts);
    return row >= rows.begin && row < rows.end;
}

static inline int64_t host_map_slot(const moe_row_map *map, int64_t row)
{
    if (!map->row_to_slot.dtype)
        return row;
    return host_clamp(((const int32_t *)host_data(&map->row_to_slot))[row], 0, map->rows - 1);
}

/* A slot's row, or -1. */
static inline int64_t host_map_row(const moe_row_map *map, int64_t slot)
{
    if (!map->slot_to_row.dtype)
        return host_map_has_row(map, slot) ? slot : -1;
    const int64_t row = ((const int32_t *)host_data(&map->slot_to_row))[slot];
    return row >= 0 && row < map->rows ? row : -1;
}

static inline int64_t host_map_expert(const moe_row_map *map, int64_t row)
{
    if (!map->offsets.dtype)
        return 0;
    const int32_t *offsets = host_data(&map->offsets);
    int64_t low = 0;
    for (int64_t high = map->experts; high - low > 1;) {
        const int64_t middle = (low + high) / 2;
        if (offsets[middle] <= row)
            low = middle;
        else
            high = middle;
    }
    return low;
}

/* The vector that an operand at `place` holds for a row and its slot. */
static inline int64_t host_map_place(const moe_row_map *map, moe_place place, int64_t row,
                                     int64_t slot)
{
    if (place == MOE_AT_ROW)
        return row;
    return place == MOE_AT_SLOT ? slot : (int32_t)slot / map->top_k;
}

#endif
