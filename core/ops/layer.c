/* The layer: a router, the routed experts, and an optional shared expert with an optional gate. */
#include "core/ops/experts.h"
#include "core/ops/plan.h"
#include "core/ops/route.h"
#include "core/ops/router.h"
#include "core/runtime/kernels.h"

typedef struct layer {
    moe_layer_args args;
    moe_router router;
    moe_routed routed;
    moe_router gate;
    moe_mlp_checked shared;
    moe_mlp_pass shared_pass; /* its map is that of the live tokens, shared expert or not */
} layer;

typedef struct layer_grads {
    moe_layer_grads args;
    moe_projection_grads router;
    moe_projection_grads gate;
    moe_mlp_grads_checked experts;
    moe_mlp_grads_checked shared;
} layer_grads;

static void check_layer(moe_call *call, const moe_layer_args *given, bool is_forward, layer *l)
{
    *l = (layer){0};
    moe_layer_args *args = &l->args;
    moe_check_struct(call, "args", MOE_IN, args, sizeof *args, given);
    moe_check_range(call, "reserved", args->reserved, 0, 0);
    moe_check_x(call, &args->x);
    moe_check_live_tokens(call, &args->live_tokens);
    const moe_tensor *x = &args->x;

    l->routed.mlp = moe_check_mlp(call, "experts", args->experts, x, MOE_POSITIVE);
    l->routed.x = *x;
    l->routed.weight_on_input = args->weight_on_input;
    l->routed.plan.live_tokens = args->live_tokens;
    moe_check_capacity(call, args->capacity, is_forward, &l->routed.plan);

    const int64_t experts = l->routed.mlp.experts;
    l->router.projection = moe_check_router(call, "router", args->router, MOE_IN, x, experts);
    l->router.top_k =
        moe_check_routing(call, args->routing, x->shape[0], experts, &l->router.route);
    l->router.route.live_tokens = args->live_tokens;

    if (args->shared)
        l->shared = moe_check_mlp(call, "shared", args->shared, x, MOE_UNSTACKED);
    else if (args->shared_gate)
        moe_refuse(call, MOE_ERROR_INVALID, "shared_gate", "there is no shared expert");
    l->gate.projection =
        moe_check_router(call, "shared_gate", args->shared_gate, MOE_OPTIONAL, x, 1);
    l->gate.top_k = 1;
    l->gate.route = (moe_route_desc){.score = MOE_SCORE_SIGMOID,
                                     .weighting = MOE_WEIGHTS_AS_SCORED,
                                     .groups = 1,
                                     .keep_groups = 1,
                                     .scale = 1,
                                     .live_tokens = args->live_tokens};
    moe_call_use_saved(call, args->saved, is_forward);
}

/* Lays out what both directions need. */
static void take_layer(moe_call *call, layer *l)
{
    const moe_tensor *x = &l->args.x;
    moe_router_take(call, &l->router, x);
    l->routed.plan.ids = l->router.route.ids;
    l->routed.plan.weights = l->router.route.weights;
    if (l->args.shared_gate)
        moe_router_take(call, &l->gate, x);
    l->shared_pass = (moe_mlp_pass){.mlp = &l->shared, .x = *x, .out_scale = l->gate.route.weights};
    if (l->args.shared)
        l->shared_pass.z = moe_take_z(call, &l->shared, x->dtype, x->shape[0]);
    l->shared_pass.map = moe_take_token_map(call, x->shape[0], l->args.live_tokens);
}

/* The caller's copies of the routing. Routing again gives the same bits in the caller's types. */
static void report_routing(moe_call *call, const layer *l)
{
    const moe_layer_args *args = &l->args;
    const moe_row_map *tokens = &l->shared_pass.map;
    moe_route_desc route = l->router.route;
    if (moe_present(&args->logits)) {
        moe_fill_absent(call, tokens, MOE_AT_ROW, args->logits);
        moe_gather(call,
                   (moe_gather_desc){.map = *tokens, .in = route.logits, .out = args->logits});
    }
    if (moe_present(&args->ids))
        route.ids = args->ids;
    if (moe_present(&args->weights))
        route.weights = args->weights;
    if (moe_present(&args->ids) || moe_present(&args->weights))
        moe_route(call, MOE_OP_ROUTE, route);
}

static void lower_forward(moe_call *call, layer *l)
{
    take_layer(call, l);
    const moe_row_map *tokens = &l->shared_pass.map;
    moe_router_forward(call, &l->router, tokens, l->args.x);
    report_routing(call, l);
    if (l->args.shared_gate)
        moe_router_forward(call, &l->gate, tokens, l->args.x);
    const moe_tensor shared =
        l->args.shared ? moe_mlp_forward(call, &l->shared_pass, MOE_ABSENT) : MOE_ABSENT;
    moe_routed_forward(call, &l->routed, shared, l->args.y);
}

