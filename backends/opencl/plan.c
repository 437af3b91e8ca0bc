/* The plan and the tables made from it. With no capacity, or one that keeps the lowest slots, the
 * plan is one sort. The other policies sort with nothing dropped, rank each expert's slots, and
 * sort those that are kept. */
#include "backends/opencl/slots.h"

enum { SHORTEST_RUN = 4 * ITEMS, MOST_RUNS = 256, HISTOGRAM_CELLS = 1 << 18 };

static int64_t slots_of(const moe_tensor *ids)
{
    return ids->shape[0] * ids->shape[1];
}

/* Keeps each expert's lowest slots, and counts as dropped those past `counted_capacity`. */
static void sort(job *j, const moe_plan_desc *desc, int32_t counted_capacity, moe_tensor positions)
{
    const variant program = in_real("sort", MOE_F32);
    const int64_t slots = slots_of(&desc->ids), experts = desc->experts;
    const int64_t cells = lesser(lesser(moe_divide_up(slots, SHORTEST_RUN), MOST_RUNS) * experts,
                                 greater(HISTOGRAM_CELLS, experts));
    const int64_t run = lesser(moe_divide_up(slots, cells / experts * ITEMS) * ITEMS, 1 << 30);
    const int64_t runs = moe_divide_up(slots, run);
    const int32_t capacity = desc->capacity ? desc->capacity : INT32_MAX;

    const moe_tensor labels = job_take(j, MOE_I32, slots, 2);
    const moe_tensor totals = job_take(j, MOE_I32, 1, experts);
    moe_tensor histograms = job_take(j, MOE_I32, 1, greater(cells, runs * experts));
    histograms.shape[1] = histograms.stride[0] = experts;
    LAUNCH(j, program, "count_runs", runs, TENSOR(desc->ids), TENSOR(desc->expert_map),
           TENSOR(desc->live_tokens), TENSOR(labels), TENSOR(histograms), INT(slots), INT(run));
    LAUNCH(j, program, "sum_runs", moe_divide_up(experts, ITEMS), TENSOR(histograms),
           TENSOR(totals), INT(runs));
    LAUNCH(j, program, "make_offsets", 1, TENSOR(totals), TENSOR(desc->counts),
           TENSOR(desc->demand), TENSOR(desc->dropped), TENSOR(desc->offsets), INT(capacity),
           INT(counted_capacity ? counted_capacity : INT32_MAX));
    const int64_t rows = desc->padded ? experts * capacity : slots;
    LAUNCH(j, program, "place_slots", moe_divide_up(greater(slots, rows), ITEMS), TENSOR(labels),
           TENSOR(histograms), TENSOR(positions), TENSOR(desc->offsets), TENSOR(desc->row_to_slot),
           TENSOR(desc->slot_to_row), INT(slots), INT(run), INT(capacity), INT(desc->padded));
}

/* Sorts into the scratch, with nothing dropped. `demand` and `dropped` come out as `desc` asks. */
static moe_row_map sort_all(job *j, moe_plan_desc desc)
{
    const int64_t slots = slots_of(&desc.ids);
    const int32_t counted_capacity = desc.capacity;
    desc.capacity = desc.padded = 0;
    desc.counts = MOE_ABSENT;
    desc.offsets = job_take(j, MOE_I32, 1, desc.experts + INT64_C(1));
    desc.row_to_slot = job_take(j, MOE_I32, 1, slots);
    desc.slot_to_row = job_take(j, MOE_I32, 1, slots);
    sort(j, &desc, counted_capacity, MOE_ABSENT);
    return (moe_row_map){.rows = slots,
                         .experts = desc.experts,
                         .top_k = (int32_t)desc.ids.shape[1],
                         .offsets = desc.offsets,
                         .row_to_slot = desc.row_to_slot,
                         .slot_to_row = desc.slot_to_row};
}

moe_row_map sorted_slots(job *j, moe_tensor ids, int32_t experts)
{
    return sort_all(j, (moe_plan_desc){.experts = experts, .ids = ids});
}

void plan(job *j, const moe_plan_desc *desc)
{
    if (!desc->capacity || desc->keep == MOE_KEEP_LOWEST_SLOT) {
        sort(j, desc, desc->capacity, MOE_ABSENT);
        return;
    }
    const moe_row_map all = sort_all(j, *desc);
    const moe_tensor weights = desc->keep == MOE_KEEP_LARGEST_WEIGHT ? desc->weights : MOE_ABSENT;
    const moe_tensor positions = job_take(j, MOE_I32, 1, all.rows);
    moe_plan_desc kept = *desc;
    kept.ids = job_take(j, MOE_I32, desc->ids.shape[0], desc->ids.shape[1]);
    kept.expert_map = kept.demand = kept.dropped = MOE_ABSENT;
    LAUNCH(j, in_real("sort", weights.dtype), "keep_best", moe_divide_up(all.rows, ITEMS), MAP(all),
           TENSOR(weights), TENSOR(kept.ids), TENSOR(positions), INT(desc->capacity));
    sort(j, &kept, 0, desc->padded ? positions : MOE_ABSENT);
}

void tiles(job *j, const moe_tiles_desc *desc)
{
    const variant program = in_real("tables", MOE_F32);
    const moe_tensor *owners = &desc->block_pid_map;
    LAUNCH(j, program, "sum_tiles", desc->token_offs_pad.shape[0], MAP(desc->map),
           TENSOR(desc->token_offs_pad), LONG(desc->block));
    LAUNCH(j, program, "list_tiles", segments(owners->shape[0], owners->shape[1]),
           TENSOR(desc->token_offs_pad), TENSOR(*owners));
}

void blocks(job *j, const moe_blocks_desc *desc)
{
    const variant program = in_real("tables", MOE_F32);
    const moe_tensor starts = job_take(j, MOE_I32, 1, desc->map.experts + 1);
    const int64_t longest = greater(desc->sorted_token_ids.shape[0], desc->expert_ids.shape[0]);
    LAUNCH(j, program, "sum_tiles", 1, MAP(desc->map), TENSOR(starts), LONG(desc->block));
    LAUNCH(j, program, "list_blocks", moe_divide_up(greater(longest, 1), ITEMS), MAP(desc->map),
           TENSOR(starts), TENSOR(desc->sorted_token_ids), TENSOR(desc->expert_ids),
           TENSOR(desc->num_tokens_post_padded), LONG(desc->block));
}

void homes(job *j, const moe_homes_desc *desc)
{
    const int64_t elements = desc->out.shape[0] * desc->out.shape[1];
    LAUNCH(j, in_real("homes", MOE_F32), "find_homes", moe_divide_up(elements, ITEMS),
           TENSOR(desc->ids), TENSOR(desc->homes), TENSOR(desc->row_to_slot), TENSOR(desc->out),
           INT(desc->homes.shape[0]), LONG(elements));
}
