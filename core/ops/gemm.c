/* The grouped GEMM as a call of its own. */
#include "core/gemm/projection.h"
#include "core/ops/plan.h"
#include "core/runtime/kernels.h"

typedef struct gemm {
    moe_gemm_args args;
    moe_projection projection;
    moe_row_map map;
    moe_shape slots;
    moe_shape out;
} gemm;

static gemm check_gemm(moe_call *call, const moe_gemm_args *given)
{
    gemm g = {.map = moe_dense_map(0)};
    moe_gemm_args *args = &g.args;
    moe_check_struct(call, "args", MOE_IN, args, sizeof *args, given);
    moe_check_range(call, "in_at", args->in_at, MOE_AT_ROW, args->plan ? MOE_AT_TOKEN : MOE_AT_ROW);
    moe_check_range(call, "out_at", args->out_at, MOE_AT_ROW,
                    args->plan ? MOE_AT_SLOT : MOE_AT_ROW);

    const bool needs_slots =
        args->in_at != MOE_AT_ROW || args->out_at != MOE_AT_ROW || moe_present(&args->weights);
    int64_t inputs = MOE_ANY;
    if (args->plan) {
        const moe_plan plan = moe_check_plan(
            call, args->plan,
            MOE_NEEDS_OFFSETS | (needs_slots ? MOE_NEEDS_ROW_TO_SLOT | MOE_NEEDS_SLOT_TO_ROW : 0));
        g.map.experts = (int32_t)(plan.offsets.shape[0] - 1);
        g.map.offsets = plan.offsets;
        if (moe_present(&plan.slot_to_row)) {
            g.map.top_k = (int32_t)plan.slot_to_row.shape[1];
            g.map.row_to_slot = plan.row_to_slot;
            g.map.slot_to_row = moe_flatten(plan.slot_to_row);
            inputs = plan.slot_to_row.shape[0] * (args->in_at == MOE_AT_TOKEN ? 1 : g.map.top_k);
        }
    }
    moe_check_tensor(call, "in", &args->in, MOE_VECTORS, MOE_FLOATS,
                     moe_matrix(inputs, MOE_POSITIVE));
    g.map.rows = args->in.shape[0] * (args->in_at == MOE_AT_TOKEN ? g.map.top_k : 1);
    g.slots = moe_matrix(g.map.rows / g.map.top_k, g.map.top_k);
    moe_check_tensor(call, "weights", &args->weights, MOE_OPTIONAL, moe_any_float(args->in.dtype),
                     g.slots);
    g.projection = moe_check_projection(
        call, "projection", args->projection, MOE_IN, args->in.dtype,
        moe_stack(args->plan ? g.map.experts : MOE_UNSTACKED, MOE_POSITIVE, args->in.shape[1]));
    g.out = moe_matrix(g.map.rows, g.projection.weight.shape[1]);
    return g;
}

moe_status moe_gemm_forward(const moe_context *context, const moe_gemm_args *args)
{
    moe_call call;
    moe_call_begin(&call, context);
    gemm g = check_gemm(&call, args);
    const moe_dtype dtype = g.args.in.dtype;
    moe_check_tensor(&call, "out", &g.args.out, MOE_OUT | MOE_VECTORS,
                     moe_only(dtype) | moe_only(moe_real_dtype(dtype)), g.out);
    while (moe_call_pass(&call)) {
        moe_fill_absent(&call, &g.map, g.args.out_at, g.args.out);
        moe_project(&call, "gemm",
                    (moe_row_gemm_desc){.map = g.map,
                                        .in_at = g.args.in_at,
                                        .out_at = g.args.out_at,
                                        .in = g.args.in,
                                        .scale = g.args.weights,
                                        .out = g.args.out},
                    &g.projection, NULL);
    }
    return call.status;
}

