/* The gradient of a routing weight that multiplies the experts' input, beside 16-bit activations.
 *
 * It is <d_z, W1 x>, one number for each slot, so no rounding on its way averages out: taken from
 * the 16-bit W2^T d_y, d_z and rows of d_x, about one token in 2000 would miss bf16's bound. So all
 * of it is made again in the real type, which costs a GEMM through each projection. */
#ifndef MOE_CORE_INPUT_WEIGHT_H
#define MOE_CORE_INPUT_WEIGHT_H

#include "core/mlp.h"

void moe_input_weight_grad(moe_call *call, const moe_mlp_pass *pass, moe_tensor d_y,
                           moe_tensor d_scale);

#endif
