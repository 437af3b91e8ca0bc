/* The activation as a call of its own. */
#include "core/ops/activation.h"

#include "core/runtime/kernels.h"

#include <inttypes.h>
#include <math.h>

moe_act moe_check_activation(moe_call *call, const moe_activation *given)
{
    moe_activation own;
    moe_check_struct(call, "activation", MOE_OPTIONAL, &own, sizeof own, given);
    call->scope.inner = "activation";
    moe_check_range(call, "function", own.function, MOE_SILU, MOE_RELU_SQUARED);
    moe_check_range(call, "gating", own.gating, MOE_GATE_HALVES, MOE_GATE_NONE);
    if (!isfinite(own.alpha) || own.alpha < 0)
        moe_refuse(call, MOE_ERROR_INVALID, "alpha", "expected a positive number, got %g",
                   own.alpha);
    if (own.function != MOE_SILU && own.alpha != 0 && own.alpha != 1)
        moe_refuse(call, MOE_ERROR_INVALID, "alpha", "only SiLU takes one");
    if (isnan(own.limit) || own.limit < 0)
        moe_refuse(call, MOE_ERROR_INVALID, "limit", "expected a positive number, got %g",
                   own.limit);
    if (!isfinite(own.up_offset))
        moe_refuse(call, MOE_ERROR_INVALID, "up_offset", "expected a finite number, got %g",
                   own.up_offset);
    const moe_act act = {own.function, own.gating, own.alpha == 0 ? 1 : own.alpha,
                         own.limit == 0 ? INFINITY : own.limit, own.up_offset};
    if (act.gating == MOE_GATE_NONE && (isfinite(act.limit) || act.up_offset != 0))
        moe_refuse(call, MOE_ERROR_INVALID, act.up_offset != 0 ? "up_offset" : "limit",
                   "only a gated activation takes one");
    call->scope.inner = NULL;
    return act;
}

/* Checks what both directions share, and returns the shape of a. */
static moe_shape check_z(moe_call *call, const moe_activation_args *given,
                         moe_activation_args *args, moe_act *act)
{
    moe_check_struct(call, "args", MOE_IN, args, sizeof *args, given);
    *act = moe_check_activation(call, args->activation);
    moe_check_tensor(call, "z", &args->z, MOE_VECTORS, MOE_FLOATS,
                     moe_matrix(MOE_ANY, MOE_POSITIVE));
    if (args->z.shape[1] % moe_act_inputs(act) != 0)
        moe_refuse(call, MOE_ERROR_INVALID, "z", "expected an even width for a gate, got %" PRId64,
                   args->z.shape[1]);
    return moe_matrix(args->z.shape[0], args->z.shape[1] / moe_act_inputs(act));
}

moe_status moe_activation_forward(const moe_context *context, const moe_activation_args *args)
{
    moe_call call;
    moe_activation_args own;
    moe_act act;
    moe_call_begin(&call, context);
    const moe_shape shape = check_z(&call, args, &own, &act);
    moe_check_tensor(&call, "a", &own.a, MOE_OUT | MOE_VECTORS, moe_only(own.z.dtype), shape);
    while (moe_call_pass(&call))
        moe_activate(&call,
                     (moe_activation_desc){
                         .map = moe_dense_map(own.z.shape[0]), .act = act, .z = own.z, .a = own.a});
    return call.status;
}

moe_status moe_activation_backward(const moe_context *context, const moe_activation_args *args,
                                   const moe_activation_grads *grads)
{
    moe_call call;
    moe_activation_args forward;
    moe_activation_grads own;
    moe_act act;
    moe_call_begin(&call, context);
    const moe_shape shape = check_z(&call, args, &forward, &act);
    const moe_tensor z = forward.z;
    moe_check_struct(&call, "grads", MOE_IN, &own, sizeof own, grads);
    moe_check_tensor(&call, "d_a", &own.d_a, MOE_VECTORS, moe_only(z.dtype), shape);
    moe_check_tensor(&call, "d_z", &own.d_z, MOE_OUT | MOE_VECTORS, moe_only(z.dtype),
                     moe_matrix(z.shape[0], z.shape[1]));
    while (moe_call_pass(&call))
        moe_activate_grad(&call, (moe_activation_grad_desc){.map = moe_dense_map(z.shape[0]),
                                                            .act = act,
                                                            .z = z,
                                                            .d_a = own.d_a,
                                                            .d_z = own.d_z});
    return call.status;
}
