/* The checks of a projection and of its gradients. */
#include "core/gemm/projection.h"

#include <inttypes.h>
#include <string.h>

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

/* A weight or one of an adapter's matrices, beside activations of `dtype`. */
static void check_matrix(moe_call *call, const char *name, moe_tensor *matrix, unsigned use,
                         moe_dtype dtype, unsigned other_dtypes, moe_shape shape)
{
    check_parameter(call, name, matrix, use,
                    moe_only(dtype) | (dtype == MOE_F32 ? MOE_HALVES : 0) | other_dtypes, shape);
    if (moe_present(matrix) && dtype == MOE_F32 && matrix->dtype != dtype &&
        call->context.device->info.is_gpu)
        moe_refuse(call, MOE_ERROR_UNSUPPORTED, name,
                   "expected fp32, as only a CPU takes 16-bit or quantised weights beside fp32 "
                   "activations");
}

static void check_scales(moe_call *call, moe_projection *own, int64_t experts)
{
    enum { MX_BLOCK = 32, FP8_BLOCK = 128 };
    const int64_t *shape = own->weight.shape;
    if (!moe_is_quantised(&own->weight)) {
        if (moe_present(&own->scales) || own->block_out || own->block_in)
            moe_refuse(call, MOE_ERROR_INVALID, "scales", "the weight is not quantised");
        return;
    }
    const bool is_mx = own->weight.dtype == MOE_E2M1;
    if (own->block_out == 0)
        own->block_out = is_mx ? 1 : FP8_BLOCK;
    if (own->block_in == 0)
        own->block_in = is_mx ? MX_BLOCK : FP8_BLOCK;
    moe_check_range(call, "block_out", own->block_out, 1, is_mx ? 1 : INT32_MAX);
    moe_check_range(call, "block_in", own->block_in, MX_BLOCK, is_mx ? MX_BLOCK : INT32_MAX);
    if (own->block_in % MX_BLOCK != 0)
        moe_refuse(call, MOE_ERROR_INVALID, "block_in", "expected a multiple of %d, got %d",
                   MX_BLOCK, own->block_in);
    if (is_mx && shape[2] % MX_BLOCK != 0)
        moe_refuse(call, MOE_ERROR_INVALID, "weight",
                   "expected whole blocks of %d inputs, got %" PRId64, MX_BLOCK, shape[2]);
    if (call->status != MOE_OK)
        return;
    check_parameter(call, "scales", &own->scales, MOE_IN, moe_only(is_mx ? MOE_E8M0 : MOE_F32),
                    moe_stack(experts, moe_divide_up(shape[1], own->block_out),
                              moe_divide_up(shape[2], own->block_in)));
}

moe_projection moe_check_projection(moe_call *call, const char *name, const moe_projection *given,
                                    unsigned use, moe_dtype dtype, moe_shape shape)
{
    moe_projection own;
    if (!moe_check_struct(call, name, use, &own, sizeof own, given))
        return own;
    call->scope.inner = name;
    check_matrix(call, "weight", &own.weight, MOE_IN, dtype, dtype == MOE_F64 ? 0 : MOE_CODES,
                 shape);
    const moe_tensor *weight = &own.weight;
    const int64_t experts = shape.length[0] == MOE_UNSTACKED ? MOE_UNSTACKED : weight->shape[0];
    check_scales(call, &own, experts);
    const unsigned beside_codes = dtype == MOE_F32 ? MOE_HALVES : moe_only(dtype);
    check_parameter(call, "bias", &own.bias, MOE_OPTIONAL,
                    moe_only(MOE_F32) |
                        (moe_is_quantised(weight) ? beside_codes : moe_only(weight->dtype)),
                    moe_matrix(experts, weight->shape[1]));
    if (moe_present(&own.lora_a) || moe_present(&own.lora_b)) {
        check_matrix(call, "lora_a", &own.lora_a, MOE_IN, dtype, 0,
                     moe_stack(experts, MOE_POSITIVE, weight->shape[2]));
        check_matrix(call, "lora_b", &own.lora_b, MOE_IN, dtype, 0,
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
    check_parameter(call, name, gradient, MOE_OUT,
                    moe_only(parameter->dtype) | (others & MOE_FLOATS),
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
