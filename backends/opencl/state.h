/* An open device, and the errors of its runtime: what every part of the driver uses. */
#ifndef MOE_OPENCL_STATE_H
#define MOE_OPENCL_STATE_H

#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#include <moe/driver.h>
#include <pthread.h>

typedef struct device {
    cl_device_id id;
    cl_context context;
    cl_command_queue queue; /* for calls that name none */
    cl_mem specimen;        /* to tell a cl_mem from a host pointer */
    size_t most_items;      /* in any work-group */
    int32_t compute_units;
    int32_t log;
    pthread_mutex_t lock; /* over `programs`, whose kernels hold their arguments */
    struct program *programs;
} device;

/* The status for an OpenCL error, with the reason in `why`. */
moe_status status_of(cl_int error, const char *doing, moe_message *why);

#endif
