/* The OpenCL driver, with each call that makes an object or enqueues work failing in turn. Its
 * objects are linked here, with those calls wrapped. */
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>

#include "tests/core/faults.h"

extern const moe_driver moe_driver_opencl_v1;

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker chooses these names */

/* `parameters` end with cl_int *error. */
#define MAKER(type, make, release, parameters, arguments)                                          \
    type __real_##make parameters;                                                                 \
    cl_int __real_##release(type object);                                                          \
    type __wrap_##make parameters                                                                  \
    {                                                                                              \
        *error = CL_OUT_OF_RESOURCES;                                                              \
        return fails() ? NULL : counted(__real_##make arguments);                                  \
    }                                                                                              \
    cl_int __wrap_##release(type object)                                                           \
    {                                                                                              \
        live_objects--;                                                                            \
        return __real_##release(object);                                                           \
    }

#define ACTION(name, parameters, arguments)                                                        \
    cl_int __real_##name parameters;                                                               \
    cl_int __wrap_##name parameters                                                                \
    {                                                                                              \
        return fails() ? CL_OUT_OF_RESOURCES : __real_##name arguments;                            \
    }

/* clang-format off */
MAKER(cl_context, clCreateContext, clReleaseContext,
      (const cl_context_properties *a, cl_uint b, const cl_device_id *c, void (*d)(void), void *e, cl_int *error),
      (a, b, c, d, e, error))
MAKER(cl_command_queue, clCreateCommandQueue, clReleaseCommandQueue,
      (cl_context a, cl_device_id b, cl_command_queue_properties c, cl_int *error), (a, b, c, error))
MAKER(cl_mem, clCreateBuffer, clReleaseMemObject,
      (cl_context a, cl_mem_flags b, size_t c, void *d, cl_int *error), (a, b, c, d, error))
MAKER(cl_program, clCreateProgramWithSource, clReleaseProgram,
      (cl_context a, cl_uint b, const char **c, const size_t *d, cl_int *error), (a, b, c, d, error))
MAKER(cl_kernel, clCreateKernel, clReleaseKernel,
      (cl_program a, const char *b, cl_int *error), (a, b, error))

ACTION(clBuildProgram,
       (cl_program a, cl_uint b, const cl_device_id *c, const char *d, void (*e)(void), void *f),
       (a, b, c, d, e, f))
ACTION(clGetKernelWorkGroupInfo,
       (cl_kernel a, cl_device_id b, cl_kernel_work_group_info c, size_t d, void *e, size_t *f),
       (a, b, c, d, e, f))
ACTION(clEnqueueNDRangeKernel,
       (cl_command_queue a, cl_kernel b, cl_uint c, const size_t *d, const size_t *e, const size_t *f, cl_uint g, const cl_event *h, cl_event *i),
       (a, b, c, d, e, f, g, h, i))
ACTION(clEnqueueWriteBuffer,
       (cl_command_queue a, cl_mem b, cl_bool c, size_t d, size_t e, const void *f, cl_uint g, const cl_event *h, cl_event *i),
       (a, b, c, d, e, f, g, h, i))
ACTION(clEnqueueReadBuffer,
       (cl_command_queue a, cl_mem b, cl_bool c, size_t d, size_t e, void *f, cl_uint g, const cl_event *h, cl_event *i),
       (a, b, c, d, e, f, g, h, i))
ACTION(clFinish, (cl_command_queue a), (a))
/* clang-format on */

/* A kernel has dozens of arguments, and one loop sets them all. */
cl_int __real_clSetKernelArg(cl_kernel kernel, cl_uint index, size_t bytes, const void *value);
cl_int __wrap_clSetKernelArg(cl_kernel kernel, cl_uint index, size_t bytes, const void *value)
{
    return index == 1 && fails() ? CL_OUT_OF_RESOURCES
                                 : __real_clSetKernelArg(kernel, index, bytes, value);
}
/* NOLINTEND(bugprone-reserved-identifier) */

int main(void)
{
    return test_runtime_failures(&moe_driver_opencl_v1, "OpenCL error -5");
}
