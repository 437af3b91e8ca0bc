/* Linked with the OpenCL driver's objects, to make a device that allows its kernels smaller
 * work-groups than its largest, as Adreno does. It allows MOE_TEST_ITEMS to the programs whose
 * build options hold MOE_TEST_PROGRAMS. */
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker chooses these names */
cl_int __real_clGetKernelWorkGroupInfo(cl_kernel kernel, cl_device_id id,
                                       cl_kernel_work_group_info name, size_t bytes, void *value,
                                       size_t *written);
cl_int __real_clEnqueueNDRangeKernel(cl_command_queue queue, cl_kernel kernel, cl_uint rank,
                                     const size_t *first, const size_t *items, const size_t *group,
                                     cl_uint waits, const cl_event *awaited, cl_event *event);

static size_t limit_of(cl_kernel kernel, cl_device_id id)
{
    const char *programs = getenv("MOE_TEST_PROGRAMS"), *items = getenv("MOE_TEST_ITEMS");
    cl_program program = NULL;
    char options[4096] = "";
    clGetKernelInfo(kernel, CL_KERNEL_PROGRAM, sizeof(cl_program), &program, NULL);
    clGetProgramBuildInfo(program, id, CL_PROGRAM_BUILD_OPTIONS, sizeof options, options, NULL);
    return items && (!programs || strstr(options, programs)) ? strtoul(items, NULL, 10) : SIZE_MAX;
}

cl_int __wrap_clGetKernelWorkGroupInfo(cl_kernel kernel, cl_device_id id,
                                       cl_kernel_work_group_info name, size_t bytes, void *value,
                                       size_t *written)
{
    const cl_int error = __real_clGetKernelWorkGroupInfo(kernel, id, name, bytes, value, written);
    const size_t limit = limit_of(kernel, id);
    if (error == CL_SUCCESS && name == CL_KERNEL_WORK_GROUP_SIZE && *(size_t *)value > limit) {
        *(size_t *)value = limit;
        printf("a kernel was limited to %zu\n", limit);
    }
    return error;
}

cl_int __wrap_clEnqueueNDRangeKernel(cl_command_queue queue, cl_kernel kernel, cl_uint rank,
                                     const size_t *first, const size_t *items, const size_t *group,
                                     cl_uint waits, const cl_event *awaited, cl_event *event)
{
    cl_device_id id = NULL;
    clGetCommandQueueInfo(queue, CL_QUEUE_DEVICE, sizeof(cl_device_id), &id, NULL);
    if (*group > limit_of(kernel, id))
        return CL_INVALID_WORK_GROUP_SIZE;
    return __real_clEnqueueNDRangeKernel(queue, kernel, rank, first, items, group, waits, awaited,
                                         event);
}
/* NOLINTEND(bugprone-reserved-identifier) */
