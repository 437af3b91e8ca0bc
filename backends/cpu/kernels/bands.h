/* Cutting each expert's rows into bands, from a plan or from ids. */
#ifndef MOE_CPU_KERNELS_BANDS_H
#define MOE_CPU_KERNELS_BANDS_H

#include "backends/cpu/kernels/row_task.h"

/* Bands of many rows fill an array from its start, and bands of few from its end. */
typedef struct band_lists {
    band *many_end;
    band *gemv_begin;
    int64_t gemv_rows;
    int64_t tallest;
} band_lists;

static int64_t most_bands(const moe_row_map *map, int64_t tallest)
{
    return map->rows / tallest + host_min(map->experts, map->rows) + 1;
}

static void add_bands(band_lists *lists, int64_t expert, int64_t first, int64_t rows)
{
    if (rows > 0 && rows <= lists->gemv_rows) {
        *--lists->gemv_begin = (band){(int32_t)expert, (int32_t)first, (int32_t)rows};
        return;
    }
    for (int64_t bands = moe_divide_up(rows, lists->tallest); bands > 0; bands--) {
        const int64_t height = rows / bands;
        *lists->many_end++ = (band){(int32_t)expert, (int32_t)first, (int32_t)height};
        first += height;
        rows -= height;
    }
}

static void list_planned(band_lists *lists, const moe_row_map *map)
{
    int64_t done = 0; /* keeps bands apart, whatever the offsets hold */
    for (int64_t expert = 0; expert < (map->offsets.dtype ? map->experts : 1); expert++) {
        const host_range rows = host_map_rows(map, expert, expert + 1);
        const int64_t first = rows.begin > done ? rows.begin : done;
        if (rows.end > first) {
            add_bands(lists, expert, first, rows.end - first);
            done = rows.end;
        }
    }
}

/* Sorts the slots as a plan would, so that both give the same bits. */
static void list_by_ids(band_lists *lists, const moe_row_map *map, int32_t slots[MOE_MAX_IDS])
{
    int32_t experts[MOE_MAX_IDS];
    int64_t count = 0;
    for (int32_t slot = 0; slot < map->rows; slot++) {
        const int64_t top_k = map->ids.shape[1];
        const int64_t expert = host_get_index(&map->ids, slot / top_k, slot % top_k, map->experts);
        if (expert < 0 || host_map_row(map, slot) < 0)
            continue;
        int64_t place = count++;
        for (; place > 0 && experts[place - 1] > expert; place--) {
            experts[place] = experts[place - 1];
            slots[place] = slots[place - 1];
        }
        experts[place] = (int32_t)expert;
        slots[place] = slot;
    }
    for (int64_t first = 0, end = 1; end <= count; end++)
        if (end == count || experts[end] != experts[first]) {
            add_bands(lists, experts[first], first, end - first);
            first = end;
        }
}

/* Returns what row_job's `slots` must be. */
static const int32_t *list_bands(band_lists *lists, const moe_row_gemm_desc *desc,
                                 int32_t slots[MOE_MAX_IDS])
{
    if (has_extra(desc, MOE_EXTRA_IDS)) {
        list_by_ids(lists, &desc->map, slots);
        return slots;
    }
    list_planned(lists, &desc->map);
    return NULL;
}

#endif
