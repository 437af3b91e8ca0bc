/* The Hopper tier's entries in the GEMM tables. */
#ifndef MOE_SM90_KERNELS_H
#define MOE_SM90_KERNELS_H

#include "backends/gpu/gemm/gemm_table.h"

namespace moe::sm90
{

extern const RowGemmKernel row_gemm;
extern const RowGemmKernel quant_row_gemm;
extern const RowGemmKernel fp8_row_gemm;
extern const ReduceGemmKernel reduce_gemm;

/* For fp32. */
extern const RowGemmKernel fp32_row_gemm;
extern const ReduceGemmKernel fp32_reduce_gemm;

} // namespace moe::sm90
#endif