/* The gradients of the input and of the routing weights, both from d_out * weight. */
static void lower_input_grads(moe_call *call, const gemm *g, const moe_projection_pass *pass,
                              const moe_gemm_grads *grads)
{
    const moe_gemm_args *args = &g->args;
    const bool to_tokens = args->in_at == MOE_AT_TOKEN;
    moe_row_gemm_desc back = {.map = g->map, .in_at = args->out_at, .in = grads->d_out};
    if (moe_present(&grads->d_in) && !to_tokens)
        moe_fill_absent(call, &g->map, args->in_at, grads->d_in);
    if (!to_tokens && !moe_present(&grads->d_weights)) {
        back.out_at = args->in_at;
        back.scale = args->weights;
        back.out = grads->d_in;
        moe_project_back(call, "gemm d_in", back, &g->projection, NULL, NULL);
        return;
    }

    back.out = moe_take(call, args->in.dtype, g->map.rows, args->in.shape[1]);
    moe_project_back(call, "gemm d_in", back, &g->projection, NULL, NULL);
    if (moe_present(&grads->d_weights)) {
        const bool has_bias = moe_present(&g->projection.bias);
        const moe_tensor partial = has_bias ? moe_take(call, moe_real_dtype(args->in.dtype),
                                                       g->slots.length[0], g->map.top_k)
                                            : grads->d_weights;
        moe_row_dot(call, (moe_row_dot_desc){.map = g->map,
                                             .right_at = args->in_at,
                                             .left = back.out,
                                             .right = args->in,
                                             .out = partial});
        if (has_bias)
            moe_projection_add_bias_dot(call, pass, g->projection.bias, partial, grads->d_weights);
    }
    if (moe_present(&grads->d_in) && to_tokens)
        moe_combine(call, (moe_combine_desc){.limit = g->map.rows,
                                             .rows = back.out,
                                             .index = moe_reshape(g->map.slot_to_row,
                                                                  g->slots.length[0], g->map.top_k),
                                             .weights = args->weights,
                                             .y = grads->d_in});
    else if (moe_present(&grads->d_in))
        moe_gather(call, (moe_gather_desc){.map = g->map,
                                           .out_at = args->in_at,
                                           .in = back.out,
                                           .scale = args->weights,
                                           .out = grads->d_in});
}

static void lower_backward(moe_call *call, const gemm *g, const moe_gemm_grads *grads,
                           const moe_projection_grads *parameters)
{
    static const char *const steps[] = {"gemm d_weight", "gemm d_bias"};
    const int64_t mark = call->top;
    moe_projection_pass pass = {.map = g->map,
                                .d_out_at = g->args.out_at,
                                .in_at = g->args.in_at,
                                .d_out = grads->d_out,
                                .scaled_in = g->args.in,
                                .scale = g->args.weights};
    if (moe_projection_needs_in(parameters) && moe_present(&pass.scale)) {
        const moe_tensor in_scale = moe_projection_in_scale(call, &pass);
        pass.scaled_in = moe_gather_rows(call, &g->map, g->args.in, g->args.in_at, in_scale);
        pass.in_at = MOE_AT_ROW;
    }
    moe_projection_backward(call, steps, &g->projection, &pass, parameters);
    call->top = mark;
    if (moe_present(&grads->d_in) || moe_present(&grads->d_weights))
        lower_input_grads(call, g, &pass, grads);
}

moe_status moe_gemm_backward(const moe_context *context, const moe_gemm_args *args,
                             const moe_gemm_grads *grads)
{
    moe_call call;
    moe_gemm_grads own;
    moe_call_begin(&call, context);
    const gemm g = check_gemm(&call, args);
    const moe_tensor *in = &g.args.in;
    moe_check_struct(&call, "grads", MOE_IN, &own, sizeof own, grads);
    moe_check_tensor(&call, "d_out", &own.d_out, MOE_VECTORS, moe_only(in->dtype), g.out);
    moe_check_tensor(&call, "d_in", &own.d_in, MOE_OUT | MOE_OPTIONAL | MOE_VECTORS,
                     moe_only(in->dtype), moe_matrix(in->shape[0], in->shape[1]));
    if (moe_present(&own.d_weights) && !moe_present(&g.args.weights))
        moe_refuse(&call, MOE_ERROR_INVALID, "d_weights", "there are no weights");
    moe_check_tensor(&call, "d_weights", &own.d_weights, MOE_OUT | MOE_OPTIONAL,
                     moe_any_float(in->dtype), g.slots);
    const moe_projection_grads parameters = moe_check_projection_grads(
        &call, "projection", own.projection, &g.projection, g.args.plan != NULL);
    while (moe_call_pass(&call))
        lower_backward(&call, &g, &own, &parameters);
    return call.status;
}
