/* What the decoding kernels for quantised weights share. They read the codes where they lie, once
 * for every few rows of an expert. With more rows than that repays, core dequantises the weights.
 */
#ifndef MOE_GPU_QUANT_GEMV_H
#define MOE_GPU_QUANT_GEMV_H

#include <algorithm>

#include "backends/common/formats/traits.h"
#include "backends/gpu/gemm/row_epilogue.h"
#include "backends/gpu/quant/formats.h"

namespace moe
{

constexpr int quant_tile_rows = 8;

/* The most rows, on average, that an expert may have. */
constexpr int most_quant_rows = 32;

template <typename Format, typename T, typename Act>
struct QuantGemvParams : RowGemm<T, Act> {
    QuantWeight<Format> quant[2];

    QuantGemvParams(const moe_launch *launch, const moe_row_gemm_desc &desc, int columns)
        : RowGemm<T, Act>(launch, desc, quant_tile_rows, columns),
          quant{{desc.scaling.is_transposed ? moe_tensor_transpose(desc.weight) : desc.weight,
                 desc.scaling, desc.encoding},
                {desc.weight2, desc.scaling2, desc.encoding2}}
    {
    }

    /* The line behind a tile's column, or its first if there is no such column. */
    template <int Columns>
    __device__ QuantLine<Format> line(const RowTile<quant_tile_rows, Columns> &tile, int c) const
    {
        int left;
        tile.column(*this, c, &left);
        c = left > 0 ? c : 0;
        const int column = tile.column(*this, c, &left);
        const bool joined = (this->extras & MOE_EXTRA_JOIN_OUT) && c >= Columns / 2;
        const QuantWeight<Format> weight = joined ? quant[1] : quant[0];
        return weight.line(tile.expert, column - (joined ? this->width / 2 : 0));
    }
};

/* Each direction has only the extras that core asks of it, and the way back has one weight. None
 * runs under MOE_BATCH_INVARIANT, as which kernel does, and so a token's bits, depends on the
 * batch. */
inline bool quant_tiles_can_run(const moe_row_gemm_desc &desc)
{
    constexpr uint32_t only_forward = MOE_EXTRA_ACTIVATION | MOE_EXTRA_BIAS | MOE_EXTRA_JOIN_OUT;
    const uint32_t lacking =
        MOE_EXTRA_JOIN_IN |
        (desc.scaling.is_transposed ? only_forward : uint32_t(MOE_EXTRA_GRADIENT));
    moe_row_gemm_desc plain = desc;
    plain.head.extras &= ~uint32_t(MOE_EXTRA_QUANTIZED | MOE_EXTRA_ENCODING);
    plain.weight.dtype = desc.in.dtype;
    return (desc.head.extras & MOE_EXTRA_QUANTIZED) && !(desc.head.extras & lacking) &&
           !(desc.head.flags & MOE_BATCH_INVARIANT) && size_of(desc.in.dtype) == 2 &&
           tiles_accept(plain) &&
           (!present(desc.weight2) ||
            desc.scaling2.scales.stride[2] == desc.scaling.scales.stride[2]);
}

/* Whether `test` holds for each weight that there is, with its scaling and its encoding. */
template <typename Test>
bool every_weight(const moe_row_gemm_desc &desc, Test test)
{
    return test(desc.weight, desc.scaling, desc.encoding) &&
           (!present(desc.weight2) || test(desc.weight2, desc.scaling2, desc.encoding2));
}

inline bool scales_start_on_words(const moe_row_gemm_desc &desc)
{
    return every_weight(desc, [](auto &&, const moe_scaling &scaling, const moe_encoding &rest) {
        return (reinterpret_cast<uintptr_t>(data_of(scaling.scales)) |
                reinterpret_cast<uintptr_t>(data_of(rest.zero_points))) %
                   4 ==
               0;
    });
}

/* Whether an expert's scales lie within 2^31 elements. */
inline bool has_near_scales(const moe_tensor &, const moe_scaling &scaling, const moe_encoding &)
{
    const moe_tensor &scales = scaling.scales;
    return scales.shape[1] * scales.stride[1] + scales.shape[2] * scales.stride[2] <= INT32_MAX;
}

/* Whether the scales have the inputs' type, and any zero points have the scales' strides. */
inline bool has_plain_int4_scales(const moe_row_gemm_desc &desc)
{
    return every_weight(desc, [&](auto &&, const moe_scaling &scaling, const moe_encoding &rest) {
        const int64_t *stride = scaling.scales.stride;
        return scaling.scales.dtype == desc.in.dtype &&
               (!present(rest.zero_points) ||
                std::equal(stride, stride + 3, rest.zero_points.stride));
    });
}

inline moe_format format_of(const moe_row_gemm_desc &desc)
{
    return moe_encoding_of(&desc.head, &desc.weight, &desc.encoding)->format;
}

/* quant_tiles_can_run, for a kernel that is built for one format: joined weights must be alike. */
inline bool one_format_tiles_can_run(const moe_row_gemm_desc &desc)
{
    const moe_scaling &first = desc.scaling, &second = desc.scaling2;
    return quant_tiles_can_run(desc) &&
           (!present(desc.weight2) || !(desc.head.extras & MOE_EXTRA_ENCODING) ||
            (desc.encoding2.format == desc.encoding.format &&
             second.scales.dtype == first.scales.dtype && second.block_out == first.block_out &&
             second.block_in == first.block_in &&
             present(desc.encoding2.zero_points) == present(desc.encoding.zero_points)));
}

/* Whether they can run forward, and there are few enough rows that they should. */
inline bool quant_tiles_accept(const moe_row_gemm_desc &desc)
{
    return quant_tiles_can_run(desc) && !desc.scaling.is_transposed &&
           desc.map.rows <= int64_t(desc.map.experts) * most_quant_rows;
}

} // namespace moe
#endif
