/* A libFuzzer target. An input is a device name, or edits to the arguments and the data of one
 * valid call. The call may succeed or be refused, but it must stay inside the operands that it was
 * given, and write nothing if it is refused.
 *
 * Calls run on "fenced", the CPU driver with a can_address slot. All memory starts poisoned, and
 * that slot opens just the operands that core shows it. */
#include "calls.h"

#include "core/registry.h"

#include <sanitizer/asan_interface.h>
#include <stdlib.h>
#include <string.h>

enum { FUSIONS = MOE_FUSE_NOTHING + 1, MOST_EDITS = 12 };

static moe_device *devices[FUSIONS];
static moe_buffer arena;

typedef struct input {
    const uint8_t *next;
    const uint8_t *end;
} input;

static size_t draw(input *in, size_t end)
{
    size_t value = 0;
    for (size_t range = 1; range < end && in->next < in->end; range *= 256)
        value = value * 256 + *in->next++;
    return value % end;
}

static int32_t can_address(void *device, void *memory, int64_t offset, int64_t bytes)
{
    (void)device;
    const uint64_t start = (uintptr_t)memory + (uint64_t)offset - (uintptr_t)arena.memory;
    if ((uintptr_t)memory - (uintptr_t)arena.memory > (uint64_t)arena.bytes ||
        start > (uint64_t)arena.bytes || bytes > arena.bytes - (int64_t)start)
        return 0;
    ASAN_UNPOISON_MEMORY_REGION((char *)arena.memory + start, (size_t)bytes);
    return 1;
}

int LLVMFuzzerInitialize(const int *count, char ***arguments)
{
    (void)count, (void)arguments;
    static moe_driver fenced;
    fenced = moe_driver_cpu_v1;
    fenced.name = "fenced";
    fenced.can_address = can_address;
    if (moe_driver_register(&fenced) != MOE_OK || calls_open(NULL))
        abort();
    for (moe_fusion fusion = 0; fusion < FUSIONS; fusion++) {
        const moe_device_options options = {sizeof options, .fusion = fusion};
        if (moe_device_open("fenced", &options, &devices[fusion]) != MOE_OK)
            abort();
    }
    arena = calls_arena();
    return 0;
}

static void open_by_name(input *in)
{
    char *name = strndup((const char *)in->next, (size_t)(in->end - in->next));
    char *tier = strchr(name, ' ');
    if (tier)
        *tier++ = '\0';
    const moe_device_options options = {sizeof options, tier};
    moe_device *device = NULL;
    if ((moe_device_open(name, &options, &device) == MOE_OK) != (device != NULL))
        abort();
    moe_device_close(device);
    free(name);
}

/* A pointer to a struct cannot be checked, so an edit may only make it null or give it a target. */
#define LINK(field, target)                                                                        \
    {                                                                                              \
        offsetof(calls, field), &the.target                                                        \
    }
static const struct link {
    size_t at;
    const void *target;
} links[] = {LINK(mlp.gate_up, gate_up),
             LINK(mlp.up, gate_up),
             LINK(mlp.down, down),
             LINK(mlp.activation, activation),
             LINK(mlp_grads.gate_up, gate_up_grads),
             LINK(mlp_grads.up, gate_up_grads),
             LINK(mlp_grads.down, down_grads),
             LINK(route.routing, routing),
             LINK(plan_args.plan, plan),
             LINK(plan_args.capacity, capacity),
             LINK(tiles.plan, plan),
             LINK(blocks.plan, plan),
             LINK(dispatch.plan, plan),
             LINK(gemm.plan, plan),
             LINK(gemm.projection, down),
             LINK(gemm_grads.projection, down_grads),
             LINK(activate.activation, activation),
             LINK(experts.experts, mlp),
             LINK(experts.capacity, capacity),
             LINK(experts_grads.experts, mlp_grads),
             LINK(layer.router, router),
             LINK(layer.routing, routing),
             LINK(layer.experts, mlp),
             LINK(layer.shared, mlp),
             LINK(layer.shared_gate, router),
             LINK(layer.capacity, capacity),
             LINK(layer_grads.router, router_grads),
             LINK(layer_grads.experts, mlp_grads),
             LINK(layer_grads.shared, mlp_grads),
             LINK(layer_grads.shared_gate, router_grads)};

