#ifndef MOE_CORE_OPS_PLAN_H
#define MOE_CORE_OPS_PLAN_H

#include "core/runtime/check.h"

/* The arrays of a caller's plan that a call reads. */
enum { MOE_NEEDS_OFFSETS = 1, MOE_NEEDS_ROW_TO_SLOT = 2, MOE_NEEDS_SLOT_TO_ROW = 4 };

/* Checks a caller's plan as an input. The arrays that are not needed come out absent. */
moe_plan moe_check_plan(moe_call *call, const moe_plan *given, unsigned needs);

/* Checks the optional capacity into `desc`. Only forward writes the number dropped. */
void moe_check_capacity(moe_call *call, const moe_capacity *given, bool is_forward,
                        moe_plan_desc *desc);

void moe_check_expert_map(moe_call *call, moe_tensor *expert_map);

/* Makes room for a plan that backward will need. */
moe_row_map moe_take_plan(moe_call *call, int64_t tokens, int32_t top_k, int32_t experts);

/* Builds the plan that `desc` asks for in the arrays of `map`. */
void moe_plan_into(moe_call *call, moe_plan_desc desc, const moe_row_map *map);

#endif
