#include "core/projection.h"

#include "core/kernels.h"

/* Checks a parameter or its gradient against a shape whose first length may be MOE_UNSTACKED. */
static void check_parameter(moe_call *call, const char *name, moe_tensor *tensor, unsigned use,
                            unsigned dtypes, moe_shape shape)
{
    const bool is_stacked = shape.length[0] != MOE_UNSTACKED;
    if (!is_stacked)
        shape = (moe_shape){shape.rank - 1, {shape.length[1], shape.length[2]}};
    moe_check_tensor(call, name, tensor, use, dtypes, shape);
    if (!is_stacked)
        *tensor = moe_unsqueeze(*tensor);
}

moe_projection moe_check_projection(moe_call *call, const char *name, const moe_projection *given,
                                    unsigned use, moe_dtype dtype, moe_shape shape)
{
    moe_projection own;
    if (!moe_check_struct(call, name, use, &own, sizeof own, given))
        return own;
    call->scope.inner = name;
    check_parameter(call, "weight", &own.weight, MOE_IN,
                    moe_only(dtype) | (dtype == MOE_F32 ? MOE_HALVES : 0), shape);
    if (own.weight.dtype != dtype && call->context.device->info.is_gpu)
        moe_refuse(call, MOE_ERROR_UNSUPPORTED, "weight",
                   "expected fp32, as only a CPU takes 16-bit weights beside fp32 activations");
    const int64_t experts = shape.length[0] == MOE_UNSTACKED ? MOE_UNSTACKED : own.weight.shape[0];
    check_parameter(call, "bias", &own.bias, MOE_OPTIONAL,
                    moe_only(own.weight.dtype) | moe_only(MOE_F32),
                    moe_matrix(experts, own.weight.shape[1]));
    call->scope.inner = NULL;
    return own;
}

moe_projection_grads moe_check_projection_grads(moe_call *call, const char *name,
                                                const moe_projection_grads *given,
                                                const moe_projection *projection, bool is_stacked)
{
    moe_projection_grads own;
    if (!moe_check_struct(call, name, MOE_OPTIONAL, &own, sizeof own, given))
        return own;
    const moe_tensor *weight = &projection->weight;
    const int64_t experts = is_stacked ? weight->shape[0] : MOE_UNSTACKED;
    const unsigned dtypes = moe_only(weight->dtype) | moe_only(moe_real_dtype(weight->dtype));
    call->scope.inner = name;
    moe_check_range(call, "reserved", own.reserved, 0, 0);
    if (moe_present(&own.d_weight) && !moe_present(weight))
        moe_refuse(call, MOE_ERROR_INVALID, "d_weight", "there is no such weight");
    if (moe_present(&own.d_bias) && !moe_present(&projection->bias))
        moe_refuse(call, MOE_ERROR_INVALID, "d_bias", "there is no such bias");
    check_parameter(call, "d_weight", &own.d_weight, MOE_OUT | MOE_OPTIONAL, dtypes,
                    moe_stack(experts, weight->shape[1], weight->shape[2]));
    check_parameter(call, "d_bias", &own.d_bias, MOE_OUT | MOE_OPTIONAL,
                    dtypes | moe_only(projection->bias.dtype),
                    moe_matrix(experts, weight->shape[1]));
    call->scope.inner = NULL;
    return own;
}

void moe_projection_backward(moe_call *call, const char *const steps[2],
                             const moe_projection_pass *pass, const moe_projection_grads *grads)
{
    if (moe_present(&grads->d_weight))
        moe_reduce_gemm(call, steps[0],
                        (moe_reduce_gemm_desc){.map = pass->map,
                                               .left_at = pass->d_out_at,
                                               .right_at = pass->in_at,
                                               .accumulate = grads->accumulate != 0,
                                               .left = pass->d_out,
                                               .right = pass->scaled_in,
                                               .out = grads->d_weight});
    if (moe_present(&grads->d_bias))
        moe_column_sum(call, steps[1],
                       (moe_column_sum_desc){.map = pass->map,
                                             .in_at = pass->d_out_at,
                                             .accumulate = grads->accumulate != 0,
                                             .in = pass->d_out,
                                             .scale = pass->scale,
                                             .out = grads->d_bias});
}

void moe_projection_add_bias_dot(moe_call *call, const moe_projection_pass *pass, moe_tensor bias,
                                 moe_tensor partial, moe_tensor d_scale)
{
    moe_row_dot(call, (moe_row_dot_desc){.map = pass->map,
                                         .left_at = pass->d_out_at,
                                         .right_at = MOE_AT_EXPERT,
                                         .left = pass->d_out,
                                         .right = bias,
                                         .addend = partial,
                                         .out = d_scale});
}
