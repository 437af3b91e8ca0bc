/* A row GEMM whose quantised weight the driver declines. */
#ifndef MOE_CORE_QUANT_DEQUANTISE_H
#define MOE_CORE_QUANT_DEQUANTISE_H

#include "core/runtime/call.h"

/* Dequantises a few experts at a time into the workspace, and gives `run` the GEMM of their rows.
 */
void moe_dequantise_and_run(moe_call *call, const char *step, const moe_row_gemm_desc *desc,
                            void (*run)(moe_call *call, const char *step, moe_row_gemm_desc desc));

#endif
