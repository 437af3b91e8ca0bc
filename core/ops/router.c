#include "core/ops/router.h"

#include "core/ops/plan.h"
#include "core/ops/route.h"
#include "core/runtime/kernels.h"

moe_projection moe_check_router(moe_call *call, const char *name, const moe_projection *given,
                                unsigned use, const moe_tensor *x, int64_t outputs)
{
    const moe_projection own = moe_check_projection(call, name, given, use, x->dtype,
                                                    moe_stack(MOE_UNSTACKED, outputs, x->shape[1]));
    if (moe_is_quantised(&own.weight) || moe_present(&own.lora_a))
        moe_refuse(call, MOE_ERROR_INVALID, name, "expected a plain weight with no adapter");
    return own;
}

/* The live tokens are the plan of a routing that sends every token to expert 0. */
moe_row_map moe_take_token_map(moe_call *call, int64_t tokens, moe_tensor live_tokens)
{
    moe_row_map map = moe_dense_map(tokens);
    if (!moe_present(&live_tokens))
        return map;
    map.offsets = moe_flatten(moe_take(call, MOE_I32, 1, 2));
    const int64_t mark = call->top;
    moe_row_map sorted = map;
    sorted.row_to_slot = moe_flatten(moe_take(call, MOE_I32, tokens, 1));
    sorted.slot_to_row = moe_flatten(moe_take(call, MOE_I32, tokens, 1));
    const moe_tensor zeros = moe_take(call, MOE_I32, tokens, 1);
    moe_fill(call, zeros, 0);
    moe_plan_into(call, (moe_plan_desc){.ids = zeros, .live_tokens = live_tokens}, &sorted);
    call->top = mark;
    return map;
}

void moe_router_take(moe_call *call, moe_router *router, const moe_tensor *x)
{
    const moe_dtype real = moe_real_dtype(x->dtype);
    const int64_t tokens = x->shape[0];
    router->route.logits = moe_take_saved(call, real, tokens, router->projection.weight.shape[1]);
    router->route.ids = moe_take_saved(call, MOE_I32, tokens, router->top_k);
    router->route.weights = moe_take_saved(call, real, tokens, router->top_k);
}

void moe_router_forward(moe_call *call, const moe_router *router, const moe_row_map *tokens,
                        moe_tensor x)
{
    moe_project(call, "router",
                (moe_row_gemm_desc){.map = *tokens, .in = x, .out = router->route.logits},
                &router->projection, NULL);
    moe_route(call, MOE_OP_ROUTE, router->route);
}

moe_tensor moe_router_backward(moe_call *call, const moe_router *router, const moe_row_map *tokens,
                               moe_tensor x, const moe_router_grads *grads)
{
    static const char *const steps[] = {"router d_weight", "router d_bias"};
    const moe_tensor d_x =
        grads->wants_d_x ? moe_take(call, x.dtype, x.shape[0], x.shape[1]) : MOE_ABSENT;
    const int64_t mark = call->top;

    /* In x's type, with aligned rows, so that both GEMMs can run on matrix units. */
    const int64_t experts = router->route.logits.shape[1];
    moe_route_desc route = router->route;
    route.weights = MOE_ABSENT;
    route.d_weights = grads->d_weights;
    route.addend = grads->d_logits;
    route.d_logits =
        moe_columns(moe_take(call, x.dtype, x.shape[0], (experts + 7) / 8 * 8), 0, experts);
    moe_route(call, MOE_OP_ROUTE_GRAD, route);

    const moe_projection_pass pass = {.map = *tokens, .d_out = route.d_logits, .scaled_in = x};
    moe_projection_backward(call, steps, &router->projection, &pass, grads->projection);
    if (grads->wants_d_x)
        moe_project_back(
            call, "router d_x",
            (moe_row_gemm_desc){
                .map = *tokens, .in = route.d_logits, .addend = grads->addend, .out = d_x},
            &router->projection, NULL, NULL);
    call->top = mark;
    return d_x;
}
