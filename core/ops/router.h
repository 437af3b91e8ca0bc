/* A projection to logits and the routing on them. The layer has one for its experts and, as a
 * one-expert sigmoid, one for the shared expert's gate. */
#ifndef MOE_CORE_OPS_ROUTER_H
#define MOE_CORE_OPS_ROUTER_H

#include "core/gemm/projection.h"

typedef struct moe_router {
    moe_projection projection;
    moe_route_desc route;
    int32_t top_k;
} moe_router;

/* A projection with no E dimension. It must be plain, or the logits would lose their accuracy. */
moe_projection moe_check_router(moe_call *call, const char *name, const moe_projection *given,
                                unsigned use, const moe_tensor *x, int64_t outputs);

/* The map of one dense group over the live tokens, on the workspace. */
moe_row_map moe_take_token_map(moe_call *call, int64_t tokens, moe_tensor live_tokens);

/* Makes room for the logits, ids and weights, which backward needs, and puts them in `route`. */
void moe_router_take(moe_call *call, moe_router *router, const moe_tensor *x);

void moe_router_forward(moe_call *call, const moe_router *router, const moe_row_map *tokens,
                        moe_tensor x);

typedef struct moe_router_grads {
    const moe_projection_grads *projection;
    moe_tensor d_weights;
    moe_tensor d_logits; /* optional: a further gradient */
    moe_tensor addend;   /* optional: what x's gradient has come to so far */
    bool wants_d_x;
} moe_router_grads;

/* If `wants_d_x`, returns the addend plus this router's share, on the workspace. */
moe_tensor moe_router_backward(moe_call *call, const moe_router *router, const moe_row_map *tokens,
                               moe_tensor x, const moe_router_grads *grads);

#endif
