/* MOE_ALLOW_FP8: an MLP's forward GEMMs on activations that are quantised to FP8. */
#ifndef MOE_CORE_OPS_FP8_ARITHMETIC_H
#define MOE_CORE_OPS_FP8_ARITHMETIC_H

#include "core/ops/mlp_pass.h"
#include "core/runtime/call.h"

/* `first` and `second` are the two GEMMs, without their projections. */
bool moe_takes_fp8_arithmetic(moe_call *call, const moe_mlp_checked *mlp, moe_row_gemm_desc first,
                              moe_row_gemm_desc second);

/* If the call allows FP8
 * arithmetic and the driver takes both that way, they are changed to it. */
void moe_try_fp8_arithmetic(moe_call *call, const moe_mlp_checked *mlp, moe_row_gemm_desc *first,
                            moe_row_gemm_desc *second);

#endif
