/* The vtable. */
#include "backends/common/formats/traits.h"
#include "backends/opencl/device.h"
#include "backends/opencl/slots.h"

/* No epilogue is fused, and core adds up the halves of a weight that is joined along K. */
enum {
    KNOWN_EXTRAS = MOE_EXTRA_PLACES | MOE_EXTRA_BIAS | MOE_EXTRA_ADDEND | MOE_EXTRA_SCALE |
                   MOE_EXTRA_JOIN_OUT | MOE_EXTRA_IDS | MOE_EXTRA_QUANTIZED | MOE_EXTRA_ENCODING |
                   MOE_EXTRA_NORMALIZED
};

#define REHEARSE(op, slot, name, descriptor)                                                       \
    case op:                                                                                       \
        j.answer.kernel = "portable/" #name;                                                       \
        name(&j, (const descriptor *)desc);                                                        \
        break;

static int32_t query(void *opened, moe_op op, const moe_desc *desc, moe_answer *answer)
{
    job j = {.device = opened};
    if (desc->extras & ~(uint32_t)KNOWN_EXTRAS || !moe_knows_formats(op, desc))
        return 0;
    switch (op) {
        MOE_EACH_SLOT(REHEARSE)
    default:
        break;
    }
    *answer = j.answer;
    return answer->kernel != NULL;
}

#define DEFINE(op, slot, name, descriptor)                                                         \
    static moe_status launch_##slot(moe_launch *launch, const descriptor *desc)                    \
    {                                                                                              \
        job j = {.device = launch->device, .launch = launch};                                      \
        name(&j, desc);                                                                            \
        return j.status;                                                                           \
    }
MOE_EACH_SLOT(DEFINE)

#define ENTER(op, slot, name, descriptor) .slot = launch_##slot,

MOE_API const moe_driver moe_driver_opencl_v1 = {.size = sizeof(moe_driver),
                                                 .name = "opencl",
                                                 .count = device_count,
                                                 .describe = device_describe,
                                                 .open = device_open,
                                                 .close = device_close,
                                                 .allocate = device_allocate,
                                                 .free = device_free,
                                                 .upload = device_upload,
                                                 .download = device_download,
                                                 .synchronize = device_synchronize,
                                                 .query = query,
                                                 .can_address = device_can_address,
                                                 MOE_EACH_SLOT(ENTER)};
