/* The kernels of kernel.h for NVFP4, int4, and FP8 with scales for each line. */
#include "backends/cuda/sm90/quant/kernel.h"
#include "backends/gpu/quant/gemv.h"

namespace moe::sm90
{

RowKernel line_kernel_for(const moe_row_gemm_desc &desc)
{
    return with_16_bit_type(desc.in.dtype, [&](auto type) {
        using T = decltype(type);
        return format_of(desc) == MOE_FORMAT_NVFP4   ? quant_kernel_of<Nvfp4, T>(desc)
               : format_of(desc) == MOE_FORMAT_UINT4 ? quant_kernel_of<Uint4, T>(desc)
                                                     : quant_kernel_of<Fp8Lines, T>(desc);
    });
}

} // namespace moe::sm90
