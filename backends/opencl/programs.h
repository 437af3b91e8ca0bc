/* The kernels' programs. Each is built when a device first needs it, and kept until that closes. */
#ifndef MOE_OPENCL_PROGRAMS_H
#define MOE_OPENCL_PROGRAMS_H

#include "backends/opencl/state.h"

#include <stdbool.h>

/* The text of kernels/NAME.cl. The list ends with a null name. */
typedef struct source {
    const char *name;
    const char *text;
} source;

extern const source sources[];

/* A source, and the values of STORAGE, TILE, FORMAT, SCALES and NARROW that it is built with. */
typedef struct variant {
    const char *source;
    moe_dtype storage;
    int32_t tile;
    moe_format format;
    moe_dtype scales;
    bool is_narrow; /* it has groups of ITEMS in place of WIDE_ITEMS */
} variant;

typedef struct kernel {
    const char *name;
    cl_kernel handle;
    size_t items;      /* in a work-group */
    size_t most_items; /* that the device allows this kernel */
} kernel;

/* The caller holds the device's lock for as long as it uses the kernel. */
moe_status find_kernel(device *d, variant wanted, const char *name, kernel *found,
                       moe_message *why);

void release_programs(device *d);

#endif
