#include "core/runtime/call.h"

#include "core/runtime/aliasing.h"
#include "core/runtime/slots.h"
#include "core/runtime/staging.h"
#include "core/runtime/structs.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

enum { NAME_BYTES = 96 };

/* More than any machine has, and small enough that a few such sizes add without overflow. */
#define MOST_BYTES (INT64_C(1) << 56)

static const char *full_name(char text[NAME_BYTES], moe_scope scope, const char *name)
{
    const char *const parts[] = {scope.outer, scope.inner, name};
    size_t used = 0;
    text[0] = '\0';
    for (int i = 0; i < 3; i++)
        if (parts[i] && used < NAME_BYTES)
            used +=
                (size_t)snprintf(text + used, NAME_BYTES - used, "%s%s", used ? "." : "", parts[i]);
    return text;
}

void moe_refuse(moe_call *call, moe_status status, const char *name, const char *format, ...)
{
    if (call->status != MOE_OK)
        return;
    char operand[NAME_BYTES];
    char reason[768];
    va_list list;
    va_start(list, format);
    (void)vsnprintf(reason, sizeof reason, format, list);
    va_end(list);
    call->status = moe_fail(status, "%s: %s", full_name(operand, call->scope, name), reason);
}

void moe_call_add_operand(moe_call *call, const char *name, const moe_tensor *tensor,
                          bool is_output)
{
    if (call->status != MOE_OK || call->context.measure || moe_elements(tensor) == 0)
        return;
    if (call->operand_count == MOE_MOST_OPERANDS)
        moe_refuse(call, MOE_ERROR_UNSUPPORTED, name, "too many operands");
    else
        call->operands[call->operand_count++] =
            (moe_operand){call->scope, name, moe_whole_bytes(*tensor), is_output};
}

static bool handles_are_addresses(const moe_call *call)
{
    return call->context.device->driver.flags & MOE_DRIVER_ADDRESSES;
}

/* The position of a first byte, comparable among tensors that may share memory. */
static uint64_t position(const moe_call *call, const void *memory, int64_t offset)
{
    return (handles_are_addresses(call) ? (uintptr_t)memory : 0) + (uint64_t)offset;
}

void moe_call_begin(moe_call *call, const moe_context *context)
{
    memset(call, 0, offsetof(moe_call, operands));
    call->status = moe_struct_read("context", &call->context, sizeof call->context, context);
    if (!context)
        moe_refuse(call, MOE_ERROR_INVALID, "context", "missing");
    if (!call->context.device)
        moe_refuse(call, MOE_ERROR_INVALID, "context.device", "missing");
    if (call->context.flags & ~(uint32_t)(MOE_BATCH_INVARIANT | MOE_ALLOW_TF32))
        moe_refuse(call, MOE_ERROR_INVALID, "context.flags", "unknown bits in %#x",
                   call->context.flags);
    if (call->context.threads < 0)
        moe_refuse(call, MOE_ERROR_INVALID, "context.threads", "expected 0 or more, got %d",
                   call->context.threads);
}

