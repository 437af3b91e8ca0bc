/* The plan: its checks, and its lowering. The host's implementation is in core/host. */
#include "core/ops/plan.h"

#include "core/runtime/kernels.h"

#include <inttypes.h>

static moe_plan read_plan(moe_call *call, const moe_plan *given)
{
    moe_plan plan;
    moe_check_struct(call, "plan", MOE_IN, &plan, sizeof plan, given);
    moe_check_range(call, "plan.reserved", plan.reserved, 0, 0);
    return plan;
}

static void check_offsets(moe_call *call, moe_tensor *offsets, unsigned use)
{
    moe_check_tensor(call, "plan.offsets", offsets, use | MOE_DENSE, MOE_INT32, moe_list(MOE_ANY));
    moe_check_expert_count(call, "plan.offsets", offsets->shape[0] - 1);
}

moe_plan moe_check_plan(moe_call *call, const moe_plan *given, unsigned needs)
{
    const moe_plan all = read_plan(call, given);
    moe_plan plan = {.padded = all.padded};
    if (needs & MOE_NEEDS_OFFSETS) {
        if (plan.padded)
            moe_refuse(call, MOE_ERROR_INVALID, "plan.padded", "this call needs an unpadded plan");
        plan.offsets = all.offsets;
        check_offsets(call, &plan.offsets, MOE_IN);
    }
    if (needs & MOE_NEEDS_SLOT_TO_ROW) {
        plan.slot_to_row = all.slot_to_row;
        moe_check_slots(call, "plan.slot_to_row", &plan.slot_to_row, MOE_DENSE, MOE_INT32, MOE_ANY);
    }
    if (needs & MOE_NEEDS_ROW_TO_SLOT) {
        const bool is_inverse = needs & MOE_NEEDS_SLOT_TO_ROW && !plan.padded;
        plan.row_to_slot = all.row_to_slot;
        moe_check_tensor(call, "plan.row_to_slot", &plan.row_to_slot, MOE_DENSE, MOE_INT32,
                         moe_list(is_inverse ? moe_elements(&plan.slot_to_row) : MOE_ANY));
    }
    return plan;
}

void moe_check_capacity(moe_call *call, const moe_capacity *given, bool is_forward,
                        moe_plan_desc *desc)
{
    moe_capacity capacity;
    if (!moe_check_struct(call, "capacity", MOE_OPTIONAL, &capacity, sizeof capacity, given))
        return;
    moe_check_range(call, "capacity.rows", capacity.rows, 1, INT32_MAX);
    moe_check_range(call, "capacity.keep", capacity.keep, MOE_KEEP_LOWEST_SLOT,
                    MOE_KEEP_LARGEST_WEIGHT);
    desc->capacity = capacity.rows;
    desc->keep = capacity.keep;
    desc->dropped = is_forward ? capacity.dropped : MOE_ABSENT;
    moe_check_tensor(call, "capacity.dropped", &desc->dropped, MOE_OUT | MOE_OPTIONAL, MOE_INT32,
                     moe_list(1));
}

void moe_check_expert_map(moe_call *call, moe_tensor *expert_map)
{
    moe_check_tensor(call, "expert_map", expert_map, MOE_OPTIONAL | MOE_DENSE, MOE_INT32,
                     moe_list(MOE_POSITIVE));
}

moe_row_map moe_take_plan(moe_call *call, int64_t tokens, int32_t top_k, int32_t experts)
{
    moe_row_map map = {.rows = tokens * top_k, .experts = experts, .top_k = top_k};
    map.offsets = moe_flatten(moe_take_saved(call, MOE_I32, 1, experts + 1));
    map.row_to_slot = moe_flatten(moe_take_saved(call, MOE_I32, tokens, top_k));
    map.slot_to_row = moe_flatten(moe_take_saved(call, MOE_I32, tokens, top_k));
    return map;
}

void moe_plan_into(moe_call *call, moe_plan_desc desc, const moe_row_map *map)
{
    desc.experts = map->experts;
    desc.offsets = map->offsets;
    desc.row_to_slot = map->row_to_slot;
    desc.slot_to_row = map->slot_to_row;
    if (desc.keep != MOE_KEEP_LARGEST_WEIGHT)
        desc.weights = MOE_ABSENT;
    if (map->rows > 0) {
        moe_call_launch(call, "plan", MOE_OP_PLAN, &desc.head);
        return;
    }
    moe_fill(call, desc.counts, 0);
    moe_fill(call, desc.demand, 0);
    moe_fill(call, desc.dropped, 0);
    moe_fill(call, desc.offsets, 0);
    moe_fill(call, desc.row_to_slot, -1);
}

/* The length of row_to_slot. */
static int64_t check_row_count(moe_call *call, const moe_plan_desc *desc, int64_t experts)
{
    if (!desc->padded)
        return moe_elements(&desc->ids);
    const int64_t rows = experts * desc->capacity;
    if (desc->capacity == 0)
        moe_refuse(call, MOE_ERROR_INVALID, "capacity", "missing, and a padded plan needs it");
    if (rows > INT32_MAX)
        moe_refuse(call, MOE_ERROR_INVALID, "capacity.rows",
                   "expected under 2^31 padded rows in all, got %" PRId64, rows);
    return rows;
}

moe_status moe_plan_build(const moe_context *context, const moe_plan_args *args)
{
    moe_call call;
    moe_plan_args own;
    moe_call_begin(&call, context);
    moe_check_struct(&call, "args", MOE_IN, &own, sizeof own, args);
    moe_plan plan = read_plan(&call, own.plan);
    moe_check_slots(&call, "ids", &own.ids, MOE_IN, MOE_INTEGERS, MOE_ANY);
    moe_check_expert_map(&call, &own.expert_map);
    moe_check_live_tokens(&call, &own.live_tokens);
    const moe_shape slots = moe_matrix(own.ids.shape[0], own.ids.shape[1]);

    moe_plan_desc desc = {.padded = plan.padded != 0,
                          .ids = own.ids,
                          .weights = own.weights,
                          .expert_map = own.expert_map,
                          .live_tokens = own.live_tokens,
                          .counts = plan.counts};
    moe_check_capacity(&call, own.capacity, true, &desc);
    if (desc.keep == MOE_KEEP_LARGEST_WEIGHT)
        moe_check_tensor(&call, "weights", &desc.weights, MOE_IN, MOE_FLOATS, slots);
    check_offsets(&call, &plan.offsets, MOE_OUT);
    const int64_t experts = plan.offsets.shape[0] - 1;
    moe_check_tensor(&call, "plan.counts", &desc.counts, MOE_OUT | MOE_OPTIONAL | MOE_DENSE,
                     MOE_INT32, moe_list(experts));
    moe_check_tensor(&call, "plan.row_to_slot", &plan.row_to_slot, MOE_OUT | MOE_DENSE, MOE_INT32,
                     moe_list(check_row_count(&call, &desc, experts)));
    moe_check_tensor(&call, "plan.slot_to_row", &plan.slot_to_row, MOE_OUT | MOE_DENSE, MOE_INT32,
                     slots);

    const moe_row_map map = {.rows = moe_elements(&own.ids),
                             .experts = (int32_t)experts,
                             .offsets = plan.offsets,
                             .row_to_slot = plan.row_to_slot,
                             .slot_to_row = moe_flatten(plan.slot_to_row)};
    while (moe_call_pass(&call))
        moe_plan_into(&call, desc, &map);
    return call.status;
}
