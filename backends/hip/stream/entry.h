/* The table entry for kernel.h. */
#ifndef MOE_HIP_STREAM_ENTRY_H
#define MOE_HIP_STREAM_ENTRY_H

#include "backends/gpu/stream/launch.h"
#include "backends/hip/stream/kernel.h"

namespace moe::amd::stream
{

/* Whether an offset within a line of scales or zero points fits 32 bits. */
inline bool has_short_lines(const moe_tensor &plane)
{
    return plane.stride[2] < longest / greater<int64_t>(plane.shape[2], 1);
}

/* A pack's scales must be one load. One that multiplies sums must serve a whole turn, which has a
 * byte for each lane of a warp, and a zero point half of a round. */
inline bool takes_scales(const moe_row_gemm_desc &desc, int lanes)
{
    const moe_format format = format_of(desc);
    return every_weight(desc, [&](auto &&, const moe_scaling &scaling, const moe_encoding &rest) {
        const moe_tensor &scales = scaling.scales;
        if (!has_short_lines(scales) ||
            (format == MOE_FORMAT_UINT4 && !has_short_lines(rest.zero_points)))
            return false;
        switch (format) {
        case MOE_FORMAT_MXFP4:
            return scales.stride[2] == 1 || scales.shape[2] == 1;
        case MOE_FORMAT_NVFP4:
            return scales.stride[2] == 1 && (scales.stride[0] | scales.stride[1]) % 2 == 0;
        case MOE_FORMAT_FP8:
            return scaling.block_in % lanes == 0 || scales.shape[2] == 1;
        case MOE_FORMAT_UINT4:
            return scaling.block_in % round_bytes == 0 || scales.shape[2] == 1;
        default:
            return false;
        }
    });
}

/* 16-bit weights go to a tiled kernel once many experts would have a second tile of rows. */
inline bool accepts(const Device &device, const moe_row_gemm_desc &desc, int64_t *)
{
    if (!can_stream(desc) || !lines_lie_on(desc, 16))
        return false;
    const int64_t experts = desc.map.experts;
    return desc.head.extras & MOE_EXTRA_QUANTIZED
               ? desc.map.rows <= experts * most_streamed_rows && takes_scales(desc, device.warp)
               : desc.map.rows <= greater<int64_t>(experts * most_rows / 2, most_rows);
}

inline bool fits(const moe_row_gemm_desc &desc)
{
    const bool is_nvfp4 =
        desc.head.extras & MOE_EXTRA_QUANTIZED && format_of(desc) == MOE_FORMAT_NVFP4;
    return operands_start_on_packs(desc) && (!is_nvfp4 || scales_start_on_words(desc));
}

/* A load takes `together` neighbours. */
inline Plane plane_of(const moe_tensor &tensor, int together)
{
    if (!present(tensor))
        return {};
    const auto stride = uint32_t(stride_bytes(tensor, 2));
    return {data_of(tensor), stride_bytes(tensor, 0), stride_bytes(tensor, 1), stride,
            uint32_t(tensor.shape[2] - together) * stride};
}

template <typename Matrix, typename T>
moe_status launch_as(moe_launch *call, const moe_row_gemm_desc &desc)
{
    StreamParams<T> p(call, desc, most_rows, strip_lines);
    p.format = desc.head.extras & MOE_EXTRA_QUANTIZED ? format_of(desc) : MOE_FORMAT_DEFAULT;
    const bool has_nibbles = p.format != MOE_FORMAT_DEFAULT && p.format != MOE_FORMAT_FP8;
    p.round_chunks_log2 = has_nibbles ? 5 : p.format == MOE_FORMAT_FP8 ? 4 : 3;
    static_assert(2 * round_bytes == chunk_size << 5 && input_bytes / 16 >> 5 >= most_rows);
    describe(p, desc, round_bytes, input_bytes / 16 >> p.round_chunks_log2, most_rows);
    p.stage_bytes = stage_bytes;
    p.byte_values_log2 = has_nibbles;
    p.scale_dtype = desc.scaling.scales.dtype;
    p.pack_scale_bytes = p.format == MOE_FORMAT_NVFP4 ? 2 : p.format == MOE_FORMAT_MXFP4;
    p.scale_bytes = greater(p.pack_scale_bytes, size_of(p.scale_dtype));
    for (int half = 0; half < 2; half++) {
        const bool second = is_second(desc, half);
        const moe_tensor &zeros = encoding_of(desc, half).zero_points;
        p.scales[half] = plane_of((second ? desc.scaling2 : desc.scaling).scales,
                                  p.format == MOE_FORMAT_NVFP4 ? 2 : 1);
        p.zeros[half] = p.format == MOE_FORMAT_UINT4 ? plane_of(zeros, 1) : Plane{};
    }
    return enqueue(call, stream_kernel<Matrix, T>,
                   {count_blocks(device_of(call), p), warps * Matrix::lanes}, p);
}

template <typename Matrix>
moe_status launch(moe_launch *call, const moe_row_gemm_desc &desc)
{
    return with_16_bit_type(
        desc.in.dtype, [&](auto type) { return launch_as<Matrix, decltype(type)>(call, desc); });
}

template <typename Matrix>
constexpr RowGemmKernel entry(const char *name, int tier)
{
    return {name, tier, accepts, fits, launch<Matrix>};
}

} // namespace moe::amd::stream
#endif
