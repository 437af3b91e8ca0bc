/* The routed experts, from ids and weights to y: what the experts call and the layer share. */
#ifndef MOE_CORE_OPS_EXPERTS_H
#define MOE_CORE_OPS_EXPERTS_H

#include "core/ops/mlp.h"

typedef struct moe_routed {
    moe_mlp_checked mlp;
    moe_tensor x;
    moe_plan_desc plan; /* its inputs, ids and weights among them, and its optional outputs */
    bool weight_on_input;
    moe_tensor d_z; /* optional, in backward: the caller's */
    bool resumes;   /* backward reads that d_z, and neither d_y nor z */
} moe_routed;

/* y = the experts' sum, plus the optional `addend`. */
void moe_routed_forward(moe_call *call, const moe_routed *routed, moe_tensor addend, moe_tensor y);

/* Writes every gradient but x's. If `wants_d_x`, the result is the combine that gives that one,
 * once it has a `y` and any addend; its rows lie on the workspace. */
moe_combine_desc moe_routed_backward(moe_call *call, const moe_routed *routed,
                                     const moe_mlp_grads_checked *grads, moe_tensor d_y,
                                     moe_tensor d_weights, bool wants_d_x);

/* Checks d_y and d_z, which say together where backward starts. `rows` is T * k. */
void moe_check_backward_start(moe_call *call, moe_routed *routed, moe_tensor *d_y, moe_tensor d_z,
                              int64_t rows);

/* Refuses a gradient that is wanted, and needs d_y, if backward starts from d_z. */
void moe_check_needs_d_y(moe_call *call, const moe_routed *routed, const char *name,
                         bool is_wanted);

void moe_check_x(moe_call *call, moe_tensor *x);

/* Checks an operand that has x's shape and type. */
void moe_check_like_x(moe_call *call, const char *name, moe_tensor *tensor, unsigned use,
                      const moe_tensor *x);

#endif
