#include "backends/opencl/device.h"

#include "backends/opencl/programs.h"
#include "backends/opencl/shared.h"

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_PLATFORMS = 16, MOST_DEVICES = 256 };

/* PoCL's first look for devices is not safe from several threads. */
static pthread_mutex_t listing = PTHREAD_MUTEX_INITIALIZER;

static moe_status refuse(moe_status status, const char *reason, moe_message *why)
{
    (void)snprintf(why->text, sizeof why->text, "%s", reason);
    return status;
}

/* A property that cannot be read is left as it was. */
#define READ(id, name, into) clGetDeviceInfo(id, name, sizeof(into), &(into), NULL)

static bool is_gpu(cl_device_id id)
{
    cl_device_type type = 0;
    READ(id, CL_DEVICE_TYPE, type);
    return type & CL_DEVICE_TYPE_GPU;
}

static cl_platform_id platform_of(cl_device_id id)
{
    cl_platform_id platform = NULL;
    clGetDeviceInfo(id, CL_DEVICE_PLATFORM, sizeof(cl_platform_id), &platform, NULL);
    return platform;
}

typedef struct device_list {
    cl_device_id ids[MOST_DEVICES];
    int32_t count;
} device_list;

/* Every platform's devices, GPUs first. Returns the number of platforms. */
static cl_uint list_all(device_list *list)
{
    cl_platform_id platforms[MOST_PLATFORMS];
    cl_uint platform_count = 0;
    if (clGetPlatformIDs(MOST_PLATFORMS, platforms, &platform_count) != CL_SUCCESS)
        return 0;
    for (int gpus = 1; gpus >= 0; gpus--) {
        for (cl_uint p = 0; p < platform_count && p < MOST_PLATFORMS; p++) {
            cl_device_id ids[MOST_DEVICES / MOST_PLATFORMS];
            const cl_uint room = MOST_DEVICES / MOST_PLATFORMS;
            cl_uint found = 0;
            if (clGetDeviceIDs(platforms[p], CL_DEVICE_TYPE_ALL, room, ids, &found) != CL_SUCCESS)
                continue;
            for (cl_uint i = 0; i < found && i < room; i++)
                if (is_gpu(ids[i]) == gpus)
                    list->ids[list->count++] = ids[i];
        }
    }
    return platform_count;
}

/* Fails unless there is a device with this index. */
static moe_status list_devices(cl_context context, int32_t index, device_list *list,
                               moe_message *why)
{
    cl_uint platforms = 1;
    list->count = 0;
    if (context) {
        size_t bytes = 0;
        const cl_int error =
            clGetContextInfo(context, CL_CONTEXT_DEVICES, sizeof list->ids, list->ids, &bytes);
        if (error != CL_SUCCESS)
            return status_of(error, "reading the context", why);
        list->count = (int32_t)(bytes / sizeof(cl_device_id));
    } else {
        pthread_mutex_lock(&listing);
        platforms = list_all(list);
        pthread_mutex_unlock(&listing);
    }
    if (index < list->count)
        return MOE_OK;
    return refuse(MOE_ERROR_UNAVAILABLE,
                  platforms ? "no device was found" : "no OpenCL platform is installed", why);
}

moe_status device_count(void *context, int32_t *devices, moe_message *why)
{
    device_list list;
    const moe_status status = list_devices(context, 0, &list, why);
    *devices = list.count;
    return status;
}

