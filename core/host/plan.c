/* The plan as a counting sort: a histogram for each run of tokens, one scan, then placement. With a
 * capacity the sort goes to scratch, and each expert then keeps its best candidates. */
#include "core/host/plan.h"
#include "core/host/element.h"

#include <math.h>
#include <stdlib.h>

typedef double moe_real;
#define MOE_MATHS static inline __attribute__((unused))
#include "backends/common/maths.h"

enum { RUN_SLOTS = 8192, MAX_RUNS = 64, MAX_COUNTERS = 1 << 20 };

typedef struct candidate {
    double priority;
    int32_t slot;
} candidate;

typedef struct plan_job {
    const moe_plan_desc *desc;
    int64_t run_tokens;
    int64_t live_tokens;
    candidate *candidates; /* [T*k], with a capacity */
    int32_t *starts;       /* [E+1]: the offsets before dropping */
    int32_t *cursors;      /* [runs,E]: first counts, then each run's next row */
    int32_t *offsets;
    int32_t *row_to_slot;
    int32_t *slot_to_row; /* holds each slot's expert between the two passes */
} plan_job;

static int64_t count_slots(const moe_plan_desc *desc)
{
    return desc->ids.shape[0] * desc->ids.shape[1];
}

static int64_t count_runs(const moe_plan_desc *desc)
{
    return host_clamp(count_slots(desc) / RUN_SLOTS, 1,
                      host_min(MAX_RUNS, MAX_COUNTERS / desc->experts));
}

int64_t moe_host_plan_scratch(const moe_plan_desc *desc)
{
    return (desc->capacity ? count_slots(desc) * (int64_t)sizeof(candidate) : 0) +
           ((count_runs(desc) + 1) * desc->experts + 1) * (int64_t)sizeof(int32_t);
}

static int32_t expert_of(const moe_plan_desc *desc, int64_t token, int64_t choice)
{
    if (!desc->expert_map.dtype)
        return (int32_t)host_get_index(&desc->ids, token, choice, desc->experts);
    const int64_t id = host_get_index(&desc->ids, token, choice, desc->expert_map.shape[0]);
    return id < 0 ? -1 : (int32_t)host_get_index(&desc->expert_map, id, 0, desc->experts);
}

static void count_run(const void *argument, int64_t begin, int64_t end)
{
    const plan_job *job = argument;
    const moe_plan_desc *desc = job->desc;
    const int64_t top_k = desc->ids.shape[1];
    int32_t *counts = job->cursors + begin / job->run_tokens * desc->experts;
    for (int64_t token = begin; token < end; token++)
        for (int64_t choice = 0; choice < top_k; choice++) {
            const int32_t expert = token < job->live_tokens ? expert_of(desc, token, choice) : -1;
            job->slot_to_row[token * top_k + choice] = expert;
            if (expert >= 0)
                counts[expert]++;
        }
}

static void scan(const plan_job *job, int64_t runs)
{
    const moe_plan_desc *desc = job->desc;
    int32_t wanted = 0;
    job->starts[0] = job->offsets[0] = 0;
    for (int64_t expert = 0; expert < desc->experts; expert++) {
        for (int64_t run = 0; run < runs; run++) {
            int32_t *cursor = &job->cursors[run * desc->experts + expert];
            const int32_t count = *cursor;
            *cursor = wanted;
            wanted += count;
        }
        const int32_t demand = wanted - job->starts[expert];
        const int32_t kept = desc->capacity && demand > desc->capacity ? desc->capacity : demand;
        job->starts[expert + 1] = wanted;
        job->offsets[expert + 1] = job->offsets[expert] + kept;
        if (desc->counts.dtype)
            host_set(&desc->counts, expert, 0, kept);
        if (desc->demand.dtype)
            host_set(&desc->demand, expert, 0, demand);
    }
    if (desc->dropped.dtype)
        host_set(&desc->dropped, 0, 0, wanted - job->offsets[desc->experts]);
}