static void mend_pointers(const calls *valid)
{
    char *const bytes = (char *)&the;
    for (size_t i = 0; i < COUNT(links); i++) {
        const void **pointer = (const void **)(bytes + links[i].at);
        *pointer = *pointer ? links[i].target : NULL;
    }
    /* Nor can a size that claims more than there is. */
    for (size_t at = 0; at < sizeof the; at += *(const uint64_t *)((const char *)valid + at)) {
        uint64_t *size = (uint64_t *)(bytes + at);
        *size = *size > sizeof the - at && *size < 1 << 20 ? sizeof the - at : *size;
    }
    the.context.device = valid->context.device;
    the.context.measure = NULL;
    the.context.trace = NULL;
    the.context.threads = the.context.threads > 1 ? 1 : the.context.threads;
}

static uint64_t draw_value(input *in, bool *is_large)
{
    const uint64_t near = draw(in, 40) - 4;
    const size_t shift = draw(in, 256);
    *is_large |= shift < 64;
    return shift < 64 ? (UINT64_C(1) << shift) + near : near;
}

/* Returns whether a length may now be so large that the call would take too long to run. */
static bool edit(input *in, const calls *valid)
{
    enum { WORDS = sizeof the / 8, TENSOR_WORDS = sizeof(moe_tensor) / 8 };
    char *const bytes = (char *)&the;
    bool is_large = false;
    bool is_data = false;
    const size_t kind = draw(in, 4);
    if (kind == 0) {
        const uint64_t value = draw_value(in, &is_large);
        memcpy(bytes + 8 * draw(in, WORDS), &value, sizeof value);
    } else if (kind == 1) {
        const size_t at = 4 * draw(in, (size_t)2 * WORDS);
        const uint32_t value = (uint32_t)draw_value(in, &is_large);
        memcpy(bytes + at, &value, sizeof value);
    } else if (kind == 2) { /* if both places hold tensors, this gives an optional one */
        const size_t from = 8 * draw(in, WORDS - TENSOR_WORDS);
        memcpy(bytes + 8 * draw(in, WORDS - TENSOR_WORDS), (const char *)valid + from,
               sizeof(moe_tensor));
    } else {
        const moe_tensor *const indices[] = {&valid->experts.ids,      &valid->plan.offsets,
                                             &valid->plan.row_to_slot, &valid->plan.slot_to_row,
                                             &valid->plan.counts,      &valid->route.logits};
        int32_t *data = indices[draw(in, COUNT(indices))]->memory;
        data += draw(in, 32);
        *data = (int32_t)draw_value(in, &is_data);
    }
    return is_large;
}

static void call_with_edits(input *in, call_kind kind)
{
    static calls valid;
    call_shape shape = {.tokens = (int64_t)draw(in, 12)};
    shape.hidden = 1 + (int64_t)draw(in, 18);
    shape.width = 1 + (int64_t)draw(in, 9);
    shape.experts = 1 + (int64_t)draw(in, 6);
    shape.top_k = 1 + (int32_t)draw(in, 3);
    shape.dtype = (const moe_dtype[]){MOE_F32, MOE_BF16, MOE_F16}[draw(in, 3)];
    calls_reset_to(shape);
    the.context.device = devices[draw(in, FUSIONS)];
    the.context.threads = 1;
    valid = the;
    bool is_large = false;
    for (int i = 0; i < MOST_EDITS && in->next < in->end; i++)
        is_large |= edit(in, &valid);
    mend_pointers(&valid);

    moe_sizes sizes = {0};
    the.context.measure = is_large ? &sizes : NULL;
    const uint64_t before = calls_checksum();
    ASAN_POISON_MEMORY_REGION(arena.memory, (size_t)arena.bytes);
    const moe_status status = calls_make(kind);
    ASAN_UNPOISON_MEMORY_REGION(arena.memory, (size_t)arena.bytes);
    if (sizes.workspace < 0 || sizes.saved < 0 || status > MOE_ERROR_UNSUPPORTED ||
        (status != MOE_OK && calls_checksum() != before))
        abort();
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    input in = {data, data + size};
    const size_t kind = draw(&in, CALL_KINDS + 1);
    if (kind == CALL_KINDS)
        open_by_name(&in);
    else
        call_with_edits(&in, (call_kind)kind);
    return 0;
}
