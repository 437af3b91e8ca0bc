/* The table entry for product.h. */
#ifndef MOE_CUDA_SM80_STREAM_PACKS_ENTRY_H
#define MOE_CUDA_SM80_STREAM_PACKS_ENTRY_H

#include "backends/cuda/sm80/stream/launch.h"
#include "backends/cuda/sm80/stream/packs/formats.h"
#include "backends/cuda/sm80/stream/packs/product.h"

namespace moe::sm80::stream::packs
{

inline bool can_run(const moe_row_gemm_desc &desc)
{
    return can_stream(desc) && lines_lie_on(desc, 16) &&
           (!(desc.head.extras & MOE_EXTRA_QUANTIZED) || takes_scales(desc));
}

/* One token with many long lines is quant_gemv.h's, as its blocks have less to do before they
 * start. */
inline bool suits_gemv(const Device &device, const moe_row_gemm_desc &desc)
{
    const moe_row_map &map = desc.map;
    return map.rows == map.top_k && line_bytes_of(desc) > int64_t(warps) * round_bytes &&
           map.rows * column_tiles_of(desc, strip_lines) >= 2 * device.multiprocessors;
}

/* With more rows an expert, on average, a tiled kernel is faster. */
inline bool is_worthwhile(const Device &device, const moe_row_gemm_desc &desc)
{
    const moe_row_map &map = desc.map;
    if (!(desc.head.extras & MOE_EXTRA_QUANTIZED))
        return map.rows <= greater<int64_t>(int64_t(map.experts) * 12, most_rows);
    return map.rows <= int64_t(map.experts) * most_streamed_rows && !suits_gemv(device, desc);
}

inline bool accepts(const Device &device, const moe_row_gemm_desc &desc, int64_t *)
{
    return can_run(desc) && is_worthwhile(device, desc);
}

/* A sector of a line's scales serves several rounds, and in a wide item it leaves the first-level
 * cache between them. But each item's end takes time, so a deep one must still have some steps. */
template <typename Format>
int deep_log2_for(int rounds)
{
    if (is_same<Format, Plain> || is_same<Format, Fp8>)
        return 0;
    return rounds >= (fills_slots<Format> ? 12 : 20) ? 2 : rounds >= 8 ? 1 : 0;
}

template <typename Isa, typename Format, typename T>
moe_status launch_as(moe_launch *call, const moe_row_gemm_desc &desc)
{
    Params<T> p(call, desc, most_rows, strip_lines);
    p.least_deep_log2 = deep_log2_for<Format>(ceil_div(int(line_bytes_of(desc)), round_bytes));
    return launch_product<Isa, Product<Isa, Format, T>>(
        call, desc, {warp_bytes, Layout<Format>::round_input_bytes, 16 << 10}, p);
}

template <typename Isa>
moe_status launch(moe_launch *call, const moe_row_gemm_desc &desc)
{
    return with_16_bit_type(desc.in.dtype, [&](auto type) {
        using T = decltype(type);
        if (!(desc.head.extras & MOE_EXTRA_QUANTIZED))
            return launch_as<Isa, Plain, T>(call, desc);
        return with_codec_format(
            desc, [&](auto format) { return launch_as<Isa, decltype(format), T>(call, desc); });
    });
}

template <typename Isa>
constexpr RowGemmKernel entry(int tier)
{
    return {"sm80/stream", tier, accepts, fits, launch<Isa>};
}

} // namespace moe::sm80::stream::packs
#endif
