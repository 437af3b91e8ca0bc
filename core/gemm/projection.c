#include "core/gemm/projection.h"

#include "core/gemm/fusion.h"
#include "core/quant/weight.h"
#include "core/runtime/kernels.h"

moe_projection moe_projection_inputs(moe_projection whole, int64_t first, int64_t count)
{
    whole.lora_a = moe_narrow(whole.lora_a, 2, first, count);
    if (whole.format)
        return moe_quantised_inputs(whole, first, count);
    whole.weight = moe_narrow(whole.weight, 2, first, count);
    return whole;
}

static moe_encoding encoding_of(const moe_projection *projection)
{
    return (moe_encoding){projection->format, 0, projection->zero_points, projection->tensor_scale};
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
    desc.encoding = encoding_of(first);
    if (has_weight(second)) {
        desc.head.extras |= MOE_EXTRA_JOIN_OUT;
        desc.weight2 = second->weight;
        desc.bias2 = second->bias;
        desc.scaling2 = scaling_of(second);
        desc.encoding2 = encoding_of(second);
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

/* out = weight * low + addend, for an adapter that cannot be offered with its GEMM. */
static void adapt(moe_call *call, const moe_row_gemm_desc *desc, moe_tensor low, moe_tensor weight,
                  moe_tensor out)
{
    moe_row_gemm(
        call, "adapter out",
        (moe_row_gemm_desc){
            .map = desc->map, .in = low, .weight = weight, .addend = desc->addend, .out = out});
}

static moe_tensor joined_addend(moe_call *call, const moe_row_gemm_desc *desc,
                                const moe_projection *const parts[2])
{
    const int64_t width = desc->weight.shape[1];
    const moe_tensor addend = moe_take(call, desc->in.dtype, desc->map.rows, 2 * width);
    const int64_t mark = call->top;
    for (int64_t i = 0; i < 2; i++) {
        const moe_tensor own = moe_columns(addend, i * width, width);
        if (has_adapter(parts[i]))
            adapt(call, desc, to_rank(call, &desc->map, desc->in, desc->in_at, parts[i]->lora_a),
                  parts[i]->lora_b, own);
        else
            moe_fill(call, own, 0);
        call->top = mark;
    }
    return addend;
}

void moe_project(moe_call *call, const char *step, moe_row_gemm_desc desc,
                 const moe_projection *first, const moe_projection *second)
{
    const int64_t mark = call->top;
    desc = moe_projection_gemm(desc, first, second);
    if (has_weight(second) && (has_adapter(first) || has_adapter(second))) {
        desc.addend = joined_addend(call, &desc, (const moe_projection *[]){first, second});
    } else if (has_adapter(first)) {
        desc.low_in = to_rank(call, &desc.map, desc.in, desc.in_at, first->lora_a);
        desc.low_weight = first->lora_b;
    }
    moe_row_gemm(call, step, desc);
    call->top = mark;
}

moe_tensor moe_projection_d_low(moe_call *call, const moe_projection *projection,
                                const moe_projection_pass *pass)
{
    return has_adapter(projection) ? to_rank(call, &pass->map, pass->d_out, pass->d_out_at,
                                             moe_tensor_transpose(projection->lora_b))
                                   : MOE_ABSENT;
}

void moe_project_back(moe_call *call, const char *step, moe_row_gemm_desc desc,
                      const moe_projection *first, const moe_projection *second,
                      const moe_tensor *d_lows)
{
    const int64_t mark = call->top;
    const moe_projection *const parts[] = {first, second};
    const int64_t *shape = first->weight.shape;
    for (int64_t i = 0; i < 2; i++) {
        if (!has_adapter(parts[i]))
            continue;
        const moe_projection_pass own = {.map = desc.map,
                                         .d_out_at = desc.in_at,
                                         .d_out = moe_columns(desc.in, i * shape[1], shape[1])};
        const moe_tensor low = d_lows ? d_lows[i] : moe_projection_d_low(call, parts[i], &own);
        const moe_tensor weight = moe_tensor_transpose(parts[i]->lora_a);
        if (has_weight(second) || moe_present(&desc.addend)) {
            const moe_tensor addend = moe_take(call, desc.in.dtype, desc.map.rows, shape[2]);
            adapt(call, &desc, low, weight, addend);
            desc.addend = addend;
        } else {
            desc.low_in = low;
            desc.low_weight = weight;
        }
    }
    desc.weight = moe_tensor_transpose(first->weight);
    desc.scaling = scaling_of(first);
    desc.encoding = encoding_of(first);
    if (has_weight(second)) {
        desc.head.extras |= MOE_EXTRA_JOIN_IN;
        desc.weight2 = moe_tensor_transpose(second->weight);
        desc.scaling2 = scaling_of(second);
        desc.encoding2 = encoding_of(second);
    }
    desc.scaling.is_transposed = desc.scaling2.is_transposed = moe_is_quantised(&desc.weight);
    moe_row_gemm(call, step, desc);
    call->top = mark;
}

moe_tensor moe_projection_in_scale(moe_call *call, moe_projection_pass *pass)
{
    if (pass->d_out.dtype != MOE_F16 || !moe_present(&pass->scale) || pass->map.rows == 0)
        return pass->scale;
    moe_normalize_desc desc = {.map = pass->map, .scale = pass->scale};
    desc.normalized = moe_take(call, MOE_F32, pass->scale.shape[0], pass->scale.shape[1]);
    desc.factors = pass->factors = moe_flatten(moe_take(call, MOE_F32, 1, pass->map.experts));
    moe_call_launch(call, "normalize", MOE_OP_NORMALIZE, &desc.head);
    return desc.normalized;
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
                                        .out = grads->d_weight,
                                        .factors = pass->factors};
    if (moe_present(&grads->d_weight))
        moe_reduce_gemm(call, steps[0], whole);

    /* Each of an adapter's gradients is the weight's, with one side brought down to its rank. */
    if (moe_present(&grads->d_lora_a)) {
        moe_reduce_gemm_desc desc = whole;
        desc.left =
            moe_present(&pass->d_low) ? pass->d_low : moe_projection_d_low(call, projection, pass);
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
