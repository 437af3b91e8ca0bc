/* NVIDIA's own GEMM kernels, best first. */
#include "backends/cuda/grouped/kernels.h"
#include "backends/cuda/sm80/kernels.h"
#include "backends/cuda/sm90/kernels.h"

namespace moe
{

bool port::has_cutlass_for(const Device &device)
{
    return grouped::is_built_for(device.architecture);
}

const RowGemmKernel *const *port_row_gemms()
{
    static const RowGemmKernel *const table[] = {
        &sm90::fp8_row_gemm,
        &sm90::quant_row_gemm,
        &sm80::router_gemv,
        &sm80::stream_gemm,
        &sm80::stream_groups,
        &sm80::stream_gguf,
        &sm80::quant_gemv,
        &sm80::gemv,
        &sm80::tall_row_gemm,
        &sm90::row_gemm,
        &sm90::fp32_row_gemm,
#if MOE_CUTLASS_BUILT
        &grouped::row_gemm,
#endif
        &sm80::row_gemm,
        nullptr,
    };
    return table;
}

const ReduceGemmKernel *const *port_reduce_gemms()
{
    static const ReduceGemmKernel *const table[] = {
        &sm80::tall_reduce_gemm,
        &sm80::wide_reduce_gemm,
        &sm90::reduce_gemm,
        &sm90::fp32_reduce_gemm,
#if MOE_CUTLASS_BUILT
        &grouped::reduce_gemm,
#endif
        &sm80::reduce_gemm,
        nullptr,
    };
    return table;
}

} // namespace moe
