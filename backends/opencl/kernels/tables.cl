/* The tables of moe/compat.h. A work-group sums the experts' tile counts, and an item then looks up
 * the owner of one entry. A caller's own offsets may not ascend, so the sums saturate. */
#include "backends/opencl/kernels/group.h"
#include "backends/opencl/kernels/row_map.h"

/* Group g makes line g of `starts`, for tiles of block * 2^g rows. */
KERNEL(ITEMS) void sum_tiles(MAP, TENSOR(starts), const long block)
{
    local long parts[ITEMS];
    OPEN_MAP;
    OPEN(starts);
    const long size = min(block, 1L << 31) << min(group_index(), 31);
    global int *line = ints(starts) + at(starts, group_index(), 0);
    int end;
    const int begin = own_run(map.experts, &end);
    long own = 0, total;
    for (int e = begin; e < end; e++)
        own += (count_rows(map, e) + size - 1) / size;
    long start = group_scan(parts, own, &total);
    for (int e = begin; e < end; e++) {
        line[e] = convert_int_sat(start);
        start += (count_rows(map, e) + size - 1) / size;
    }
    if (item_index() == 0)
        line[map.experts] = convert_int_sat(total);
}

/* The expert that owns a tile, or -1. */
FUNCTION int owner_of(global const int *starts, int experts, long tile)
{
    const row_map tiles = {starts, 0, 0, INT_MAX, experts, 1};
    return tile < starts[experts] ? expert_of(tiles, (int)tile) : -1;
}

KERNEL(ITEMS) void list_tiles(TENSOR(starts), TENSOR(block_pid_map))
{
    OPEN(starts);
    OPEN(block_pid_map);
    int tile, end;
    const int size = find_segment(block_pid_map.columns, &tile, &end);
    global const int *line = ints(starts) + at(starts, size, 0);
    for (; tile < end; tile += ITEMS) {
        const int expert = owner_of(line, starts.columns - 1, tile);
        ints(block_pid_map)[at(block_pid_map, size, tile)] =
            expert < 0 ? -1 : (int)((uint)(tile - line[expert]) << 16) | expert;
    }
}

KERNEL(ITEMS)
void list_blocks(MAP, TENSOR(starts), TENSOR(sorted_token_ids), TENSOR(expert_ids),
                 TENSOR(padded_length), const long block)
{
    OPEN_MAP;
    OPEN(starts);
    OPEN(sorted_token_ids);
    OPEN(expert_ids);
    OPEN(padded_length);
    const long i = get_global_id(0);
    if (i == 0)
        *ints(padded_length) = (int)(ints(starts)[map.experts] * block);
    if (i < expert_ids.columns)
        ints(expert_ids)[i] = owner_of(ints(starts), map.experts, i);
    if (i >= sorted_token_ids.columns)
        return;
    const int expert = owner_of(ints(starts), map.experts, i / block);
    const long within = expert < 0 ? 0 : i - ints(starts)[expert] * block;
    ints(sorted_token_ids)[i] = expert >= 0 && within < count_rows(map, expert)
                                    ? slot_of(map, first_row(map, expert) + (int)within)
                                    : map.rows;
}