moe_status device_describe(void *context, int32_t index, moe_device_info *info, moe_message *why)
{
    device_list list;
    const moe_status status = list_devices(context, index, &list, why);
    if (status != MOE_OK)
        return status;
    cl_device_id id = list.ids[index];
    char name[256] = "", platform[256] = "";
    cl_ulong memory = 0;
    cl_uint units = 1;
    cl_device_fp_config fp64 = 0;
    READ(id, CL_DEVICE_NAME, name);
    READ(id, CL_DEVICE_GLOBAL_MEM_SIZE, memory);
    READ(id, CL_DEVICE_MAX_COMPUTE_UNITS, units);
    READ(id, CL_DEVICE_DOUBLE_FP_CONFIG, fp64);
    clGetPlatformInfo(platform_of(id), CL_PLATFORM_NAME, sizeof platform, platform, NULL);
    info->memory_bytes = (int64_t)memory;
    info->dtypes = 1 << MOE_F32 | 1 << MOE_F16 | 1 << MOE_BF16 | 1 << MOE_I32 | 1 << MOE_I64 |
                   (fp64 ? 1 << MOE_F64 : 0);
    info->is_gpu = is_gpu(id);
    info->compute_units = (int32_t)units;
    (void)snprintf(info->name, sizeof info->name, "%.84s (%.40s)", name, platform);
    (void)snprintf(info->tiers, sizeof info->tiers, "portable");
    return MOE_OK;
}

static moe_status check_abilities(cl_device_id id, moe_message *why)
{
    char version[256] = "";
    cl_bool compiles = CL_FALSE;
    size_t items = 0;
    READ(id, CL_DEVICE_OPENCL_C_VERSION, version);
    READ(id, CL_DEVICE_COMPILER_AVAILABLE, compiles);
    READ(id, CL_DEVICE_MAX_WORK_GROUP_SIZE, items);
    if (!compiles || strcmp(version, "OpenCL C 1.2") < 0)
        return refuse(MOE_ERROR_UNAVAILABLE, "the device has no compiler for OpenCL C 1.2", why);
    if (items < ITEMS)
        return refuse(MOE_ERROR_UNAVAILABLE, "the device has no work-groups of 64", why);
    return MOE_OK;
}

static void log_versions(const device *d)
{
    char version[256] = "", driver[256] = "";
    READ(d->id, CL_DEVICE_VERSION, version);
    READ(d->id, CL_DRIVER_VERSION, driver);
    (void)fprintf(stderr, "libmoe: %s, driver %s, work-groups of up to %zu\n", version, driver,
                  d->most_items);
}

static cl_int connect(device *d, cl_context adopted)
{
    const cl_context_properties properties[] = {CL_CONTEXT_PLATFORM,
                                                (cl_context_properties)platform_of(d->id), 0};
    cl_int error = adopted ? clRetainContext(adopted) : CL_SUCCESS;
    if (error == CL_SUCCESS)
        d->context = adopted ? adopted : clCreateContext(properties, 1, &d->id, NULL, NULL, &error);
    if (error == CL_SUCCESS)
        d->queue = clCreateCommandQueue(d->context, d->id, 0, &error);
    if (error == CL_SUCCESS)
        d->specimen = clCreateBuffer(d->context, CL_MEM_READ_WRITE, 1, NULL, &error);
    return error;
}

moe_status device_open(const moe_open_args *args, void **opened, moe_message *why)
{
    device_list list;
    moe_status status = list_devices(args->native_context, args->index, &list, why);
    if (status == MOE_OK)
        status = check_abilities(list.ids[args->index], why);
    if (status != MOE_OK)
        return status;
    device *d = calloc(1, sizeof *d);
    if (!d)
        return refuse(MOE_ERROR_MEMORY, "out of host memory", why);
    d->id = list.ids[args->index];
    d->compute_units = args->info->compute_units;
    READ(d->id, CL_DEVICE_MAX_WORK_GROUP_SIZE, d->most_items);
    d->log = args->log;
    if (d->log)
        log_versions(d);
    pthread_mutex_init(&d->lock, NULL);
    status = status_of(connect(d, args->native_context), "opening the device", why);
    if (status == MOE_OK)
        *opened = d;
    else
        device_close(d);
    return status;
}

void device_close(void *opened)
{
    device *d = opened;
    if (d->queue) {
        clFinish(d->queue);
        clReleaseCommandQueue(d->queue);
    }
    release_programs(d);
    device_free(d, d->specimen);
    if (d->context)
        clReleaseContext(d->context);
    pthread_mutex_destroy(&d->lock);
    free(d);
}

