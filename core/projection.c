#include "core/projection.h"

#include "core/kernels.h"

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
                    moe_stack(experts, (shape[1] + own->block_out - 1) / own->block_out,
                              (shape[2] + own->block_in - 1) / own->block_in));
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

static moe_scaling scaling_of(const moe_projection *projection)
{
    return (moe_scaling){projection->scales, projection->block_out, projection->block_in, 0, 0};
}

static bool has_weight(const moe_projection *projection)
{
    return projection && moe_present(&projection->weight);
}

static bool has_adapter(const moe_projection *projection)
{
    return projection && moe_present(&projection->lora_a);
}

moe_row_gemm_desc moe_projection_gemm(moe_row_gemm_desc desc, const moe_projection *first,
                                      const moe_projection *second)
{
    desc.weight = first->weight;
    desc.bias = first->bias;
    desc.scaling = scaling_of(first);
    if (has_weight(second)) {
        desc.head.extras |= MOE_EXTRA_JOIN_OUT;
        desc.weight2 = second->weight;
        desc.bias2 = second->bias;
        desc.scaling2 = scaling_of(second);
    }
    return desc;
}

/* Returns factor * in, a row of the adapter's rank for each row, on the workspace. */
static moe_tensor to_rank(moe_call *call, const moe_row_map *map, moe_tensor in, moe_place in_at,
                          moe_tensor factor)
{
    const moe_tensor out = moe_take(call, in.dtype, map->rows, factor.shape[1]);
    moe_row_gemm(
        call, "adapter in",
        (moe_row_gemm_desc){.map = *map, .in_at = in_at, .in = in, .weight = factor, .out = out});
    return out;
}

/* out = outer * (inner * in) + addend, for the rows and the input of `desc`. */
static void adapt(moe_call *call, const moe_row_gemm_desc *desc, moe_tensor inner, moe_tensor outer,
                  moe_tensor out)
{
    const int64_t mark = call->top;
    const moe_tensor narrow = to_rank(call, &desc->map, desc->in, desc->in_at, inner);
    moe_row_gemm(
        call, "adapter out",
        (moe_row_gemm_desc){
            .map = desc->map, .in = narrow, .weight = outer, .addend = desc->addend, .out = out});
    call->top = mark;
}

void moe_project(moe_call *call, const char *step, moe_row_gemm_desc desc,
                 const moe_projection *first, const moe_projection *second)
{
    const int64_t mark = call->top;
    if (has_adapter(first) || has_adapter(second)) {
        const moe_projection *const parts[] = {first, second};
        const int64_t count = has_weight(second) ? 2 : 1;
        const int64_t width = first->weight.shape[1];
        const moe_tensor addend = moe_take(call, desc.in.dtype, desc.map.rows, count * width);
        for (int64_t i = 0; i < count; i++) {
            const moe_tensor own = moe_columns(addend, i * width, width);
            if (has_adapter(parts[i]))
                adapt(call, &desc, parts[i]->lora_a, parts[i]->lora_b, own);
            else
                moe_fill(call, own, 0);
        }
        desc.addend = addend;
    }
    moe_row_gemm(call, step, moe_projection_gemm(desc, first, second));
    call->top = mark;
}

void moe_project_back(moe_call *call, const char *step, moe_row_gemm_desc desc,
                      const moe_projection *first, const moe_projection *second)
{
    const int64_t mark = call->top;
    const moe_projection *const parts[] = {first, second};
    const int64_t *shape = first->weight.shape;
    for (int64_t i = 0; i < 2; i++) {
        if (!has_adapter(parts[i]))
            continue;
        moe_row_gemm_desc own = desc;
        own.in = moe_columns(desc.in, i * shape[1], shape[1]);
        desc.addend = moe_take(call, desc.in.dtype, desc.map.rows, shape[2]);
        adapt(call, &own, moe_tensor_transpose(parts[i]->lora_b),
              moe_tensor_transpose(parts[i]->lora_a), desc.addend);
    }
    desc.weight = moe_tensor_transpose(first->weight);
    desc.scaling = scaling_of(first);
    if (has_weight(second)) {
        desc.head.extras |= MOE_EXTRA_JOIN_IN;
        desc.weight2 = moe_tensor_transpose(second->weight);
        desc.scaling2 = scaling_of(second);
    }
    desc.scaling.is_transposed = desc.scaling2.is_transposed = moe_is_quantised(&desc.weight);
    moe_row_gemm(call, step, desc);
    call->top = mark;
}

void moe_projection_backward(moe_call *call, const char *const steps[2],
                             const moe_projection *projection, const moe_projection_pass *pass,
                             const moe_projection_grads *grads)
{
    const int64_t mark = call->top;
    const moe_reduce_gemm_desc whole = {.map = pass->map,
                                        .left_at = pass->d_out_at,
                                        .right_at = pass->in_at,
                                        .accumulate = grads->accumulate != 0,
                                        .left = pass->d_out,
                                        .right = pass->scaled_in,
                                        .out = grads->d_weight};
    if (moe_present(&grads->d_weight))
        moe_reduce_gemm(call, steps[0], whole);

    /* Each of an adapter's gradients is the weight's, with one side brought down to its rank. */
    if (moe_present(&grads->d_lora_a)) {
        moe_reduce_gemm_desc desc = whole;
        desc.left = to_rank(call, &pass->map, pass->d_out, pass->d_out_at,
                            moe_tensor_transpose(projection->lora_b));
        desc.left_at = MOE_AT_ROW;
        desc.out = grads->d_lora_a;
        moe_reduce_gemm(call, "d_lora_a", desc);
        call->top = mark;
    }
    if (moe_present(&grads->d_lora_b)) {
        moe_reduce_gemm_desc desc = whole;
        desc.right = to_rank(call, &pass->map, pass->scaled_in, pass->in_at, projection->lora_a);
        desc.right_at = MOE_AT_ROW;
        desc.out = grads->d_lora_b;
        moe_reduce_gemm(call, "d_lora_b", desc);
        call->top = mark;
    }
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
