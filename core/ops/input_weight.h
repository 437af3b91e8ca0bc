/* Backward for a routing weight that multiplies the experts' input, beside 16-bit activations.
 *
 * Its gradient, <W1^T d_z, x>, is one number for each slot, so no rounding on its way averages out.
 * These two steps stand in for the ordinary GEMMs and leave their products in the real type, so
 * that only d_z is rounded. They go in shares of columns, to stay within the same workspace. */
#ifndef MOE_CORE_OPS_INPUT_WEIGHT_H
#define MOE_CORE_OPS_INPUT_WEIGHT_H

#include "core/ops/mlp_pass.h"
#include "core/runtime/call.h"

void moe_input_weight_d_z(moe_call *call, const moe_mlp_pass *pass, moe_tensor d_y, moe_tensor d_z);

/* `d_rows`, which is W1^T d_z, is optional. */
void moe_input_weight_grad(moe_call *call, const moe_mlp_pass *pass, moe_tensor d_z,
                           moe_tensor d_rows, moe_tensor d_scale);

#endif
