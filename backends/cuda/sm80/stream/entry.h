/* The host's side of the streaming GEMM: what it takes, and the shape that it gives a launch. */
#ifndef MOE_CUDA_SM80_STREAM_ENTRY_H
#define MOE_CUDA_SM80_STREAM_ENTRY_H

#include "backends/cuda/sm80/stream/kernel.h"
#include "backends/gpu/gemm/matrix_row_gemm.h"
#include "backends/gpu/quant/gemv.h"

namespace moe::sm80::stream
{

constexpr int64_t longest = 1 << 27; /* keeps offsets within a strip to 32 bits */

inline int bits_of(const moe_tensor &weight)
{
    return weight.dtype == MOE_E2M1 ? 4 : 8 * size_of(weight.dtype);
}

inline bool lines_in_packs(const moe_tensor &weight)
{
    const int pack = 128 / bits_of(weight);
    return !present(weight) ||
           (weight.stride[2] == 1 && weight.shape[2] % pack == 0 && weight.stride[0] % pack == 0 &&
            weight.stride[1] % pack == 0 && weight.stride[1] < longest);
}

/* A round must have one FP8 scale a line, or neighbouring ones of MXFP4. */
inline bool takes_weights(const moe_row_gemm_desc &desc)
{
    if (!(desc.head.extras & MOE_EXTRA_QUANTIZED))
        return tiles_accept(desc) && size_of(desc.in.dtype) == 2;
    const moe_tensor &scales = desc.scaling.scales;
    return quant_tiles_can_run(desc) && !desc.scaling.is_transposed &&
           (desc.weight.dtype == MOE_E2M1 ? scales.stride[2] == 1 || scales.shape[2] == 1
                                          : desc.scaling.block_in % round_bytes == 0);
}

/* With more rows an expert, on average, a tiled kernel is faster, or dequantising first. And one
 * token with many long quantised lines is quant_gemv.h's, whose blocks have less to do before they
 * start. */
inline bool is_worthwhile(const Device &device, const moe_row_gemm_desc &desc)
{
    const moe_row_map &map = desc.map;
    if (!(desc.head.extras & MOE_EXTRA_QUANTIZED))
        return map.rows <= greater<int64_t>(int64_t(map.experts) * 12, most_rows);
    const bool has_long_lines = depth_of(desc) * bits_of(desc.weight) / 8 > warps * round_bytes;
    const bool fills = map.rows * column_tiles_of(desc, strip_lines) >= 2 * device.multiprocessors;
    return map.rows <= int64_t(map.experts) * 2 * most_rows &&
           !(map.rows == map.top_k && has_long_lines && fills);
}

/* A token's bits depend on its batch here, as the warps' shares of the depth do. */
inline bool accepts(const Device &device, const moe_row_gemm_desc &desc, int64_t *)
{
    return !(desc.head.flags & MOE_BATCH_INVARIANT) &&
           !(desc.head.extras & (MOE_EXTRA_GRADIENT | MOE_EXTRA_JOIN_IN)) && takes_weights(desc) &&
           lines_in_packs(desc.weight) && lines_in_packs(desc.weight2) &&
           has_packed_gate_epilogue(desc) && is_worthwhile(device, desc) &&
           depth_of(desc) < longest && desc.map.rows * column_tiles_of(desc, strip_lines) < longest;
}

inline Half half_of(const moe_row_gemm_desc &desc, int half)
{
    const bool is_second = half && desc.head.extras & MOE_EXTRA_JOIN_OUT;
    const moe_tensor &weight = is_second ? desc.weight2 : desc.weight;
    const moe_tensor &scales = (is_second ? desc.scaling2 : desc.scaling).scales;
    const int64_t scale_bytes = scales.dtype == MOE_F32 ? 4 : 1;
    const int lines = int(weight.shape[1]);
    const bool is_halved = is_paired(desc) && !(desc.head.extras & MOE_EXTRA_JOIN_OUT);
    const int second_starts = is_second ? 0 : is_halved ? lines / 2 : strip_lines / 2;
    return {data_of(weight),
            weight.stride[0] * bits_of(weight) / 8,
            uint32_t(weight.stride[1] * bits_of(weight) / 8),
            data_of(scales),
            {scales.stride[0] * scale_bytes, scales.stride[1] * scale_bytes,
             scales.stride[2] * scale_bytes},
            half ? second_starts : 0,
            lines - 1};
}

/* Two blocks on a multiprocessor fill each other's pauses, and on Hopper this leaves room for them.
 */
inline int stage_input_bytes(const Device &device)
{
    constexpr int most = 16 << 10, besides = sizeof(Share) + 256;
    return lesser((device.shared_limit - besides) / stages - warps * warp_bytes, most);
}

template <typename Isa, typename Format, typename T>
moe_status launch_as(moe_launch *call, const moe_row_gemm_desc &desc)
{
    const Device &device = device_of(call);
    Params<T> p(call, desc, most_rows, strip_lines);
    p.halves[0] = half_of(desc, 0);
    p.halves[1] = half_of(desc, 1);
    p.strip_stride = p.paired ? strip_lines / 2 : strip_lines;
    p.line_bytes = int(int64_t(p.depth) * Format::width / 8);
    p.block_out = Divisor(greater(desc.scaling.block_out, 1));
    p.block_in = Divisor(greater(desc.scaling.block_in, 1));
    p.starts_early = desc.head.flags & MOE_SETTLED;

    p.rounds = ceil_div(p.line_bytes, round_bytes);
    p.input_room = stage_input_bytes(device) / Layout<Format>::round_input_bytes;
    p.tile_rows = lesser(p.input_room / 8 * 8, most_rows);
    p.stage_bytes = warps * warp_bytes + p.input_room * Layout<Format>::round_input_bytes;

    p.rows_cost = is_same<Format, Mxfp4>; /* the others wait for memory, whatever their rows */
    p.row_tiles = int(lesser<int64_t>(desc.map.rows, desc.map.rows / p.tile_rows + p.map.experts));

    /* A share then costs no more than two of the dearest tiles, or three of the cheapest. */
    static_assert(2 * (strip_cost + 3) <= (most_tiles - 1) * strip_cost);
    const int blocks = greater(lesser(2 * device.multiprocessors, p.row_tiles * p.column_tiles),
                               ceil_div(p.row_tiles, 2));
    return enqueue(call, stream_kernel<Isa, Format, T>, {blocks, threads, stages * p.stage_bytes},
                   p);
}

template <typename Isa>
moe_status launch(moe_launch *call, const moe_row_gemm_desc &desc)
{
    return with_16_bit_type(desc.in.dtype, [&](auto type) {
        using T = decltype(type);
        if (!(desc.head.extras & MOE_EXTRA_QUANTIZED))
            return launch_as<Isa, Plain, T>(call, desc);
        return with_format(desc.weight.dtype, [&](auto format) {
            return launch_as<Isa, decltype(format), T>(call, desc);
        });
    });
}

template <typename Isa>
constexpr RowGemmKernel entry(int tier)
{
    return {"sm80/stream", tier, accepts, operands_start_on_packs, launch<Isa>};
}

} // namespace moe::sm80::stream
#endif
