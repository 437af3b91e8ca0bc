#include "core/runtime/call.h"

#include "core/runtime/structs.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

const char *moe_full_name(char text[MOE_FULL_NAME_BYTES], moe_scope scope, const char *name)
{
    const char *const parts[] = {scope.outer, scope.inner, name};
    size_t used = 0;
    text[0] = '\0';
    for (int i = 0; i < 3; i++)
        if (parts[i] && used < MOE_FULL_NAME_BYTES)
            used += (size_t)snprintf(text + used, MOE_FULL_NAME_BYTES - used, "%s%s",
                                     used ? "." : "", parts[i]);
    return text;
}

void moe_refuse(moe_call *call, moe_status status, const char *name, const char *format, ...)
{
    if (call->status != MOE_OK)
        return;
    char operand[MOE_FULL_NAME_BYTES];
    char reason[768];
    va_list list;
    va_start(list, format);
    (void)vsnprintf(reason, sizeof reason, format, list);
    va_end(list);
    call->status = moe_fail(status, "%s: %s", moe_full_name(operand, call->scope, name), reason);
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

void moe_call_begin(moe_call *call, const moe_context *context)
{
    memset(call, 0, offsetof(moe_call, operands));
    call->status = moe_struct_read("context", &call->context, sizeof call->context, context);
    if (!context)
        moe_refuse(call, MOE_ERROR_INVALID, "context", "missing");
    if (!call->context.device)
        moe_refuse(call, MOE_ERROR_INVALID, "context.device", "missing");
    if (call->context.flags & ~(uint32_t)(MOE_BATCH_INVARIANT | MOE_ALLOW_TF32 | MOE_ALLOW_FP8 |
                                          MOE_ALLOW_INT8 | MOE_SPARE_CALLER))
        moe_refuse(call, MOE_ERROR_INVALID, "context.flags", "unknown bits in %#x",
                   call->context.flags);
    if (call->context.threads < 0)
        moe_refuse(call, MOE_ERROR_INVALID, "context.threads", "expected 0 or more, got %d",
                   call->context.threads);
    if (call->context.multiprocessors < 0)
        moe_refuse(call, MOE_ERROR_INVALID, "context.multiprocessors",
                   "expected 0 or more, got %" PRId64, call->context.multiprocessors);
}

void moe_call_use_saved(moe_call *call, moe_buffer saved, bool is_forward)
{
    call->saved = saved;
    call->may_save = is_forward;
    call->saving = !is_forward || saved.bytes != 0;
}
