/* The table entry for kernel.h. */
#include "backends/cuda/sm80/kernels.h"
#include "backends/cuda/sm90/kernels.h"
#include "backends/cuda/sm90/quant/kernel.h"
#include "backends/gpu/quant/gemv.h"

namespace moe::sm90
{
namespace
{

/* The most rows, on average, that some other kernel reads the codes for. */
int most_rows_elsewhere(const Device &device, const moe_row_gemm_desc &desc)
{
    int64_t scratch;
    return !(desc.head.extras & MOE_EXTRA_ENCODING) ||
                   sm80::stream_gemm.accepts(device, desc, &scratch) ||
                   sm80::stream_groups.accepts(device, desc, &scratch)
               ? most_quant_rows
               : quant_tile_rows;
}

/* With more rows it is cheaper to have core widen the weights once, as decoding makes a tile take
 * half as long again. With fewer, or too few tiles to fill the device, the mma.sync kernel is
 * faster, but it only runs forward. A gap between the two would be widened, and would need more
 * workspace than more rows do. */
bool is_worthwhile(const Device &device, const moe_row_gemm_desc &desc)
{
    constexpr int most_rows = 11 * box; /* of an expert, on average */
    const int streamed_rows = desc.weight.dtype == MOE_E4M3 ? 12 : 20;
    const int64_t experts = desc.map.experts;
    const bool fills = experts * ceil_div(width_of(desc), tile_width) >= device.multiprocessors;
    const int64_t others_end = experts * most_rows_elsewhere(device, desc) + 1;
    const int64_t fewest = fills ? lesser(experts * streamed_rows, others_end) : others_end;
    return (is_transposed(desc) || desc.map.rows >= fewest) && desc.map.rows <= experts * most_rows;
}

bool takes_epilogue(const moe_row_gemm_desc &desc)
{
    const Epilogue kind = epilogue_of(desc);
    return kind == Epilogue::gradient ||
           (kind != Epilogue::wide && !(desc.head.extras & MOE_EXTRA_SCALE));
}

bool has_scales_in_twos(const moe_tensor &, const moe_scaling &scaling, const moe_encoding &)
{
    const moe_tensor &scales = scaling.scales;
    return scales.stride[2] == 1 &&
           (scales.shape[2] | scales.stride[0] | scales.stride[1]) % 2 == 0;
}

bool line_boxes_take(const moe_row_gemm_desc &desc)
{
    const moe_format format = format_of(desc);
    return every_weight(desc, has_near_scales) &&
           (format == MOE_FORMAT_NVFP4   ? every_weight(desc, has_scales_in_twos)
            : format == MOE_FORMAT_UINT4 ? has_plain_int4_scales(desc)
                                         : format == MOE_FORMAT_FP8);
}

bool accepts(const Device &device, const moe_row_gemm_desc &desc, int64_t *scratch_bytes)
{
    *scratch_bytes = rows_scratch(desc);
    moe_row_gemm_desc rest = desc;
    rest.head.extras &= ~uint32_t(MOE_EXTRA_ENCODING);
    return one_format_tiles_can_run(without_adapter(desc)) &&
           (!needs_line_boxes(desc) || line_boxes_take(desc)) && is_worthwhile(device, desc) &&
           takes_epilogue(desc) && rows_accept(rest);
}

bool fits(const moe_row_gemm_desc &desc)
{
    return rows_fit(desc) && (format_of(desc) != MOE_FORMAT_NVFP4 || scales_start_on_words(desc));
}

moe_status launch_quant(moe_launch *launch, const moe_row_gemm_desc &desc)
{
    if (desc.head.extras & MOE_EXTRA_ADAPTER)
        return run_rows(launch, desc, adapted_kernel_for(desc));
    if (needs_line_boxes(desc))
        return run_rows(launch, desc, line_kernel_for(desc));
    return with_format(desc.weight.dtype, [&](auto format) {
        return with_16_bit_type(desc.in.dtype, [&](auto type) {
            return run_rows(launch, desc, quant_kernel_of<decltype(format), decltype(type)>(desc));
        });
    });
}

} // namespace

bool needs_line_boxes(const moe_row_gemm_desc &desc)
{
    return format_of(desc) != MOE_FORMAT_MXFP4 &&
           (desc.head.extras & MOE_EXTRA_ENCODING || !has_scale_for_each_box(desc));
}

const RowGemmKernel quant_row_gemm = {"sm90/row_gemm_quantised", port::tier_sm90, accepts, fits,
                                      launch_quant};

} // namespace moe::sm90
