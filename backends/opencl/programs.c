#include "backends/opencl/programs.h"

#include "backends/common/formats/list.h"
#include "backends/opencl/shared.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_KERNELS = 8 };

typedef struct program {
    struct program *next;
    variant variant;
    cl_program handle;
    kernel kernels[MOST_KERNELS];
} program;

/* The enumerators that kernels use. moe.h is not OpenCL C. */
#define NAMED(enumerator)                                                                          \
    {                                                                                              \
#enumerator, enumerator                                                                    \
    }
#define NAMED_FORMAT(format, ...) {#format, format},
static const struct {
    const char *name;
    int value;
} enumerators[] = {NAMED(MOE_F32),
                   NAMED(MOE_F64),
                   NAMED(MOE_F16),
                   NAMED(MOE_BF16),
                   NAMED(MOE_I32),
                   NAMED(MOE_I64),
                   NAMED(MOE_E2M1),
                   NAMED(MOE_E4M3),
                   NAMED(MOE_E8M0),
                   NAMED(MOE_SILU),
                   NAMED(MOE_GELU),
                   NAMED(MOE_GELU_TANH),
                   NAMED(MOE_RELU),
                   NAMED(MOE_RELU_SQUARED),
                   NAMED(MOE_GATE_NONE),
                   NAMED(MOE_GATE_INTERLEAVED),
                   NAMED(MOE_SCORE_SOFTMAX),
                   NAMED(MOE_SCORE_SIGMOID),
                   NAMED(MOE_SCORE_IDENTITY),
                   NAMED(MOE_WEIGHTS_RENORMALIZED),
                   NAMED(MOE_ORDER_ID),
                   NAMED(MOE_GROUP_TOP2),
                   NAMED(MOE_AT_ROW),
                   NAMED(MOE_AT_SLOT),
                   NAMED(MOE_AT_EXPERT),
                   MOE_EACH_FORMAT(NAMED_FORMAT)};

static void write_options(variant v, char *options, size_t room)
{
    size_t used = (size_t)snprintf(
        options, room,
        "-cl-std=CL1.2 -w -DSTORAGE=%d -DTILE=%d -DFORMAT=%d -DSCALES=%d -DNARROW=%d", v.storage,
        v.tile, v.format, v.scales, v.is_narrow);
    for (size_t i = 0; i < sizeof enumerators / sizeof *enumerators && used < room; i++)
        used += (size_t)snprintf(options + used, room - used, " -D%s=%d", enumerators[i].name,
                                 enumerators[i].value);
}

/* Adds the start of the compiler's log to `why`. */
static void explain(const device *d, const program *p, moe_message *why)
{
    size_t bytes = 0;
    clGetProgramBuildInfo(p->handle, d->id, CL_PROGRAM_BUILD_LOG, 0, NULL, &bytes);
    char *log = calloc(bytes + 1, 1);
    if (!log)
        return;
    clGetProgramBuildInfo(p->handle, d->id, CL_PROGRAM_BUILD_LOG, bytes, log, NULL);
    const size_t used = strlen(why->text);
    (void)snprintf(why->text + used, sizeof why->text - used, ": %s", log);
    if (d->log)
        (void)fprintf(stderr, "libmoe: building %s.cl: %s\n", p->variant.source, log);
    free(log);
}

static moe_status build(const device *d, program *p, moe_message *why)
{
    const source *s = sources;
    while (s->name && strcmp(s->name, p->variant.source) != 0)
        s++;
    const char *text = s->text;
    char options[4096];
    write_options(p->variant, options, sizeof options);
    cl_int error;
    p->handle = clCreateProgramWithSource(d->context, 1, &text, NULL, &error);
    if (error != CL_SUCCESS)
        return status_of(error, "making a program", why);
    error = clBuildProgram(p->handle, 1, &d->id, options, NULL, NULL);
    const moe_status status = status_of(error, "building a program", why);
    if (status != MOE_OK) {
        explain(d, p, why);
        clReleaseProgram(p->handle);
    }
    return status;
}

static moe_status find_program(device *d, variant wanted, program **found, moe_message *why)
{
    for (program *p = d->programs; p; p = p->next) {
        if (p->variant.storage == wanted.storage && p->variant.tile == wanted.tile &&
            p->variant.format == wanted.format && p->variant.scales == wanted.scales &&
            p->variant.is_narrow == wanted.is_narrow &&
            strcmp(p->variant.source, wanted.source) == 0) {
            *found = p;
            return MOE_OK;
        }
    }
    program built = {.next = d->programs, .variant = wanted};
    const moe_status status = build(d, &built, why);
    if (status != MOE_OK)
        return status;
    *found = malloc(sizeof built);
    if (!*found) {
        clReleaseProgram(built.handle);
        return status_of(CL_OUT_OF_HOST_MEMORY, "keeping a program", why);
    }
    **found = built;
    d->programs = *found;
    return MOE_OK;
}

static cl_int make_kernel(const device *d, const program *p, const char *name, kernel *k)
{
    cl_int error;
    size_t items[3], most_items;
    cl_kernel handle = clCreateKernel(p->handle, name, &error);
    if (error != CL_SUCCESS)
        return error;
    error = clGetKernelWorkGroupInfo(handle, d->id, CL_KERNEL_COMPILE_WORK_GROUP_SIZE, sizeof items,
                                     items, NULL);
    if (error == CL_SUCCESS)
        error = clGetKernelWorkGroupInfo(handle, d->id, CL_KERNEL_WORK_GROUP_SIZE,
                                         sizeof most_items, &most_items, NULL);
    if (error == CL_SUCCESS)
        *k = (kernel){name, handle, items[0], most_items};
    else
        clReleaseKernel(handle);
    return error;
}

moe_status find_kernel(device *d, variant wanted, const char *name, kernel *found, moe_message *why)
{
    program *p = NULL;
    wanted.is_narrow |= d->most_items < WIDE_ITEMS; /* or its other kernels might not build */
    const moe_status status = find_program(d, wanted, &p, why);
    if (!p)
        return status;
    for (kernel *k = p->kernels; k < p->kernels + MOST_KERNELS; k++) {
        const cl_int error = k->name ? CL_SUCCESS : make_kernel(d, p, name, k);
        if (!k->name || strcmp(k->name, name) == 0) {
            *found = *k;
            return status_of(error, name, why);
        }
    }
    return status_of(CL_OUT_OF_RESOURCES, name, why);
}

void release_programs(device *d)
{
    while (d->programs) {
        program *p = d->programs;
        d->programs = p->next;
        for (int i = 0; i < MOST_KERNELS && p->kernels[i].name; i++)
            clReleaseKernel(p->kernels[i].handle);
        clReleaseProgram(p->handle);
        free(p);
    }
}
