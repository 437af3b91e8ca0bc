/* Which quantised weights codecs.h takes, and as what. */
#ifndef MOE_CUDA_SM80_STREAM_PACKS_FORMATS_H
#define MOE_CUDA_SM80_STREAM_PACKS_FORMATS_H

#include "backends/cuda/sm80/stream/packs/codecs.h"
#include "backends/gpu/stream/launch.h"

namespace moe::sm80::stream::packs
{

inline bool has_neighbouring_scales(const moe_tensor &, const moe_scaling &scaling,
                                    const moe_encoding &)
{
    return scaling.scales.stride[2] == 1 || scaling.scales.shape[2] == 1;
}

/* For Loader::copy_slots, which tells by the weight's stride whether a half has sixteen lines. */
inline bool has_words_of_scales(const moe_tensor &weight, const moe_scaling &scaling,
                                const moe_encoding &rest)
{
    const moe_tensor &scales = scaling.scales;
    return scales.stride[2] == 1 && scales.stride[1] < longest && weight.stride[1] > 0 &&
           !present(rest.zero_points) &&
           (scales.shape[2] | scales.stride[0] | scales.stride[1]) * size_of(scales.dtype) % 4 == 0;
}

inline bool is_uint4_in_slots(const moe_row_gemm_desc &desc)
{
    return desc.scaling.block_out == 1 && desc.scaling.block_in == 32 &&
           every_weight(desc, has_words_of_scales);
}

/* A round must have one fp32 scale a line under FP8, or else neighbouring ones. */
inline bool takes_scales(const moe_row_gemm_desc &desc)
{
    const moe_tensor &scales = desc.scaling.scales;
    const bool has_groups_of_32 = desc.scaling.block_out == 1 && desc.scaling.block_in == 32;
    switch (format_of(desc)) {
    case MOE_FORMAT_MXFP4:
        return every_weight(desc, has_neighbouring_scales);
    case MOE_FORMAT_NVFP4:
        return every_weight(desc, has_words_of_scales);
    case MOE_FORMAT_UINT4:
        return has_plain_int4_scales(desc) &&
               (is_uint4_in_slots(desc) || desc.scaling.block_in % 128 == 0 ||
                scales.shape[2] == 1);
    case MOE_FORMAT_FP8:
        if (scales.dtype == MOE_E8M0)
            return has_groups_of_32 && every_weight(desc, has_neighbouring_scales);
        return scales.dtype == MOE_F32 &&
               (desc.scaling.block_in % round_bytes == 0 || scales.shape[2] == 1);
    default:
        return false;
    }
}

/* quant_gemv.h reads each pack's scale by itself, so it takes more. */
inline bool gemv_takes_scales(const moe_row_gemm_desc &desc)
{
    return format_of(desc) == MOE_FORMAT_UINT4
               ? has_plain_int4_scales(desc) && every_weight(desc, has_near_scales)
               : format_of(desc) == MOE_FORMAT_MXFP4 || takes_scales(desc);
}

inline bool fits(const moe_row_gemm_desc &desc)
{
    return operands_start_on_packs(desc) &&
           (!(desc.head.extras & MOE_EXTRA_ENCODING) || scales_start_on_words(desc));
}

template <typename Body>
moe_status with_codec_format(const moe_row_gemm_desc &desc, Body body)
{
    switch (format_of(desc)) {
    case MOE_FORMAT_MXFP4:
        return body(Mxfp4{});
    case MOE_FORMAT_NVFP4:
        return body(Nvfp4{});
    case MOE_FORMAT_UINT4:
        return is_uint4_in_slots(desc) ? body(Uint4{}) : body(AnyUint4{});
    default:
        return desc.scaling.scales.dtype == MOE_E8M0 ? body(Mxfp8{}) : body(Fp8{});
    }
}

} // namespace moe::sm80::stream::packs
#endif