static double priority_of(const moe_plan_desc *desc, int64_t slot)
{
    if (desc->keep == MOE_KEEP_LARGEST_WEIGHT)
        return host_slot_weight(&desc->weights, slot);
    return desc->keep == MOE_KEEP_FIRST_CHOICES ? -(double)(slot % desc->ids.shape[1]) : 0;
}

static void place_run(const void *argument, int64_t begin, int64_t end)
{
    const plan_job *job = argument;
    const moe_plan_desc *desc = job->desc;
    int32_t *cursors = job->cursors + begin / job->run_tokens * desc->experts;
    for (int64_t slot = begin * desc->ids.shape[1]; slot < end * desc->ids.shape[1]; slot++) {
        const int32_t expert = job->slot_to_row[slot];
        if (expert < 0)
            continue;
        const int32_t row = cursors[expert]++;
        if (desc->capacity)
            job->candidates[row] = (candidate){priority_of(desc, slot), (int32_t)slot};
        else
            job->row_to_slot[row] = (int32_t)slot;
        job->slot_to_row[slot] = desc->capacity ? -1 : row;
    }
}

static int by_priority(const void *left, const void *right)
{
    const candidate *a = left;
    const candidate *b = right;
    return moe_ranks_before(b->priority, b->slot, a->priority, a->slot) -
           moe_ranks_before(a->priority, a->slot, b->priority, b->slot);
}

static int by_slot(const void *left, const void *right)
{
    return ((const candidate *)left)->slot - ((const candidate *)right)->slot;
}

static void keep_best(const void *argument, int64_t begin, int64_t end)
{
    const plan_job *job = argument;
    const moe_plan_desc *desc = job->desc;
    for (int64_t expert = begin; expert < end; expert++) {
        candidate *candidates = job->candidates + job->starts[expert];
        const int32_t demand = job->starts[expert + 1] - job->starts[expert];
        const int32_t kept = job->offsets[expert + 1] - job->offsets[expert];
        if (desc->keep != MOE_KEEP_LOWEST_SLOT && (desc->padded || kept < demand)) {
            qsort(candidates, (size_t)demand, sizeof *candidates, by_priority);
            if (!desc->padded)
                qsort(candidates, (size_t)kept, sizeof *candidates, by_slot);
        }
        const int32_t first =
            desc->padded ? (int32_t)expert * desc->capacity : job->offsets[expert];
        for (int32_t i = 0; i < kept; i++) {
            job->row_to_slot[first + i] = candidates[i].slot;
            job->slot_to_row[candidates[i].slot] = first + i;
        }
        for (int32_t i = kept; desc->padded && i < desc->capacity; i++)
            job->row_to_slot[first + i] = -1;
    }
}

void moe_host_plan(const moe_launch *launch, moe_host_loop *loop, const moe_plan_desc *desc)
{
    const int64_t tokens = desc->ids.shape[0];
    const int64_t slots = count_slots(desc);
    const int64_t runs = count_runs(desc);
    candidate *candidates = (candidate *)((char *)launch->scratch.memory + launch->scratch.offset);
    int32_t *starts = (int32_t *)(candidates + (desc->capacity ? slots : 0));
    const plan_job job = {.desc = desc,
                          .run_tokens = moe_divide_up(tokens, runs),
                          .live_tokens = host_live_tokens(&desc->live_tokens, tokens),
                          .candidates = candidates,
                          .starts = starts,
                          .cursors = starts + desc->experts + 1,
                          .offsets = host_data(&desc->offsets),
                          .row_to_slot = host_data(&desc->row_to_slot),
                          .slot_to_row = host_data(&desc->slot_to_row)};
    memset(job.cursors, 0, (size_t)(runs * desc->experts) * sizeof *job.cursors);
    loop(launch, tokens, job.run_tokens, count_run, &job);
    scan(&job, runs);
    loop(launch, tokens, job.run_tokens, place_run, &job);
    if (desc->capacity)
        loop(launch, desc->experts, moe_divide_up(desc->experts, runs), keep_best, &job);
    for (int64_t row = job.offsets[desc->experts]; !desc->padded && row < slots; row++)
        job.row_to_slot[row] = -1;
}
