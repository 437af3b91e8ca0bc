/* Sums, scans and ranking over a work-group of ITEMS, with no sub-groups. Every item takes part and
 * gets the result. */
#ifndef MOE_OPENCL_GROUP_H
#define MOE_OPENCL_GROUP_H

#include "backends/opencl/kernels/tensor.h"

/* A candidate. One with a negative id stands for none, and ranks last. */
typedef struct ranked {
    real value;
    int id;
} ranked;

FUNCTION ranked ranked_of(real value, int id)
{
    const ranked r = {value, id};
    return r;
}

FUNCTION bool is_before(ranked a, ranked b)
{
    return a.id >= 0 && (b.id < 0 || moe_ranks_before(a.value, a.id, b.value, b.id));
}

FUNCTION ranked better(ranked a, ranked b)
{
    return is_before(b, a) ? b : a;
}

/* Each item's part, and then the result. A kernel declares one, as only kernels may. */
typedef struct board {
    real values[ITEMS + 1];
    int ids[ITEMS + 1];
} board;

FUNCTION real group_sum(local board *b, real own)
{
    b->values[item_index()] = own;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (item_index() == 0) {
        real sum = 0;
        for (int i = 0; i < ITEMS; i += 4)
            sum += b->values[i] + b->values[i + 1] + b->values[i + 2] + b->values[i + 3];
        b->values[ITEMS] = sum;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    return b->values[ITEMS];
}

FUNCTION ranked group_best(local board *b, ranked own)
{
    b->values[item_index()] = own.value;
    b->ids[item_index()] = own.id;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (item_index() == 0) {
        ranked best = ranked_of(0, -1);
        for (int i = 0; i < ITEMS; i++)
            best = better(best, ranked_of(b->values[i], b->ids[i]));
        b->values[ITEMS] = best.value;
        b->ids[ITEMS] = best.id;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    return ranked_of(b->values[ITEMS], b->ids[ITEMS]);
}

/* Returns the sum over the items before the caller, and puts the group's in *total. `parts` has
 * ITEMS elements, and serves one call. */
FUNCTION long group_scan(local long *parts, long own, long *total)
{
    parts[item_index()] = own;
    barrier(CLK_LOCAL_MEM_FENCE);
    long before = 0;
    *total = 0;
    for (int i = 0; i < ITEMS; i++) {
        before = i == item_index() ? *total : before;
        *total += parts[i];
    }
    return before;
}

/* The start of the caller's run of `count` things, and in *end its end. */
FUNCTION int own_run(int count, int *end)
{
    const long each = (count - 1) / ITEMS + 1;
    *end = (int)min(each * (item_index() + 1), (long)count);
    return (int)min(each * item_index(), (long)count);
}

#endif
