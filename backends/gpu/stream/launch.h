/* The host's side of a streaming GEMM, whatever the vendor and the format: what it takes, its
 * arguments and its blocks. */
#ifndef MOE_GPU_STREAM_LAUNCH_H
#define MOE_GPU_STREAM_LAUNCH_H

#include "backends/gpu/gemm/matrix_row_gemm.h"
#include "backends/gpu/quant/gemv.h"
#include "backends/gpu/stream/params.h"

namespace moe::streaming
{

constexpr int64_t longest = 1 << 27; /* keeps offsets within a strip to 32 bits */

/* With more quantised rows an expert, on average, dequantising first is faster. */
constexpr int most_streamed_rows = 2 * most_rows;

inline int64_t line_bytes_of(const moe_row_gemm_desc &desc)
{
    if (!(desc.head.extras & MOE_EXTRA_QUANTIZED))
        return depth_of(desc) * size_of(desc.weight.dtype);
    const moe_traits format = moe_traits_of(format_of(desc));
    return depth_of(desc) / format.values * format.bytes;
}

/* Whether every line starts and ends on a multiple of so many bytes, and the last on a pack. */
inline bool lines_lie_on(const moe_row_gemm_desc &desc, int bytes)
{
    const int64_t line = line_bytes_of(desc);
    return every_weight(desc, [&](const moe_tensor &weight, auto &&...) {
        const int64_t experts = stride_bytes(weight, 0), lines = stride_bytes(weight, 1);
        const int64_t end = (weight.shape[0] - 1) * experts + (weight.shape[1] - 1) * lines + line;
        return weight.stride[2] == 1 && (line | experts | lines) % bytes == 0 && end % 16 == 0 &&
               weight.stride[1] < longest;
    });
}

/* A token's bits depend on its batch here, as the warps' shares of the depth do. */
inline bool can_stream(const moe_row_gemm_desc &desc)
{
    const bool is_quantised = desc.head.extras & MOE_EXTRA_QUANTIZED;
    return (is_quantised ? one_format_tiles_can_run(desc) && !desc.scaling.is_transposed
                         : tiles_accept(desc) && size_of(desc.in.dtype) == 2) &&
           !(desc.head.flags & MOE_BATCH_INVARIANT) &&
           !(desc.head.extras & (MOE_EXTRA_GRADIENT | MOE_EXTRA_JOIN_IN)) &&
           has_packed_gate_epilogue(desc) && depth_of(desc) < longest &&
           desc.map.rows * column_tiles_of(desc, strip_lines) < longest;
}

inline bool is_second(const moe_row_gemm_desc &desc, int half)
{
    return half && desc.head.extras & MOE_EXTRA_JOIN_OUT;
}

inline const moe_encoding &encoding_of(const moe_row_gemm_desc &desc, int half)
{
    return is_second(desc, half) ? desc.encoding2 : desc.encoding;
}

inline Half half_of(const moe_row_gemm_desc &desc, int half)
{
    const bool second = is_second(desc, half);
    const moe_tensor &weight = second ? desc.weight2 : desc.weight;
    const moe_tensor &scales = (second ? desc.scaling2 : desc.scaling).scales;
    const int lines = int(weight.shape[1]);
    const bool is_halved = is_paired(desc) && !(desc.head.extras & MOE_EXTRA_JOIN_OUT);
    const int second_starts = second ? 0 : is_halved ? lines / 2 : strip_lines / 2;
    return {data_of(weight),
            stride_bytes(weight, 0),
            uint32_t(stride_bytes(weight, 1)),
            data_of(scales),
            {stride_bytes(scales, 0), stride_bytes(scales, 1), stride_bytes(scales, 2)},
            data_of(encoding_of(desc, half).zero_points),
            half ? second_starts : 0,
            lines - 1};
}

template <typename T>
void describe_weights(Params<T> &p, const moe_row_gemm_desc &desc)
{
    for (int half = 0; half < 2; half++) {
        p.halves[half] = half_of(desc, half);
        p.tensor_scales[half] = encoding_of(desc, half).tensor_scale;
    }
    p.strip_stride = p.paired ? strip_lines / 2 : strip_lines;
    p.line_bytes = int(line_bytes_of(desc));
    p.block_out = Divisor(greater(desc.scaling.block_out, 1));
    p.block_in = Divisor(greater(desc.scaling.block_in, 1));
}

/* Fills in `p`, but for stage_bytes. */
template <typename T>
void describe(Params<T> &p, const moe_row_gemm_desc &desc, int round_bytes, int input_room,
              int tile_rows)
{
    describe_weights(p, desc);
    p.starts_early = desc.head.flags & MOE_SETTLED;
    p.rounds = ceil_div(p.line_bytes, round_bytes);
    p.input_room = input_room;
    p.tile_rows = tile_rows;
    p.row_tiles = int(lesser<int64_t>(desc.map.rows, desc.map.rows / p.tile_rows + p.map.experts));
    p.most_cost = unsigned(strip_cost * p.row_tiles + desc.map.rows / 8);
}

template <typename T>
int count_blocks(const Device &device, const Params<T> &p)
{
    /* With so many, a share costs too little to touch more than most_tiles of the cheapest. Shares
     * are equal, so part of a further wave of blocks would take as long as a whole one. */
    const int fewest = ceil_div(int(p.most_cost), (most_tiles - 1) * strip_cost);
    const int wave = 2 * device.multiprocessors;
    return lesser(ceil_div(fewest, wave) * wave, p.row_tiles * p.column_tiles);
}

} // namespace moe::streaming
#endif
