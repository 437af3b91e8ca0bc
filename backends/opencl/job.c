#include "backends/opencl/job.h"

#include "backends/opencl/device.h"

#include <stdio.h>

typedef struct setter {
    cl_kernel kernel;
    cl_uint next;
    cl_int error;
} setter;

static void set(setter *s, size_t bytes, const void *value)
{
    if (s->error == CL_SUCCESS)
        s->error = clSetKernelArg(s->kernel, s->next++, bytes, value);
}

static void set_int(setter *s, int64_t value)
{
    set(s, sizeof(cl_int), &(cl_int){(cl_int)value});
}

static void set_tensor(setter *s, const moe_tensor *t)
{
    layout l = {0};
    cl_mem memory = NULL;
    if (t->dtype) {
        memory = t->memory;
        l = (layout){.offset = t->offset, .dtype = t->dtype, .columns = (int)t->shape[t->rank - 1]};
        for (int i = 0; i < t->rank && i < 3; i++)
            l.stride[i] = t->stride[i];
    }
    set(s, sizeof(cl_mem), &memory);
    set(s, sizeof l, &l);
}

static void set_argument(setter *s, const argument *a, moe_dtype storage)
{
    switch (a->kind) {
    case ARGUMENT_TENSOR:
        set_tensor(s, a->tensor);
        break;
    case ARGUMENT_MAP:
        set_tensor(s, &a->map->offsets);
        set_tensor(s, &a->map->row_to_slot);
        set_tensor(s, &a->map->slot_to_row);
        set_int(s, a->map->rows);
        set_int(s, a->map->experts);
        set_int(s, a->map->top_k);
        break;
    case ARGUMENT_INT:
        set_int(s, a->integer);
        break;
    case ARGUMENT_LONG:
        set(s, sizeof(cl_long), &a->integer);
        break;
    case ARGUMENT_END:
        break;
    case ARGUMENT_REAL:
        if (storage == MOE_F64)
            set(s, sizeof(cl_double), &a->real);
        else
            set(s, sizeof(cl_float), &(cl_float){(cl_float)a->real});
    }
}

static cl_int enqueue(cl_command_queue queue, const kernel *k, moe_dtype storage, int64_t groups,
                      const argument *arguments)
{
    setter s = {k->handle, 0, CL_SUCCESS};
    for (const argument *a = arguments; a->kind != ARGUMENT_END; a++)
        set_argument(&s, a, storage);
    const size_t items = (size_t)groups * k->items;
    return s.error != CL_SUCCESS ? s.error
                                 : clEnqueueNDRangeKernel(queue, k->handle, 1, NULL, &items,
                                                          &k->items, 0, NULL, NULL);
}

void job_launch(job *j, variant program, const char *name, int64_t groups,
                const argument *arguments)
{
    if (groups > INT32_MAX) /* kernels number their groups with an int */
        j->answer.kernel = NULL;
    cl_command_queue queue = NULL;
    if (!j->launch || groups == 0 || j->status != MOE_OK)
        return;
    j->status = find_queue(j->launch, &queue);
    if (j->status != MOE_OK)
        return;
    kernel k;
    pthread_mutex_lock(&j->device->lock);
    j->status = find_kernel(j->device, program, name, &k, j->launch->why);
    if (j->status == MOE_OK && k.items > k.most_items) {
        (void)snprintf(j->launch->why->text, sizeof j->launch->why->text,
                       "%s needs work-groups of %zu, and this device allows it %zu "
                       "(CL_KERNEL_WORK_GROUP_SIZE)",
                       name, k.items, k.most_items);
        j->status = MOE_ERROR_DEVICE;
    }
    if (j->status == MOE_OK)
        j->status =
            status_of(enqueue(queue, &k, program.storage, groups, arguments), name, j->launch->why);
    pthread_mutex_unlock(&j->device->lock);
}

static bool fits_wide(job *j, variant program, const char *name)
{
    if (j->device->most_items < WIDE_ITEMS)
        return false;
    if (!j->launch || j->status != MOE_OK)
        return true;
    kernel k;
    pthread_mutex_lock(&j->device->lock);
    j->status = find_kernel(j->device, program, name, &k, j->launch->why);
    pthread_mutex_unlock(&j->device->lock);
    return j->status != MOE_OK || k.items <= k.most_items;
}

variant job_fit(job *j, variant program, const char *name)
{
    if (program.tile == 128 && !fits_wide(j, program, name))
        program.tile = 64;
    if (program.tile != 128 && !fits_wide(j, program, name)) {
        program.is_narrow = true;
        program.tile /= 2;
    }
    return program;
}

moe_tensor job_take(job *j, moe_dtype dtype, int64_t rows, int64_t columns)
{
    const moe_buffer scratch = j->launch ? j->launch->scratch : (moe_buffer){0};
    moe_tensor tensor = moe_tensor_2d(scratch.memory, dtype, rows, columns);
    tensor.offset = scratch.offset + j->answer.scratch_bytes;
    j->answer.scratch_bytes += moe_divide_up(rows * columns * moe_dtype_bytes(dtype), 8) * 8;
    return tensor;
}
