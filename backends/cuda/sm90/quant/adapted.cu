/* The kernels of kernel.h that take an adapter. Its steps need registers that the others
 * cannot spare. */
#include "backends/cuda/sm90/quant/kernel.h"
#include "backends/gpu/quant/gemv.h"

namespace moe::sm90
{

RowKernel adapted_kernel_for(const moe_row_gemm_desc &desc)
{
    return with_16_bit_type(desc.in.dtype, [&](auto type) {
        using T = decltype(type);
        switch (format_of(desc)) {
        case MOE_FORMAT_MXFP4:
            return quant_kernel_of<Mxfp4, T, true>(desc);
        case MOE_FORMAT_NVFP4:
            return quant_kernel_of<Nvfp4, T, true>(desc);
        case MOE_FORMAT_UINT4:
            return quant_kernel_of<Uint4, T, true>(desc);
        default:
            return needs_line_boxes(desc) ? quant_kernel_of<Fp8Lines, T, true>(desc)
                                          : quant_kernel_of<Fp8, T, true>(desc);
        }
    });
}

} // namespace moe::sm90
