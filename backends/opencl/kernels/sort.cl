/* The stable counting sort behind the plan. The slots are cut into runs. A work-group counts one
 * run's slots by expert and numbers them, two passes turn the counts into starting positions, and
 * an item then places each slot. */
#include "backends/opencl/kernels/group.h"
#include "backends/opencl/kernels/row_map.h"

/* `labels` is [slots][2]: each slot's expert or -1, and its position within its run and expert.
 * `histograms` is [runs][E]. */
KERNEL(ITEMS)
void count_runs(TENSOR(ids), TENSOR(expert_map), TENSOR(live_tokens), TENSOR(labels),
                TENSOR(histograms), const int slots, const int run)
{
    local int batch[ITEMS];
    OPEN(ids);
    OPEN(expert_map);
    OPEN(live_tokens);
    OPEN(labels);
    OPEN(histograms);
    const int experts = histograms.columns;
    const int live_slots = count_live(live_tokens, slots / ids.columns) * ids.columns;
    global int *counts = ints(histograms) + (long)group_index() * experts;
    for (long e = item_index(); e < experts; e += ITEMS)
        counts[e] = 0;

    for (int first = 0; first < run; first += ITEMS) {
        const long slot = (long)group_index() * run + first + item_index();
        int expert = -1;
        if (slot < live_slots)
            expert = load_below(ids, at_slot(ids, slot),
                                expert_map.dtype ? expert_map.columns : experts);
        if (expert >= 0 && expert_map.dtype)
            expert = load_below(expert_map, expert, experts);
        batch[item_index()] = expert;
        barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);

        int before = 0, same = 0;
        for (int i = 0; i < ITEMS; i++) {
            before += batch[i] == expert && i < item_index();
            same += batch[i] == expert;
        }
        const int earlier = expert < 0 ? 0 : counts[expert];
        if (slot < slots)
            vstore2((int2)(expert, earlier + before), slot, ints(labels));
        barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
        if (expert >= 0 && before == 0)
            counts[expert] = earlier + same;
    }
}

/* An item makes one expert's column of the histograms a running sum. */
KERNEL(ITEMS) void sum_runs(TENSOR(histograms), TENSOR(totals), const int runs)
{
    OPEN(histograms);
    OPEN(totals);
    const long expert = get_global_id(0);
    if (expert >= histograms.columns)
        return;
    int sum = 0;
    for (int run = 0; run < runs; run++) {
        const int count = ints(histograms)[at(histograms, run, expert)];
        ints(histograms)[at(histograms, run, expert)] = sum;
        sum += count;
    }
    ints(totals)[expert] = sum;
}

/* One group. `dropped` is counted against `counted_capacity`. */
KERNEL(ITEMS)
void make_offsets(TENSOR(totals), TENSOR(counts), TENSOR(demand), TENSOR(dropped), TENSOR(offsets),
                  const int capacity, const int counted_capacity)
{
    local long parts[2][ITEMS];
    OPEN(totals);
    OPEN(counts);
    OPEN(demand);
    OPEN(dropped);
    OPEN(offsets);
    int end;
    const int begin = own_run(totals.columns, &end);
    long kept = 0, lost = 0, all_kept, all_lost;
    for (int e = begin; e < end; e++) {
        kept += min(ints(totals)[e], capacity);
        lost += max(ints(totals)[e] - counted_capacity, 0);
    }
    int row = group_scan(parts[0], kept, &all_kept);
    group_scan(parts[1], lost, &all_lost);
    for (int e = begin; e < end; e++) {
        const int count = min(ints(totals)[e], capacity);
        ints(offsets)[e] = row;
        row += count;
        if (counts.dtype)
            ints(counts)[e] = count;
        if (demand.dtype)
            ints(demand)[e] = ints(totals)[e];
    }
    if (item_index() == 0) {
        ints(offsets)[totals.columns] = all_kept;
        if (dropped.dtype)
            *ints(dropped) = all_lost;
    }
}

/* Item i places slot i, and marks row i if that stays empty. `positions`, if given, has each slot's
 * position within its expert. */
KERNEL(ITEMS)
void place_slots(TENSOR(labels), TENSOR(histograms), TENSOR(positions), TENSOR(offsets),
                 TENSOR(row_to_slot), TENSOR(slot_to_row), const int slots, const int run,
                 const int capacity, const int padded)
{
    OPEN(labels);
    OPEN(histograms);
    OPEN(positions);
    OPEN(offsets);
    OPEN(row_to_slot);
    OPEN(slot_to_row);
    if (get_global_id(0) >= (size_t)max(slots, row_to_slot.columns))
        return;
    const int i = get_global_id(0);
    global const int *starts = ints(offsets);
    if (i < row_to_slot.columns &&
        (padded ? i % capacity >= starts[i / capacity + 1] - starts[i / capacity]
                : i >= starts[histograms.columns]))
        ints(row_to_slot)[i] = -1;
    if (i >= slots)
        return;

    const int2 label = vload2(i, ints(labels));
    int row = -1;
    if (label.x >= 0) {
        const int position = positions.dtype
                                 ? ints(positions)[i]
                                 : ints(histograms)[at(histograms, i / run, label.x)] + label.y;
        if (position < capacity) {
            row = (padded ? label.x * capacity : starts[label.x]) + position;
            ints(row_to_slot)[row] = i;
        }
    }
    if (slot_to_row.dtype)
        ints(slot_to_row)[i] = row;
}

/* A capacity policy, on a plan that dropped nothing. An item counts the slots of its expert that
 * rank before its own: by `weights`, or if those are absent by their place in their token. */
KERNEL(ITEMS)
void keep_best(MAP, TENSOR(weights), TENSOR(kept_ids), TENSOR(positions), const int capacity)
{
    OPEN_MAP;
    OPEN(weights);
    OPEN(kept_ids);
    OPEN(positions);
    if (get_global_id(0) >= (size_t)map.rows)
        return;
    const int slot = get_global_id(0), row = row_of(map, slot);
    ints(kept_ids)[slot] = -1;
    if (row < 0)
        return;
    const int expert = expert_of(map, row), end = first_row(map, expert + 1);
    const real weight = load_weight(weights, slot);
    int position = 0;
    for (int r = first_row(map, expert); r < end && position < capacity; r++) {
        const int rival = slot_of(map, r), later = rival % map.top_k - slot % map.top_k;
        position += weights.dtype
                        ? moe_ranks_before(load_weight(weights, rival), rival, weight, slot)
                        : later < 0 || (later == 0 && rival < slot);
    }
    ints(positions)[slot] = position;
    if (position < capacity)
        ints(kept_ids)[slot] = expert;
}