void moe_call_use_saved(moe_call *call, moe_buffer saved, bool is_forward)
{
    call->saved = saved;
    call->may_save = is_forward;
    call->saving = !is_forward || saved.bytes != 0;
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
    if (buffer.offset < 0 || buffer.offset > MOST_BYTES ||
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
    char name[NAME_BYTES];
    if ((handles_are_addresses(call) || a->memory == b->memory) &&
        moe_may_overlap(a, b, (int64_t)distance))
        moe_refuse(call, MOE_ERROR_INVALID, output->name, "overlaps %s",
                   full_name(name, other->scope, other->name));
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

static void raise_to(int64_t *size, int64_t needed)
{
    if (*size < needed)
        *size = needed;
}

bool moe_call_pass(moe_call *call)
{
    moe_sizes *measure = call->context.measure;
    const int done = call->passes++;
    bool again = done == 0;
    if (call->status == MOE_OK && done > 0 && measure) {
        raise_to(&measure->workspace, call->peak);
        raise_to(&measure->saved, call->saved_top);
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

static int64_t align_up(int64_t bytes)
{
    return (bytes + MOE_BUFFER_ALIGNMENT - 1) / MOE_BUFFER_ALIGNMENT * MOE_BUFFER_ALIGNMENT;
}

static moe_buffer take_bytes(moe_call *call, int64_t bytes)
{
    if (bytes > MOST_BYTES - call->top) {
        moe_refuse(call, MOE_ERROR_INVALID, "workspace", "these shapes need more than can exist");
        bytes = 0;
    }
    const moe_buffer *workspace = &call->context.workspace;
    const moe_buffer taken = {workspace->memory,
                              (call->rehearsing ? 0 : workspace->offset) + call->top, bytes};
    call->top += align_up(bytes);
    raise_to(&call->peak, call->top);
    return taken;
}

/* Saturates, so that the allocators refuse it. */
static int64_t matrix_bytes(moe_dtype dtype, int64_t rows, int64_t columns)
{
    const int64_t row = columns * moe_dtype_bytes(dtype);
    return row > 0 && rows > MOST_BYTES / row ? 2 * MOST_BYTES : rows * row;
}

moe_tensor moe_take(moe_call *call, moe_dtype dtype, int64_t rows, int64_t columns)
{
    const moe_buffer buffer = take_bytes(call, matrix_bytes(dtype, rows, columns));
    moe_tensor tensor = moe_tensor_2d(buffer.memory, dtype, rows, columns);
    tensor.offset = buffer.offset;
    return tensor;
}

/* Each piece is charged a whole alignment, used or not, so that the total is exactly a + b*T. */
moe_tensor moe_take_saved(moe_call *call, moe_dtype dtype, int64_t rows, int64_t columns)
{
    if (!call->saving)
        return moe_take(call, dtype, rows, columns);
    moe_tensor tensor = moe_tensor_2d(call->saved.memory, dtype, rows, columns);
    tensor.offset = (call->rehearsing ? 0 : call->saved.offset) + align_up(call->saved_top);
    call->saved_top += matrix_bytes(dtype, rows, columns) + MOE_BUFFER_ALIGNMENT;
    if (call->saved_top > MOST_BYTES)
        moe_refuse(call, MOE_ERROR_INVALID, "saved", "these shapes need more than can exist");
    return tensor;
}

static bool ask(moe_call *call, moe_op op, moe_desc *desc, moe_answer *answer)
{
    const moe_device *device = call->context.device;
    desc->flags = call->context.flags;
    *answer = (moe_answer){.kernel = "cpu, through copies"};
    return call->status == MOE_OK && (!moe_op_filled(&device->driver, op) ||
                                      device->driver.query(device->state, op, desc, answer));
}

bool moe_call_accepts(moe_call *call, moe_op op, moe_desc *desc)
{
    moe_answer answer;
    return ask(call, op, desc, &answer);
}

void moe_call_launch(moe_call *call, const char *step, moe_op op, moe_desc *desc)
{
    const moe_context *context = &call->context;
    const moe_device *device = context->device;
    moe_answer answer;
    if (!ask(call, op, desc, &answer)) {
        moe_refuse(call, MOE_ERROR_UNSUPPORTED, step, "%s has no kernel for these types and shapes",
                   device->info.backend);
        return;
    }
    const int64_t mark = call->top;
    const moe_buffer scratch = take_bytes(call, answer.scratch_bytes);
    call->top = mark;
    if (call->rehearsing)
        return;

    moe_message why;
    why.text[0] = '\0';
    moe_launch launch = {device->state, context->stream,  scratch, &why,
                         answer.kernel, context->threads, 0};
    const moe_status status = moe_op_filled(&device->driver, op)
                                  ? moe_op_run(&device->driver, op, &launch, desc)
                                  : moe_stage_on_host(device, op, &launch, desc);
    if (device->log)
        (void)fprintf(stderr, "libmoe: %s:%d %s: %s\n", device->info.backend, device->info.index,
                      step, launch.kernel);
    if (status != MOE_OK)
        moe_refuse(call, status, step, "%s failed: %s", launch.kernel, why.text);
    else if (context->trace)
        context->trace(context->trace_user, step, launch.kernel);
}
