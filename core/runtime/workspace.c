/* The stack allocators of a call: the workspace, and what forward saves for backward. */
#include "core/runtime/call.h"

static int64_t align_up(int64_t bytes)
{
    return (bytes + MOE_BUFFER_ALIGNMENT - 1) / MOE_BUFFER_ALIGNMENT * MOE_BUFFER_ALIGNMENT;
}

moe_buffer moe_take_bytes(moe_call *call, int64_t bytes)
{
    if (bytes > MOE_MOST_BYTES - call->top) {
        moe_refuse(call, MOE_ERROR_INVALID, "workspace", "these shapes need more than can exist");
        bytes = 0;
    }
    const moe_buffer *workspace = &call->context.workspace;
    const moe_buffer taken = {workspace->memory,
                              (call->rehearsing ? 0 : workspace->offset) + call->top, bytes};
    call->top += align_up(bytes);
    moe_raise_to(&call->peak, call->top);
    return taken;
}

/* Saturates, so that the allocators refuse it. */
static int64_t matrix_bytes(moe_dtype dtype, int64_t rows, int64_t columns)
{
    const int64_t row = columns * moe_dtype_bytes(dtype);
    return row > 0 && rows > MOE_MOST_BYTES / row ? 2 * MOE_MOST_BYTES : rows * row;
}

moe_tensor moe_take(moe_call *call, moe_dtype dtype, int64_t rows, int64_t columns)
{
    const moe_buffer buffer = moe_take_bytes(call, matrix_bytes(dtype, rows, columns));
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
    if (call->saved_top > MOE_MOST_BYTES)
        moe_refuse(call, MOE_ERROR_INVALID, "saved", "these shapes need more than can exist");
    return tensor;
}