moe_status moe_layer_forward(const moe_context *context, const moe_layer_args *args)
{
    moe_call call;
    layer l;
    moe_call_begin(&call, context);
    check_layer(&call, args, true, &l);
    moe_layer_args *own = &l.args;
    const unsigned optional = MOE_OUT | MOE_OPTIONAL;
    const unsigned real = moe_only(moe_real_dtype(own->x.dtype));
    const moe_shape slots = moe_matrix(own->x.shape[0], l.router.top_k);
    moe_check_like_x(&call, "y", &own->y, MOE_OUT, &own->x);
    moe_check_tensor(&call, "logits", &own->logits, optional | MOE_VECTORS, real,
                     moe_matrix(own->x.shape[0], l.routed.mlp.experts));
    moe_check_tensor(&call, "ids", &own->ids, optional, MOE_INTEGERS, slots);
    moe_check_tensor(&call, "weights", &own->weights, optional, real, slots);
    moe_check_tensor(&call, "counts", &own->counts, optional | MOE_DENSE, MOE_INT32,
                     moe_list(l.routed.mlp.experts));
    l.routed.plan.demand = own->counts;
    while (moe_call_pass(&call))
        lower_forward(&call, &l);
    return call.status;
}

/* Room for the gradient of a router's weights, if anything needs it. */
static moe_tensor take_d_weights(moe_call *call, const moe_router *router,
                                 const moe_projection_grads *grads, bool wants_d_x)
{
    const moe_tensor *weights = &router->route.weights;
    if (!moe_present(weights) || !(wants_d_x || moe_projection_learns(grads)))
        return MOE_ABSENT;
    return moe_take(call, weights->dtype, weights->shape[0], weights->shape[1]);
}

/* Returns the shared expert's share of x's gradient, if that is wanted. */
static moe_tensor lower_shared_backward(moe_call *call, const layer *l, const layer_grads *grads)
{
    moe_router_grads gate = {.projection = &grads->gate,
                             .wants_d_x = moe_present(&grads->args.d_x)};
    gate.d_weights = take_d_weights(call, &l->gate, gate.projection, gate.wants_d_x);
    gate.addend = moe_mlp_backward(call, &l->shared_pass, &grads->shared, grads->args.d_y,
                                   gate.d_weights, gate.wants_d_x);
    if (!moe_present(&gate.d_weights))
        return gate.addend;
    return moe_router_backward(call, &l->gate, &l->shared_pass.map, l->args.x, &gate);
}

static void lower_backward(moe_call *call, layer *l, const layer_grads *grads)
{
    take_layer(call, l);
    moe_router_grads router = {.projection = &grads->router,
                               .d_logits = grads->args.d_logits,
                               .wants_d_x = moe_present(&grads->args.d_x)};
    if (l->args.shared && !l->routed.resumes)
        router.addend = lower_shared_backward(call, l, grads);
    router.d_weights = take_d_weights(call, &l->router, router.projection, router.wants_d_x);
    moe_combine_desc sum = moe_routed_backward(call, &l->routed, &grads->experts, grads->args.d_y,
                                               router.d_weights, router.wants_d_x);
    if (moe_present(&router.d_weights))
        sum.addend = moe_router_backward(call, &l->router, &l->shared_pass.map, l->args.x, &router);
    sum.y = grads->args.d_x;
    moe_combine(call, sum);
}

static void check_needs_d_y(moe_call *call, const moe_routed *routed, const layer_grads *grads)
{
    const moe_mlp_grads_checked *shared = &grads->shared;
    moe_check_needs_d_y(call, routed, "d_x", moe_present(&grads->args.d_x));
    moe_check_needs_d_y(call, routed, "router", moe_projection_learns(&grads->router));
    moe_check_needs_d_y(call, routed, "shared_gate", moe_projection_learns(&grads->gate));
    moe_check_needs_d_y(call, routed, "experts.down", moe_projection_learns(&grads->experts.down));
    moe_check_needs_d_y(call, routed, "shared",
                        moe_projection_learns(&shared->gate_up) ||
                            moe_projection_learns(&shared->up) ||
                            moe_projection_learns(&shared->down));
}

moe_status moe_layer_backward(const moe_context *context, const moe_layer_args *args,
                              const moe_layer_grads *grads)
{
    moe_call call;
    layer l;
    layer_grads all;
    moe_call_begin(&call, context);
    check_layer(&call, args, false, &l);
    moe_layer_grads *own = &all.args;
    const moe_tensor *x = &l.args.x;
    moe_check_struct(&call, "grads", MOE_IN, own, sizeof *own, grads);
    moe_check_backward_start(&call, &l.routed, &own->d_y, own->d_z, x->shape[0] * l.router.top_k);
    moe_check_like_x(&call, "d_x", &own->d_x, MOE_OUT | MOE_OPTIONAL, x);
    moe_check_tensor(&call, "d_logits", &own->d_logits, MOE_OPTIONAL | MOE_VECTORS,
                     moe_any_float(x->dtype), moe_matrix(x->shape[0], l.routed.mlp.experts));
    all.router =
        moe_check_projection_grads(&call, "router", own->router, &l.router.projection, false);
    all.gate = moe_check_projection_grads(&call, "shared_gate", own->shared_gate,
                                          &l.gate.projection, false);
    all.experts = moe_check_mlp_grads(&call, "experts", own->experts, &l.routed.mlp);
    all.shared = moe_check_mlp_grads(&call, "shared", own->shared, &l.shared);
    check_needs_d_y(&call, &l.routed, &all);
    while (moe_call_pass(&call))
        lower_backward(&call, &l, &all);
    return call.status;
}
