#ifndef MOE_CORE_OPS_ROUTE_H
#define MOE_CORE_OPS_ROUTE_H

#include "core/runtime/check.h"

/* Checks the routing options into `desc`, and returns k. */
int32_t moe_check_routing(moe_call *call, const moe_routing *given, int64_t tokens, int64_t experts,
                          moe_route_desc *desc);

/* `op` is MOE_OP_ROUTE or MOE_OP_ROUTE_GRAD. */
void moe_route(moe_call *call, moe_op op, moe_route_desc desc);

#endif
