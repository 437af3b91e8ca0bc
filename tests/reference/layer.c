/* The layer: the router, the routed experts and the shared one. */
#include "reference.h"

#include <string.h>

/* The backward of a dense projection of x whose output was routed on. */
static ref_projection_grads add_router(const ref_layer_args *args, const ref_projection *router,
                                       ref_matrix d_logits, ref_matrix d_x)
{
    ref_add(d_x, ref_project_back(router, 0, d_logits));
    if (args->routed.wanted != REF_EVERYTHING)
        return (ref_projection_grads){0};
    const ref_projection_grads grads = ref_projection_zeros(router);
    ref_projection_add(&grads, 0, args->routed.x, d_logits);
    return grads;
}

/* The shared expert is a layer of one expert, whose router is its gate. */
static void add_shared(const ref_layer_args *args, ref_layer_result *result)
{
    const moe_routing gating = {.score = MOE_SCORE_SIGMOID, .weighting = MOE_WEIGHTS_AS_SCORED};
    const bool gated = args->shared_gate.weight.dtype;
    const ref_matrix x = args->routed.x;
    const ref_matrix ids = ref_zeros(x.rows, 1);
    const ref_matrix logits = gated ? ref_project(&args->shared_gate, 0, x) : (ref_matrix){0};
    const ref_plan plan = ref_plan_dense(x.rows);
    ref_experts_args shared = args->routed;
    shared.plan = &plan;
    shared.mlp = args->shared;
    shared.weight_on_input = false;
    shared.weights = gated ? ref_route_weights(&gating, logits, ids) : ref_constant(x.rows, 1, 1);
    const ref_experts_result out = ref_experts(&shared);
    memcpy(result->shared, out.grads, sizeof out.grads);
    if (!(shared.wanted & REF_BY_TOKEN))
        return;
    ref_add(result->y, out.y);
    ref_add(result->d_x, out.d_x);
    if (gated)
        result->shared_gate =
            add_router(args, &args->shared_gate,
                       ref_route_backward(&gating, logits, ids, out.d_weights), result->d_x);
}

ref_layer_result ref_layer(const ref_layer_args *args)
{
    ref_layer_result result = {.logits = ref_project(&args->router, 0, args->routed.x)};
    ref_experts_args routed = args->routed;
    routed.weights = result.weights = ref_route_weights(args->routing, result.logits, args->ids);
    const ref_experts_result out = ref_experts(&routed);
    result.y = out.y;
    result.d_x = out.d_x;
    memcpy(result.experts, out.grads, sizeof out.grads);
    if (routed.wanted & REF_BY_TOKEN) {
        const ref_matrix d_logits =
            ref_route_backward(args->routing, result.logits, args->ids, out.d_weights);
        ref_add(d_logits, args->d_logits);
        result.router = add_router(args, &args->router, d_logits, result.d_x);
    }
    if (args->shared)
        add_shared(args, &result);
    return result;
}
