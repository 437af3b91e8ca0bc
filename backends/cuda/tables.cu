/* NVIDIA's own GEMM kernels, best first. */
#include "backends/cuda/sm80/kernels.h"
#include "backends/cuda/sm90/kernels.h"

namespace moe
{

const RowGemmKernel *const *port_row_gemms()
{
    static const RowGemmKernel *const table[] = {
        &sm90::fp8_row_gemm,  &sm90::quant_row_gemm, &sm80::router_gemv, &sm80::stream_gemm,
        &sm80::stream_groups, &sm80::stream_gguf,    &sm80::quant_gemv,  &sm80::gemv,
        &sm90::row_gemm,      &sm90::fp32_row_gemm,  &sm80::row_gemm,    nullptr,
    };
    return table;
}

const ReduceGemmKernel *const *port_reduce_gemms()
{
    static const ReduceGemmKernel *const table[] = {
        &sm90::reduce_gemm,
        &sm90::fp32_reduce_gemm,
        &sm80::reduce_gemm,
        nullptr,
    };
    return table;
}

} // namespace moe
