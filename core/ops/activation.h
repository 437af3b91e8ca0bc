#ifndef MOE_CORE_OPS_ACTIVATION_H
#define MOE_CORE_OPS_ACTIVATION_H

#include "core/runtime/check.h"

/* Checks an optional activation, and fills in its defaults. */
moe_act moe_check_activation(moe_call *call, const moe_activation *given);

/* How many columns of z make one of a. */
static inline int64_t moe_act_inputs(const moe_act *act)
{
    return act->gating == MOE_GATE_NONE ? 1 : 2;
}

#endif
