/* Dispatch: tokens to their rows. Its backward is a combine with no weights. */
#include "core/ops/plan.h"
#include "core/runtime/kernels.h"

static moe_plan check_dispatch(moe_call *call, const moe_dispatch_args *given,
                               moe_dispatch_args *args)
{
    moe_check_struct(call, "args", MOE_IN, args, sizeof *args, given);
    return moe_check_plan(call, args->plan, MOE_NEEDS_ROW_TO_SLOT | MOE_NEEDS_SLOT_TO_ROW);
}

moe_status moe_dispatch_forward(const moe_context *context, const moe_dispatch_args *args)
{
    moe_call call;
    moe_dispatch_args own;
    moe_call_begin(&call, context);
    const moe_plan plan = check_dispatch(&call, args, &own);
    moe_check_tensor(&call, "x", &own.x, MOE_VECTORS, MOE_FLOATS,
                     moe_matrix(plan.slot_to_row.shape[0], MOE_POSITIVE));
    moe_check_tensor(&call, "rows", &own.rows, MOE_OUT | MOE_VECTORS, moe_only(own.x.dtype),
                     moe_matrix(plan.row_to_slot.shape[0], own.x.shape[1]));
    while (moe_call_pass(&call))
        moe_dispatch(&call, (moe_dispatch_desc){.top_k = plan.slot_to_row.shape[1],
                                                .row_to_slot = plan.row_to_slot,
                                                .x = own.x,
                                                .rows = own.rows});
    return call.status;
}

moe_status moe_dispatch_backward(const moe_context *context, const moe_dispatch_args *args,
                                 const moe_dispatch_grads *grads)
{
    moe_call call;
    moe_dispatch_args own_args;
    moe_dispatch_grads own;
    moe_call_begin(&call, context);
    const moe_plan plan = check_dispatch(&call, args, &own_args);
    moe_check_struct(&call, "grads", MOE_IN, &own, sizeof own, grads);
    moe_check_tensor(&call, "d_rows", &own.d_rows, MOE_VECTORS, MOE_FLOATS,
                     moe_matrix(plan.row_to_slot.shape[0], MOE_POSITIVE));
    moe_check_tensor(&call, "d_x", &own.d_x, MOE_OUT | MOE_VECTORS, moe_only(own.d_rows.dtype),
                     moe_matrix(plan.slot_to_row.shape[0], own.d_rows.shape[1]));
    while (moe_call_pass(&call))
        moe_combine(&call, (moe_combine_desc){.limit = own.d_rows.shape[0],
                                              .rows = own.d_rows,
                                              .index = plan.slot_to_row,
                                              .y = own.d_x});
    return call.status;
}
