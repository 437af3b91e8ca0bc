#include "backends/opencl/state.h"

#include <stdbool.h>
#include <stdio.h>

moe_status status_of(cl_int error, const char *doing, moe_message *why)
{
    if (error == CL_SUCCESS)
        return MOE_OK;
    const bool memory = error == CL_OUT_OF_HOST_MEMORY || error == CL_INVALID_BUFFER_SIZE ||
                        error == CL_MEM_OBJECT_ALLOCATION_FAILURE;
    (void)snprintf(why->text, sizeof why->text, "%s: OpenCL error %d%s", doing, error,
                   memory                        ? ", out of memory"
                   : error == CL_INVALID_CONTEXT ? ", an object of another context"
                                                 : "");
    return memory ? MOE_ERROR_MEMORY : MOE_ERROR_DEVICE;
}
