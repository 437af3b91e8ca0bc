/* An open device. It is constant once open, so threads share it freely. */
#ifndef MOE_CORE_RUNTIME_DEVICE_H
#define MOE_CORE_RUNTIME_DEVICE_H

#include <moe/driver.h>

#include <stdbool.h>

struct moe_device {
    moe_driver driver;
    void *state; /* the driver's */
    moe_device_info info;
    moe_fusion fusion;
    bool log;
    int64_t multiprocessors; /* the default of a context's */
    moe_device *host;        /* the CPU, for kernels that the driver lacks or declines */
};

#endif
