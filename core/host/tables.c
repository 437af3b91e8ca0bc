/* Tables in host memory: those of compat.h, and the slots' homes under expert parallelism. */
#include "core/host/plan.h"
#include "core/host/row_map.h"

static void fill_tail(int32_t *array, int64_t begin, int64_t end, int32_t value)
{
    for (int64_t i = begin; i < end; i++)
        array[i] = value;
}

void moe_host_tiles(const moe_tiles_desc *desc)
{
    const int64_t length = desc->block_pid_map.shape[1];
    for (int64_t size = 0; size < desc->token_offs_pad.shape[0]; size++) {
        int32_t *offsets = (int32_t *)host_at(&desc->token_offs_pad, size, 0);
        int32_t *owners = (int32_t *)host_at(&desc->block_pid_map, size, 0);
        int64_t used = 0;
        for (int64_t expert = 0; expert < desc->map.experts; expert++) {
            const host_range rows = host_map_rows(&desc->map, expert, expert + 1);
            const int64_t tiles = moe_divide_up(rows.end - rows.begin, desc->block << size);
            offsets[expert] = (int32_t)used;
            for (int64_t tile = 0; tile < tiles && used < length; tile++)
                owners[used++] = (int32_t)(tile * 65536 + expert);
        }
        offsets[desc->map.experts] = (int32_t)used;
        fill_tail(owners, used, length, -1);
    }
}

void moe_host_blocks(const moe_blocks_desc *desc)
{
    const int64_t length = desc->sorted_token_ids.shape[0];
    const int32_t padding = (int32_t)desc->map.rows;
    int32_t *slots = host_data(&desc->sorted_token_ids);
    int32_t *owners = host_data(&desc->expert_ids);
    int64_t used = 0;
    for (int32_t expert = 0; expert < desc->map.experts; expert++) {
        const host_range rows = host_map_rows(&desc->map, expert, expert + 1);
        const int64_t count = rows.end - rows.begin;
        const int64_t padded = host_round_up(count, desc->block);
        if (used + padded > length) /* only offsets that are not a running sum get here */
            break;
        for (int64_t i = 0; i < count; i++)
            slots[used + i] = (int32_t)host_map_slot(&desc->map, rows.begin + i);
        fill_tail(slots, used + count, used + padded, padding);
        fill_tail(owners, used / desc->block, (used + padded) / desc->block, expert);
        used += padded;
    }
    fill_tail(slots, used, length, padding);
    fill_tail(owners, used / desc->block, desc->expert_ids.shape[0], -1);
    host_set(&desc->num_tokens_post_padded, 0, 0, (double)used);
}

/* Word 0 of a slot's home is its rank, and word 1 its expert's number there. */
static int32_t home_of(const moe_homes_desc *desc, int64_t token, int64_t choice, int word)
{
    const int64_t id = host_get_index(&desc->ids, token, choice, desc->homes.shape[0]);
    return id < 0 ? -1 : ((const int32_t *)host_data(&desc->homes))[2 * id + word];
}

static void list_ranks(const moe_homes_desc *desc, int64_t token, int32_t *ranks)
{
    for (int64_t choice = 0; choice < desc->ids.shape[1]; choice++) {
        ranks[choice] = home_of(desc, token, choice, 0);
        for (int64_t earlier = 0; earlier < choice; earlier++)
            if (ranks[earlier] == ranks[choice])
                ranks[choice] = -1;
    }
}

static void list_experts(const moe_homes_desc *desc, int64_t row, int32_t *experts)
{
    const int64_t top_k = desc->ids.shape[1];
    const int32_t slot = ((const int32_t *)host_data(&desc->row_to_slot))[row];
    const int64_t token = slot / top_k;
    const int32_t rank = slot < 0 ? -1 : home_of(desc, token, slot % top_k, 0);
    for (int64_t choice = 0; choice < top_k; choice++) {
        const int is_there = rank >= 0 && home_of(desc, token, choice, 0) == rank;
        experts[choice] = is_there ? home_of(desc, token, choice, 1) : -1;
    }
}

void moe_host_homes(const void *job, int64_t begin, int64_t end)
{
    const moe_homes_desc *desc = job;
    for (int64_t line = begin; line < end; line++)
        (desc->row_to_slot.dtype ? list_experts
                                 : list_ranks)(desc, line, (int32_t *)host_at(&desc->out, line, 0));
}
