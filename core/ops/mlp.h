/* Two projections and an activation over the rows of a map: the routed experts, or the shared one.
 */
#ifndef MOE_CORE_OPS_MLP_H
#define MOE_CORE_OPS_MLP_H

#include "core/gemm/projection.h"
#include "core/ops/mlp_pass.h"

typedef struct moe_mlp_grads_checked {
    moe_projection_grads gate_up;
    moe_projection_grads up;
    moe_projection_grads down;
} moe_mlp_grads_checked;

/* `experts` is a count, MOE_POSITIVE or MOE_UNSTACKED. */
moe_mlp_checked moe_check_mlp(moe_call *call, const char *name, const moe_mlp *given,
                              const moe_tensor *x, int64_t experts);

moe_mlp_grads_checked moe_check_mlp_grads(moe_call *call, const char *name,
                                          const moe_mlp_grads *given, const moe_mlp_checked *mlp);

/* Makes room for z in `saved`, if the call has one. */
moe_tensor moe_take_z(moe_call *call, const moe_mlp_checked *mlp, moe_dtype dtype, int64_t rows);

/* Whether the driver can run forward from `ids`, with no plan. */
bool moe_mlp_takes_ids(moe_call *call, const moe_mlp_pass *pass, moe_tensor ids);

/* Returns the output rows, on the workspace. `ids` is absent unless moe_mlp_takes_ids agreed. */
moe_tensor moe_mlp_forward(moe_call *call, const moe_mlp_pass *pass, moe_tensor ids);

/* Writes the parameters' gradients, and that of whichever scale there is if `d_scale` is present.
 * If `wants_d_x`, returns the gradient of each row's input, before in_scale, on the workspace.
 * Without `d_y`, it starts from the pass's d_z. */
moe_tensor moe_mlp_backward(moe_call *call, const moe_mlp_pass *pass,
                            const moe_mlp_grads_checked *grads, moe_tensor d_y, moe_tensor d_scale,
                            bool wants_d_x);

#endif
