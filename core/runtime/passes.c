/* The passes of a call, and the checks of its memory between the rehearsal and the real one. */
#include "core/runtime/aliasing.h"
#include "core/runtime/call.h"

#include <inttypes.h>

static bool handles_are_addresses(const moe_call *call)
{
    return call->context.device->driver.flags & MOE_DRIVER_ADDRESSES;
}

/* The position of a first byte, comparable among tensors that may share memory. */
static uint64_t position(const moe_call *call, const void *memory, int64_t offset)
{
    return (handles_are_addresses(call) ? (uintptr_t)memory : 0) + (uint64_t)offset;
}

/* Checks a buffer of which the call uses `needed` bytes, and notes those as an operand. */
static void check_buffer(moe_call *call, const char *name, moe_buffer buffer, int64_t needed,
                         bool is_output)
{
    if (needed == 0)
        return;
    if (buffer.bytes < needed)
        moe_refuse(call, MOE_ERROR_INVALID, name,
                   "expected at least %" PRId64 " bytes, got %" PRId64, needed, buffer.bytes);
    if (buffer.offset < 0 || buffer.offset > MOE_MOST_BYTES ||
        position(call, buffer.memory, buffer.offset) % MOE_BUFFER_ALIGNMENT != 0)
        moe_refuse(call, MOE_ERROR_INVALID, name, "expected alignment to %d bytes",
                   MOE_BUFFER_ALIGNMENT);
    moe_tensor words = moe_tensor_1d(buffer.memory, MOE_F16, needed / 2);
    words.offset = buffer.offset;
    moe_call_add_operand(call, name, &words, is_output);
}

static void check_address(moe_call *call, const moe_operand *operand)
{
    const moe_device *device = call->context.device;
    const moe_tensor *tensor = &operand->tensor;
    const int64_t size = moe_dtype_bytes(tensor->dtype);
    if (!tensor->memory)
        moe_refuse(call, MOE_ERROR_INVALID, operand->name, "its memory is null");
    else if (position(call, tensor->memory, tensor->offset) % (uint64_t)size != 0)
        moe_refuse(call, MOE_ERROR_INVALID, operand->name,
                   "expected alignment to its elements' %" PRId64 " bytes", size);
    else if (device->driver.can_address &&
             !device->driver.can_address(device->state, tensor->memory, tensor->offset,
                                         moe_span_bytes(tensor)))
        moe_refuse(call, MOE_ERROR_INVALID, operand->name, "not in memory that %s:%d can address",
                   device->info.backend, device->info.index);
}

static void check_apart(moe_call *call, const moe_operand *output, const moe_operand *other)
{
    const moe_tensor *a = &output->tensor;
    const moe_tensor *b = &other->tensor;
    const uint64_t distance =
        position(call, b->memory, b->offset) - position(call, a->memory, a->offset);
    char name[MOE_FULL_NAME_BYTES];
    if ((handles_are_addresses(call) || a->memory == b->memory) &&
        moe_may_overlap(a, b, (int64_t)distance))
        moe_refuse(call, MOE_ERROR_INVALID, output->name, "overlaps %s",
                   moe_full_name(name, other->scope, other->name));
}

static void check_memory(moe_call *call)
{
    call->scope = (moe_scope){0};
    check_buffer(call, "workspace", call->context.workspace, call->peak, true);
    check_buffer(call, "saved", call->saved, call->saved_top, call->may_save);
    for (int i = 0; i < call->operand_count; i++) {
        call->scope = call->operands[i].scope;
        check_address(call, &call->operands[i]);
    }
    for (int i = 0; i < call->operand_count && call->status == MOE_OK; i++) {
        call->scope = call->operands[i].scope;
        for (int j = 0; j < call->operand_count && call->operands[i].is_output; j++)
            if (j > i || !call->operands[j].is_output)
                check_apart(call, &call->operands[i], &call->operands[j]);
    }
    call->scope = (moe_scope){0};
}

bool moe_call_pass(moe_call *call)
{
    moe_sizes *measure = call->context.measure;
    const int done = call->passes++;
    bool again = done == 0;
    if (call->status == MOE_OK && done > 0 && measure) {
        moe_raise_to(&measure->workspace, call->peak);
        moe_raise_to(&measure->saved, call->saved_top);
        again = done == 1 && call->may_save;
        call->saving = !call->saving;
    } else if (call->status == MOE_OK && done == 1) {
        check_memory(call);
        again = true;
    }
    call->rehearsing = done == 0 || measure;
    call->top = 0;
    call->saved_top = 0;
    return again && call->status == MOE_OK;
}
