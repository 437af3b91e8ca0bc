#ifndef MOE_CORE_RUNTIME_STAGING_H
#define MOE_CORE_RUNTIME_STAGING_H

#include "core/runtime/device.h"

/* Runs a kernel that the device's driver lacks on the CPU driver, through copies. It waits. */
moe_status moe_stage_on_host(const moe_device *device, moe_op op, moe_launch *launch,
                             const moe_desc *desc);

#endif
