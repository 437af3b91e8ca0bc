/* The plan, by sorting, and the tables made from it. */
#include "reference.h"

#include <stdlib.h>

typedef struct entry {
    int64_t expert;
    int64_t slot;
    double priority;
} entry;

static int compare_entries(const void *left, const void *right)
{
    const entry *a = left;
    const entry *b = right;
    if (a->expert != b->expert)
        return a->expert < b->expert ? -1 : 1;
    return ref_ranks_before(a->priority, a->slot, b->priority, b->slot) ? -1 : a->slot != b->slot;
}

static int64_t expert_of(const ref_plan_args *args, int64_t slot)
{
    double id = args->ids.value[slot];
    if (args->expert_map.value)
        id = id >= 0 && id < (double)args->expert_map.columns ? args->expert_map.value[(int64_t)id]
                                                              : -1;
    return id >= 0 && id < (double)args->experts ? (int64_t)id : -1;
}

static double priority_of(const ref_plan_args *args, int64_t slot)
{
    if (args->keep == MOE_KEEP_LARGEST_WEIGHT)
        return args->weights.value[slot];
    return args->keep == MOE_KEEP_FIRST_CHOICES ? -(double)(slot % args->ids.columns) : 0;
}

ref_plan ref_plan_build(const ref_plan_args *args)
{
    const int64_t experts = args->experts;
    const int64_t slots = args->ids.rows * args->ids.columns;
    const ref_plan plan = {.experts = experts,
                           .top_k = args->ids.columns,
                           .demand = ref_zeros(1, experts),
                           .dropped = ref_zeros(1, 1),
                           .counts = ref_zeros(1, experts),
                           .offsets = ref_zeros(1, experts + 1),
                           .row_to_slot =
                               ref_constant(1, args->padded ? experts * args->capacity : slots, -1),
                           .slot_to_row = ref_constant(args->ids.rows, args->ids.columns, -1)};
    entry *entries = ref_allocate(slots * (int64_t)sizeof(entry));
    int64_t present = 0;
    for (int64_t s = 0; s < slots; s++)
        if (expert_of(args, s) >= 0)
            entries[present++] = (entry){expert_of(args, s), s, priority_of(args, s)};
    qsort(entries, (size_t)present, sizeof(entry), compare_entries);

    int64_t kept = 0;
    for (int64_t i = 0; i < present; i++) {
        const int64_t e = entries[i].expert;
        plan.demand.value[e]++;
        if (args->capacity && plan.demand.value[e] > (double)args->capacity)
            continue;
        plan.counts.value[e]++;
        entries[kept++] = (entry){e, entries[i].slot, 0};
    }
    plan.dropped.value[0] = (double)(present - kept);
    if (!args->padded)
        qsort(entries, (size_t)kept, sizeof(entry), compare_entries);

    for (int64_t e = 0; e < experts; e++)
        plan.offsets.value[e + 1] = plan.offsets.value[e] + plan.counts.value[e];
    for (int64_t i = 0; i < kept; i++) {
        const int64_t e = entries[i].expert;
        const int64_t row =
            args->padded ? e * args->capacity + i - (int64_t)plan.offsets.value[e] : i;
        plan.row_to_slot.value[row] = (double)entries[i].slot;
        plan.slot_to_row.value[entries[i].slot] = (double)row;
    }
    return plan;
}

ref_plan ref_plan_dense(int64_t tokens)
{
    return ref_plan_build(&(ref_plan_args){.ids = ref_zeros(tokens, 1), .experts = 1});
}

int64_t *ref_plan_places(const ref_plan *plan, int64_t expert, moe_place place)
{
    const int64_t count = (int64_t)plan->counts.value[expert];
    int64_t *places = ref_allocate(count * (int64_t)sizeof(int64_t));
    for (int64_t i = 0; i < count; i++) {
        const int64_t row = (int64_t)plan->offsets.value[expert] + i;
        const int64_t slot = (int64_t)plan->row_to_slot.value[row];
        places[i] = place == MOE_AT_ROW ? row : place == MOE_AT_SLOT ? slot : slot / plan->top_k;
    }
    return places;
}

static int64_t ceiling(int64_t a, int64_t b)
{
    return (a + b - 1) / b;
}

ref_tiles ref_tiles_build(const ref_plan *plan, int64_t block, int64_t sizes)
{
    const int64_t experts = plan->experts;
    const int64_t slots = plan->row_to_slot.columns;
    const int64_t length =
        slots <= experts ? slots : experts - 1 + ceiling(slots - experts + 1, 16);
    const ref_tiles out = {ref_zeros(sizes, experts + 1), ref_constant(sizes, length, -1)};
    for (int64_t b = 0; b < sizes; b++)
        for (int64_t e = 0, tiles = 0; e < experts; e++) {
            for (int64_t i = 0; i < ceiling((int64_t)plan->counts.value[e], block << b); i++)
                ref_put(out.block_pid_map, b, tiles++, (double)(65536 * i + e));
            ref_put(out.token_offs_pad, b, e + 1, (double)tiles);
        }
    return out;
}

ref_blocks ref_blocks_build(const ref_plan *plan, int64_t block)
{
    const int64_t slots = plan->row_to_slot.columns;
    const int64_t length = slots + plan->experts * (block - 1);
    const ref_blocks out = {ref_constant(1, length, (double)slots),
                            ref_constant(1, ceiling(length, block), -1), ref_zeros(1, 1)};
    int64_t at = 0;
    for (int64_t e = 0; e < plan->experts; e++) {
        const int64_t *slot = ref_plan_places(plan, e, MOE_AT_SLOT);
        for (int64_t i = 0; i < (int64_t)plan->counts.value[e]; i++, at++) {
            out.sorted_token_ids.value[at] = (double)slot[i];
            out.expert_ids.value[at / block] = (double)e;
        }
        at = ceiling(at, block) * block;
    }
    out.num_tokens_post_padded.value[0] = (double)at;
    return out;
}
