/* Combine over a caller's own index, its gradients, and the unreduced one. */
#include "core/runtime/check.h"
#include "core/runtime/kernels.h"

#include <moe/compat.h>

static void check_rows_and_index(moe_call *call, moe_tensor *rows, moe_tensor *index)
{
    moe_check_tensor(call, "rows", rows, MOE_VECTORS, MOE_FLOATS,
                     moe_matrix(MOE_ANY, MOE_POSITIVE));
    moe_check_slots(call, "index", index, MOE_IN, MOE_INTEGERS, MOE_ANY);
}

static moe_combine_args check_combine(moe_call *call, const moe_combine_args *given)
{
    moe_combine_args args;
    moe_check_struct(call, "args", MOE_IN, &args, sizeof args, given);
    moe_check_range(call, "reserved", args.reserved, 0, 0);
    check_rows_and_index(call, &args.rows, &args.index);
    moe_check_tensor(call, "weights", &args.weights, MOE_OPTIONAL, moe_any_float(args.rows.dtype),
                     moe_matrix(args.index.shape[0], args.index.shape[1]));
    return args;
}

moe_status moe_combine_forward(const moe_context *context, const moe_combine_args *args)
{
    moe_call call;
    moe_call_begin(&call, context);
    moe_combine_args own = check_combine(&call, args);
    moe_check_tensor(&call, "y", &own.y, MOE_OUT | MOE_VECTORS, moe_only(own.rows.dtype),
                     moe_matrix(own.index.shape[0], own.rows.shape[1]));
    while (moe_call_pass(&call))
        moe_combine(&call, (moe_combine_desc){.limit = own.rows.shape[0],
                                              .rows = own.rows,
                                              .index = own.index,
                                              .weights = own.weights,
                                              .y = own.y});
    return call.status;
}

/* Checks d_y, and runs the call. */
static moe_status run_gradient(moe_call *call, moe_combine_grad_desc desc)
{
    moe_check_tensor(call, "d_y", &desc.d_y, MOE_VECTORS, moe_only(desc.rows.dtype),
                     moe_matrix(desc.index.shape[0], desc.rows.shape[1]));
    const bool is_wanted =
        moe_present(&desc.d_rows) || moe_present(&desc.d_weights) || moe_present(&desc.product);
    while (moe_call_pass(call)) {
        if (is_wanted && moe_elements(&desc.rows) > 0 && moe_elements(&desc.index) > 0) {
            moe_call_launch(call, "combine gradient", MOE_OP_COMBINE_GRAD, &desc.head);
        } else {
            moe_fill(call, desc.d_rows, 0);
            moe_fill(call, desc.d_weights, 0);
            moe_fill(call, desc.product, 0);
        }
    }
    return call->status;
}

moe_status moe_combine_backward(const moe_context *context, const moe_combine_args *args,
                                const moe_combine_grads *grads)
{
    moe_call call;
    moe_combine_grads own;
    moe_call_begin(&call, context);
    const moe_combine_args forward = check_combine(&call, args);
    const moe_tensor *rows = &forward.rows;
    moe_check_struct(&call, "grads", MOE_IN, &own, sizeof own, grads);
    moe_check_tensor(&call, "d_rows", &own.d_rows, MOE_OUT | MOE_OPTIONAL | MOE_VECTORS,
                     moe_only(rows->dtype), moe_matrix(rows->shape[0], rows->shape[1]));
    moe_check_tensor(&call, "d_weights", &own.d_weights, MOE_OUT | MOE_OPTIONAL,
                     moe_any_float(rows->dtype),
                     moe_matrix(forward.index.shape[0], forward.index.shape[1]));
    return run_gradient(&call, (moe_combine_grad_desc){.distinct = forward.distinct != 0,
                                                       .rows = *rows,
                                                       .index = forward.index,
                                                       .weights = forward.weights,
                                                       .d_y = own.d_y,
                                                       .d_rows = own.d_rows,
                                                       .d_weights = own.d_weights});
}

moe_status moe_product_build(const moe_context *context, const moe_product_args *args)
{
    moe_call call;
    moe_product_args own;
    moe_call_begin(&call, context);
    moe_check_struct(&call, "args", MOE_IN, &own, sizeof own, args);
    check_rows_and_index(&call, &own.rows, &own.index);
    moe_check_tensor(&call, "product", &own.product, MOE_OUT | MOE_VECTORS,
                     moe_only(own.rows.dtype),
                     moe_stack(own.index.shape[0], own.index.shape[1], own.rows.shape[1]));
    return run_gradient(
        &call, (moe_combine_grad_desc){
                   .rows = own.rows, .index = own.index, .d_y = own.d_y, .product = own.product});
}
