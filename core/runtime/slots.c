#include "core/runtime/slots.h"

#define IS_FILLED(op, slot, kernel, descriptor) [op] = driver->slot,

bool moe_op_filled(const moe_driver *driver, moe_op op)
{
    const bool filled[MOE_OP_COUNT] = {MOE_EACH_SLOT(IS_FILLED)};
    return filled[op];
}

#define RUN(op, slot, kernel, descriptor)                                                          \
    case op:                                                                                       \
        return driver->slot(launch, desc);

moe_status moe_op_run(const moe_driver *driver, moe_op op, moe_launch *launch, const void *desc)
{
    switch (op) {
        MOE_EACH_SLOT(RUN)
    default:
        return MOE_ERROR_UNSUPPORTED;
    }
}
