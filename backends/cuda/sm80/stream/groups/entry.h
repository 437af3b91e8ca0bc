/* The table entries for product.h. There are two, so that they compile side by side. */
#ifndef MOE_CUDA_SM80_STREAM_GROUPS_ENTRY_H
#define MOE_CUDA_SM80_STREAM_GROUPS_ENTRY_H

#include "backends/cuda/sm80/stream/groups/planes.h"
#include "backends/cuda/sm80/stream/groups/q6_k.h"
#include "backends/cuda/sm80/stream/packs/entry.h"

namespace moe::sm80::stream::groups
{

/* A family's with(desc, body) passes the descriptor's Format to `body`, or else gives `otherwise`.
 */
struct Planes {
    template <typename Result, typename Body>
    static Result with(const moe_row_gemm_desc &desc, Result otherwise, Body body)
    {
        switch (format_of(desc)) {
        case MOE_FORMAT_FP8:
            return body(Planar<E4m3>{});
        case MOE_FORMAT_UINT4:
            return body(Planar<Nibbles>{});
        case MOE_FORMAT_UINT8:
        case MOE_FORMAT_INT8:
            return body(Planar<Bytes>{});
        default:
            return otherwise;
        }
    }
};

struct Blocks {
    template <typename Result, typename Body>
    static Result with(const moe_row_gemm_desc &desc, Result otherwise, Body body)
    {
        switch (format_of(desc)) {
        case MOE_FORMAT_Q4_K:
            return body(Q4_K{});
        case MOE_FORMAT_Q6_K:
            return body(Q6_K{});
        case MOE_FORMAT_Q8_0:
            return body(Q8_0{});
        default:
            return otherwise;
        }
    }
};

inline int log2_above(int64_t number)
{
    int bits = 0;
    while (int64_t(1) << bits < number)
        bits++;
    return bits;
}

/* What a staged line holds after its codes. */
struct Extras {
    int group_log2 = 0;
    Plane scales = {}, zeros = {};
    int pitch;

    template <typename Format>
    Extras(const moe_row_gemm_desc &desc, Format) : pitch(16 * (Format::packs | 1))
    {
        if (!Format::has_planes)
            return;
        group_log2 = log2_above(lesser<int64_t>(desc.scaling.block_in, longest));
        const int groups = greater(Format::round_values >> group_log2, 1);
        scales = plane_of(desc.scaling.scales, desc.scaling2.scales, groups, 16 * Format::packs);
        zeros = plane_of(desc.encoding.zero_points, desc.encoding2.zero_points, groups,
                         scales.at + 4 * scales.words);
        pitch = 16 * (ceil_div(zeros.at + 4 * zeros.words, 16) | 1);
    }

    /* With more shared memory than this, Hopper has no room for a second block. */
    template <typename Format>
    Stage stage() const
    {
        constexpr int most_stage_bytes = ((113 << 10) - static_bytes) / stages;
        return {strip_lines * pitch, Layout<Format>::row_bytes,
                most_stage_bytes - warps * strip_lines * pitch, Format::least_deep_log2};
    }

  private:
    /* Both tensors start on words. */
    static Plane plane_of(const moe_tensor &first, const moe_tensor &second, int groups, int at)
    {
        if (!present(first))
            return {at, 0, 0, 0};
        const int size = size_of(first.dtype);
        const int64_t steps = size * (groups | first.stride[0] | first.stride[1] |
                                      second.stride[0] | second.stride[1]);
        const int most_skew = steps % 2 ? 3 : steps % 4 ? 2 : 0;
        return {at, ceil_div(groups * size + most_skew, 4), log2_above(size),
                int(first.shape[2]) * size};
    }
};

inline bool has_planes_in_lines(const moe_tensor &, const moe_scaling &scaling,
                                const moe_encoding &rest)
{
    const bool is_power_of_two = (scaling.block_in & (scaling.block_in - 1)) == 0;
    return scaling.scales.shape[2] == 1 ||
           (is_power_of_two && scaling.scales.stride[2] == 1 &&
            (!present(rest.zero_points) || rest.zero_points.stride[2] == 1));
}

/* The weights are read once for each tile of rows. Dequantising them moves as many bytes as four
 * such passes or more. */
template <typename Family>
bool accepts(const Device &device, const moe_row_gemm_desc &desc, int64_t *)
{
    if (!(desc.head.extras & MOE_EXTRA_QUANTIZED) || !can_stream(desc) || packs::can_run(desc) ||
        (packs::gemv_takes_scales(desc) && packs::suits_gemv(device, desc)))
        return false;
    return Family::with(desc, false, [&](auto format) {
        using Format = decltype(format);
        const int tile_rows = Extras(desc, format).stage<Format>().tile_rows(device);
        return tile_rows > 0 && lines_lie_on(desc, Format::is_skewed ? 2 : 16) &&
               (!Format::has_planes || every_weight(desc, has_planes_in_lines)) &&
               desc.map.rows <=
                   int64_t(desc.map.experts) * lesser(4 * tile_rows, most_streamed_rows);
    });
}

inline bool fits(const moe_row_gemm_desc &desc)
{
    return operands_start_on_packs(desc) && scales_start_on_words(desc);
}

template <typename Isa, typename Format, typename T>
moe_status launch_as(moe_launch *call, const moe_row_gemm_desc &desc)
{
    const Extras extras(desc, Format{});
    GroupParams<T> p(call, desc, most_rows, strip_lines);
    p.pitch = extras.pitch;
    p.scales = extras.scales;
    p.zeros = extras.zeros;
    p.scale_dtype = desc.scaling.scales.dtype;
    p.group_log2 = extras.group_log2;
    p.flipped = format_of(desc) == MOE_FORMAT_UINT8 ? byte_signs : 0;
    for (int half = 0; half < 2; half++) {
        const moe_tensor &zeros = encoding_of(desc, half).zero_points;
        std::copy_n(zeros.stride, 2, p.zero_stride[half]);
    }
    return launch_product<Isa, Product<Isa, Format, T>>(call, desc, extras.stage<Format>(), p);
}

template <typename Isa, typename Family>
moe_status launch(moe_launch *call, const moe_row_gemm_desc &desc)
{
    return Family::with(desc, moe_status(MOE_ERROR_UNSUPPORTED), [&](auto format) {
        return with_16_bit_type(desc.in.dtype, [&](auto type) {
            return launch_as<Isa, decltype(format), decltype(type)>(call, desc);
        });
    });
}

template <typename Isa, typename Family>
constexpr RowGemmKernel entry(int tier)
{
    return {is_same<Family, Planes> ? "sm80/stream_groups" : "sm80/stream_gguf", tier,
            accepts<Family>, fits, launch<Isa, Family>};
}

} // namespace moe::sm80::stream::groups
#endif
