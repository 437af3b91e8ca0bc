/* The vtable's kernel slots, by number. */
#ifndef MOE_CORE_RUNTIME_SLOTS_H
#define MOE_CORE_RUNTIME_SLOTS_H

#include "backends/common/slots.h"

#include <stdbool.h>

bool moe_op_filled(const moe_driver *driver, moe_op op);

/* `desc` is the descriptor that `op` takes. */
moe_status moe_op_run(const moe_driver *driver, moe_op op, moe_launch *launch, const void *desc);

#endif
