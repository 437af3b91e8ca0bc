/* The stable sort of slots by expert, which keeps each expert's lowest slots. plan.cu builds the
 * other capacity policies on it. */
#ifndef MOE_GPU_ROUTING_SORT_H
#define MOE_GPU_ROUTING_SORT_H

#include "backends/gpu/support/launch.h"
#include "backends/gpu/support/operands.h"

namespace moe
{

struct Sort {
    Tokens tokens;
    Integers ids;
    const int32_t *expert_map; /* optional */
    int64_t id_limit;
    int32_t slots, experts;
    int32_t capacity;         /* INT32_MAX for none */
    int32_t counted_capacity; /* the one that `dropped` is counted against */
    bool padded;
    const int32_t *positions; /* optional, when padded: each slot's position within its expert */
    int32_t *counts, *demand, *dropped, *slot_to_row; /* optional */
    int32_t *offsets, *row_to_slot;
    int32_t *histograms; /* of sort_scratch bytes */
};

int64_t sort_scratch(int64_t slots, int experts);
moe_status sort_slots(moe_launch *launch, const Sort &sort);

} // namespace moe
#endif
