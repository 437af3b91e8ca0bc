/* The checks of a projection and of its gradients. */
#include "core/gemm/projection.h"

#include "backends/common/formats/traits.h"
#include "core/quant/weight.h"

#include <string.h>

static void check_mixed_types(moe_call *call, const char *name, const moe_tensor *matrix,
                              moe_dtype dtype)
{
    if (moe_present(matrix) && dtype == MOE_F32 && matrix->dtype != dtype &&
        call->context.device->info.is_gpu)
        moe_refuse(call, MOE_ERROR_UNSUPPORTED, name,
                   "expected fp32, as only a CPU takes 16-bit or quantised weights beside fp32 "
                   "activations");
}

/* A plain weight or one of an adapter's matrices, beside activations of `dtype`. */
static void check_matrix(moe_call *call, const char *name, moe_tensor *matrix, moe_dtype dtype,
                         moe_shape shape)
{
    moe_check_parameter(call, name, matrix, MOE_IN,
                        moe_only(dtype) | (dtype == MOE_F32 ? MOE_HALVES : 0), shape);
    check_mixed_types(call, name, matrix, dtype);
}

moe_projection moe_check_projection(moe_call *call, const char *name, const moe_projection *given,
                                    unsigned use, moe_dtype dtype, moe_shape shape)
{
    moe_projection own;
    if (!moe_check_struct(call, name, use, &own, sizeof own, given))
        return own;
    call->scope.inner = name;
    moe_check_range(call, "reserved", own.reserved, 0, 0);
    const moe_tensor *weight = &own.weight;
    if (dtype != MOE_F64 && (own.format || moe_implied_format(weight->dtype))) {
        moe_check_quantised(call, &own, shape);
        check_mixed_types(call, "weight", weight, dtype);
    } else {
        check_matrix(call, "weight", &own.weight, dtype, shape);
        moe_check_not_quantised(call, &own);
    }
    const int64_t experts = shape.length[0] == MOE_UNSTACKED ? MOE_UNSTACKED : weight->shape[0];
    const unsigned beside_codes = dtype == MOE_F32 ? MOE_HALVES : moe_only(dtype);
    moe_check_parameter(call, "bias", &own.bias, MOE_OPTIONAL,
                        moe_only(MOE_F32) |
                            (moe_is_quantised(weight) ? beside_codes : moe_only(weight->dtype)),
                        moe_matrix(experts, weight->shape[1]));
    if (moe_present(&own.lora_a) || moe_present(&own.lora_b)) {
        check_matrix(call, "lora_a", &own.lora_a, dtype,
                     moe_stack(experts, MOE_POSITIVE, weight->shape[2]));
        check_matrix(call, "lora_b", &own.lora_b, dtype,
                     moe_stack(experts, weight->shape[1], own.lora_a.shape[1]));
    }
    call->scope.inner = NULL;
    return own;
}

/* It has its parameter's shape, and that one's type, the real type or `other_dtype`. */
static void check_gradient(moe_call *call, const char *name, moe_tensor *gradient,
                           const moe_tensor *parameter, moe_dtype other_dtype, bool is_stacked)
{
    if (!moe_present(gradient))
        return;
    if (!moe_present(parameter))
        moe_refuse(call, MOE_ERROR_INVALID, name, "there is no such %s", name + strlen("d_"));
    if (moe_is_quantised(parameter))
        moe_refuse(call, MOE_ERROR_INVALID, name,
                   "a quantised weight has no gradient; train an adapter beside it");
    const int64_t *length = parameter->shape;
    const unsigned others = moe_only(other_dtype) | moe_only(moe_real_dtype(other_dtype));
    moe_check_parameter(
        call, name, gradient, MOE_OUT, moe_only(parameter->dtype) | (others & MOE_FLOATS),
        (moe_shape){parameter->rank,
                    {is_stacked ? length[0] : MOE_UNSTACKED, length[1], length[2]}});
}

moe_projection_grads moe_check_projection_grads(moe_call *call, const char *name,
                                                const moe_projection_grads *given,
                                                const moe_projection *projection, bool is_stacked)
{
    moe_projection_grads own;
    if (!moe_check_struct(call, name, MOE_OPTIONAL, &own, sizeof own, given))
        return own;
    const moe_projection *p = projection;
    call->scope.inner = name;
    moe_check_range(call, "reserved", own.reserved, 0, 0);
    check_gradient(call, "d_weight", &own.d_weight, &p->weight, p->weight.dtype, is_stacked);
    check_gradient(call, "d_bias", &own.d_bias, &p->bias, p->weight.dtype, is_stacked);
    check_gradient(call, "d_lora_a", &own.d_lora_a, &p->lora_a, p->lora_a.dtype, is_stacked);
    check_gradient(call, "d_lora_b", &own.d_lora_b, &p->lora_b, p->lora_b.dtype, is_stacked);
    call->scope.inner = NULL;
    return own;
}
