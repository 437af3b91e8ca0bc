/* The table entries of the mma.sync tier. */
#ifndef MOE_CUDA_SM80_KERNELS_H
#define MOE_CUDA_SM80_KERNELS_H

#include "backends/gpu/gemm/gemm_table.h"

namespace moe::sm80
{

extern const RowGemmKernel stream_gemm;
extern const RowGemmKernel stream_groups;
extern const RowGemmKernel stream_gguf;
extern const RowGemmKernel router_gemv;
extern const RowGemmKernel gemv;
extern const RowGemmKernel quant_gemv;
extern const RowGemmKernel row_gemm;
extern const ReduceGemmKernel reduce_gemm;
extern const RowGemmKernel tall_row_gemm;
extern const ReduceGemmKernel tall_reduce_gemm;
extern const ReduceGemmKernel wide_reduce_gemm;

} // namespace moe::sm80
#endif
