/* The CPU driver's vtable: each kernel slot runs the best tier's kernel that takes its descriptor.
 */
#include "backends/common/formats/traits.h"
#include "backends/cpu/device.h"

#include <stdio.h>

/* The type that a descriptor's main vectors share, where a tier's choice depends on it. */
static moe_dtype storage_of(moe_op op, const void *desc)
{
    switch (op) {
    case MOE_OP_ROW_GEMM:
        return ((const moe_row_gemm_desc *)desc)->in.dtype;
    case MOE_OP_REDUCE_GEMM:
        return ((const moe_reduce_gemm_desc *)desc)->left.dtype;
    case MOE_OP_ROUTE:
    case MOE_OP_ROUTE_GRAD:
        return ((const moe_route_desc *)desc)->logits.dtype;
    case MOE_OP_LOSSES:
    case MOE_OP_LOSSES_GRAD:
        return ((const moe_losses_desc *)desc)->logits.dtype;
    case MOE_OP_GATHER:
        return ((const moe_gather_desc *)desc)->in.dtype;
    case MOE_OP_COMBINE:
        return ((const moe_combine_desc *)desc)->y.dtype;
    case MOE_OP_COMBINE_GRAD:
        return ((const moe_combine_grad_desc *)desc)->d_y.dtype;
    case MOE_OP_ROW_DOT:
        return ((const moe_row_dot_desc *)desc)->left.dtype;
    case MOE_OP_COLUMN_SUM:
        return ((const moe_column_sum_desc *)desc)->in.dtype;
    case MOE_OP_ACTIVATION:
        return ((const moe_activation_desc *)desc)->z.dtype;
    case MOE_OP_ACTIVATION_GRAD:
        return ((const moe_activation_grad_desc *)desc)->z.dtype;
    case MOE_OP_BIAS:
    case MOE_OP_PLAN:
    case MOE_OP_TILES:
    case MOE_OP_BLOCKS:
    case MOE_OP_DISPATCH:
    case MOE_OP_FILL:
    case MOE_OP_WIDEN:
    case MOE_OP_HOMES:
        return MOE_F32;
    default:
        return 0; /* which no tier takes */
    }
}

static const cpu_kernel *choose(const cpu_device *device, moe_op op, const moe_desc *desc,
                                int64_t *scratch)
{
    const uint32_t known_extras = 2 * MOE_EXTRA_ENCODING - 1;
    if (op < 0 || op >= MOE_OP_COUNT || desc->extras & ~known_extras ||
        !moe_knows_formats(op, desc))
        return NULL;
    const moe_dtype storage = storage_of(op, desc);
    for (const cpu_kernels *const *kernels = device->kernels; *kernels; kernels++) {
        const cpu_kernel *kernel = &(*kernels)->of[op];
        if (!kernel->launch || !((*kernels)->storage >> storage & 1))
            continue;
        *scratch = kernel->scratch ? kernel->scratch(desc) : 0;
        if (*scratch != CPU_DECLINED)
            return kernel;
    }
    return NULL;
}

static int32_t query(void *device, moe_op op, const moe_desc *desc, moe_answer *answer)
{
    int64_t scratch = 0;
    const cpu_kernel *kernel = choose(device, op, desc, &scratch);
    if (kernel)
        *answer = (moe_answer){kernel->name, scratch};
    return kernel != NULL;
}

static moe_status run(const moe_launch *launch, moe_op op, const moe_desc *desc)
{
    int64_t scratch = 0;
    cpu_device *device = launch->device;
    const cpu_kernel *kernel = choose(device, op, desc, &scratch);
    if (kernel && op == MOE_OP_ROW_GEMM && desc->flags & MOE_SPARE_CALLER) {
        const moe_launch spared = moe_cpu_threads_spare_caller(&device->threads, *launch);
        return kernel->launch(&spared, desc);
    }
    if (kernel)
        return kernel->launch(launch, desc);
    (void)snprintf(launch->why->text, sizeof launch->why->text, "no kernel takes this descriptor");
    return MOE_ERROR_UNSUPPORTED;
}

#define DEFINE(op, slot, kernel, descriptor)                                                       \
    static moe_status kernel(moe_launch *launch, const descriptor *desc)                           \
    {                                                                                              \
        return run(launch, op, &desc->head);                                                       \
    }
MOE_EACH_SLOT(DEFINE)

#define ENTER(op, slot, kernel, descriptor) .slot = (kernel),

const moe_driver moe_driver_cpu_v1 = {.size = sizeof(moe_driver),
                                      .name = "cpu",
                                      .flags = MOE_DRIVER_ADDRESSES,
                                      .count = moe_cpu_count,
                                      .describe = moe_cpu_describe,
                                      .open = moe_cpu_open,
                                      .close = moe_cpu_close,
                                      .allocate = moe_cpu_allocate,
                                      .free = moe_cpu_free,
                                      .upload = moe_cpu_upload,
                                      .download = moe_cpu_download,
                                      .synchronize = moe_cpu_synchronize,
                                      .query = query,
                                      MOE_EACH_SLOT(ENTER)};