moe_status device_allocate(void *opened, int64_t bytes, void **memory, moe_message *why)
{
    const device *d = opened;
    cl_int error = CL_INVALID_BUFFER_SIZE;
    cl_ulong all = 0; /* NVIDIA's OpenCL grants any size, and fails only on first use */
    READ(d->id, CL_DEVICE_GLOBAL_MEM_SIZE, all);
    if ((cl_ulong)bytes <= all)
        *memory = clCreateBuffer(d->context, CL_MEM_READ_WRITE, (size_t)bytes, NULL, &error);
    cl_ulong most = all; /* some runtimes grant more, so it is asked only after a failure */
    if (error != CL_SUCCESS)
        READ(d->id, CL_DEVICE_MAX_MEM_ALLOC_SIZE, most);
    if ((cl_ulong)bytes <= most)
        return status_of(error, "allocating memory", why);
    (void)snprintf(
        why->text, sizeof why->text,
        "out of memory: %lld bytes are more than the %llu that this device allows in one buffer "
        "(CL_DEVICE_MAX_MEM_ALLOC_SIZE)",
        (long long)bytes, (unsigned long long)most);
    return MOE_ERROR_MEMORY;
}

void device_free(void *opened, void *memory)
{
    (void)opened;
    if (memory)
        clReleaseMemObject(memory);
}

moe_status find_queue(const moe_launch *launch, cl_command_queue *queue)
{
    const device *d = launch->device;
    *queue = launch->stream ? launch->stream : d->queue;
    cl_command_queue_properties properties = 0;
    if (launch->stream)
        clGetCommandQueueInfo(*queue, CL_QUEUE_PROPERTIES, sizeof properties, &properties, NULL);
    if (properties & CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE)
        return refuse(MOE_ERROR_INVALID, "stream: expected an in-order queue", launch->why);
    return MOE_OK;
}

moe_status device_upload(moe_launch *launch, void *memory, int64_t offset, const void *host,
                         int64_t bytes)
{
    cl_command_queue queue;
    moe_status status = find_queue(launch, &queue);
    if (status == MOE_OK)
        status = status_of(clEnqueueWriteBuffer(queue, memory, CL_TRUE, (size_t)offset,
                                                (size_t)bytes, host, 0, NULL, NULL),
                           "copying to the device", launch->why);
    /* A blocking write promises only that `host` has been read. */
    return status == MOE_OK ? device_synchronize(launch) : status;
}

moe_status device_download(moe_launch *launch, void *host, void *memory, int64_t offset,
                           int64_t bytes)
{
    cl_command_queue queue;
    const moe_status status = find_queue(launch, &queue);
    if (status != MOE_OK)
        return status;
    return status_of(clEnqueueReadBuffer(queue, memory, CL_TRUE, (size_t)offset, (size_t)bytes,
                                         host, 0, NULL, NULL),
                     "copying from the device", launch->why);
}

moe_status device_synchronize(moe_launch *launch)
{
    cl_command_queue queue;
    const moe_status status = find_queue(launch, &queue);
    return status == MOE_OK ? status_of(clFinish(queue), "waiting for the queue", launch->why)
                            : status;
}

/* The loader would jump through anything that it is given. Under cl_khr_icd an object starts with
 * its platform's table of functions, so a host pointer is known by lacking that. */
int32_t device_can_address(void *opened, void *memory, int64_t offset, int64_t bytes)
{
    const device *d = opened;
    cl_context context = NULL;
    size_t size = 0;
    if (memcmp(memory, d->specimen, sizeof(void *)) != 0)
        return 0;
    clGetMemObjectInfo(memory, CL_MEM_CONTEXT, sizeof(cl_context), &context, NULL);
    clGetMemObjectInfo(memory, CL_MEM_SIZE, sizeof size, &size, NULL);
    return context == d->context && offset >= 0 && (uint64_t)offset + (uint64_t)bytes <= size;
}
