/* Decoding with quantised weights, on any device and at any address. A tile is 8 rows by 32
 * columns. A warp takes four of its lines at a time, with a chunk of their depth to each lane. */
#include "backends/gpu/quant/any_format.h"
#include "backends/gpu/quant/gemv.h"
#include "backends/gpu/support/maths.h"

namespace moe
{
namespace
{

constexpr int threads = 256, rows = quant_tile_rows, columns = 32;
constexpr int back_columns = threads / rows * chunk_size;

template <typename Format, typename T>
using Params = QuantGemvParams<Format, T, Activation<float>>;

template <typename Format, typename T>
__global__ void __launch_bounds__(threads) quant_kernel(const Params<Format, T> p)
{
    constexpr int lines_at_once = is_same<Format, AnyFormat> ? 1 : 4;
    __shared__ RowList<float, rows> list;
    __shared__ Pack<float> staged_packs[rows * columns / 4];
    float *const staged = reinterpret_cast<float *>(staged_packs);
    port::enter_kernel();
    RowTile<rows, columns> tile;
    if (!tile.find(p, &list))
        return;

    for (int first = warp_in_block() * lines_at_once; first < columns;
         first += threads / warp * lines_at_once) {
        QuantLine<Format> lines[lines_at_once];
#pragma unroll
        for (int j = 0; j < lines_at_once; j++)
            lines[j] = p.line(tile, first + j);
        float sums[rows][lines_at_once] = {};
        for (int k = lane_index() * chunk_size; k < p.depth; k += warp * chunk_size) {
            QuantChunk<Format> stored[lines_at_once];
            Chunk<float> weights[lines_at_once];
#pragma unroll
            for (int j = 0; j < lines_at_once; j++)
                stored[j] = p.quant[0].fetch(lines[j], k, p.depth - k);
#pragma unroll
            for (int j = 0; j < lines_at_once; j++)
                weights[j] = stored[j].widened();
#pragma unroll
            for (int i = 0; i < rows; i++) {
                if (i >= tile.count)
                    break;
                const Chunk<float> in = load_chunk(p.in[list.in[i]] + k, p.depth - k);
#pragma unroll
                for (int j = 0; j < lines_at_once; j++)
                    sums[i][j] = in.dot(weights[j], sums[i][j]);
            }
        }
#pragma unroll
        for (int i = 0; i < rows; i++) {
            if (i >= tile.count)
                break;
#pragma unroll
            for (int j = 0; j < lines_at_once; j++) {
                const float sum = warp_sum(sums[i][j]);
                if (lane_index() == 0)
                    staged[i * columns + first + j] = sum;
            }
        }
    }
    __syncthreads();
    add_adapter(p, tile, list, staged, columns, 0, tile.count);
    RowEpilogue<T, Activation<float>, rows, columns, threads, false>{
        p, tile, list, staged, columns, 0, tile.count}
        .finish_forward();
}

/* On the way back a line is a step of the depth, and a thread has a chunk of one row. This is
 * slower than dequantising first, and only stands in for a port's kernel that an address does not
 * fit. */
template <typename Format, typename T>
__global__ void __launch_bounds__(threads) quant_back_kernel(const Params<Format, T> p)
{
    __shared__ RowList<float, rows> list;
    __shared__ Pack<float> staged_packs[rows * back_columns / 4];
    float *const staged = reinterpret_cast<float *>(staged_packs);
    port::enter_kernel();
    RowTile<rows, back_columns> tile = {};
    if (!tile.find(p, &list))
        return;

    const int row = threadIdx.x * chunk_size / back_columns;
    int left;
    const int column = tile.column(p, threadIdx.x * chunk_size % back_columns, &left);
    Chunk<float> sums = {};
    if (row < tile.count && left > 0) {
        const T *in = p.in[list.in[row]];
#pragma unroll 1
        for (int k = 0; k < p.depth; k++) {
            const QuantLine<Format> line = p.quant[0].line(tile.expert, k);
            sums.add(p.quant[0].fetch(line, column, left).widened().times(widen(in[k])));
        }
    }
    store_chunk<true>(staged + threadIdx.x * chunk_size, chunk_size, sums);
    __syncthreads();
    add_adapter(p, tile, list, staged, back_columns, 0, tile.count);
    RowEpilogue<T, Activation<float>, rows, back_columns, threads, false>{
        p, tile, list, staged, back_columns, 0, tile.count}
        .finish_backward();
}

bool accepts(const Device &, const moe_row_gemm_desc &desc, int64_t *scratch_bytes)
{
    *scratch_bytes = scale_parts_bytes(desc, back_columns);
    /* The generic decoders are slow, so they take only what needs one pass over the codes. */
    return quant_tiles_accept(desc) && (!(desc.head.extras & MOE_EXTRA_ENCODING) ||
                                        desc.map.rows <= int64_t(desc.map.experts) * rows);
}

moe_status launch_tiles(moe_launch *launch, const moe_row_gemm_desc &desc)
{
    const bool back = desc.scaling.is_transposed;
    return with_any_format(desc.head, desc.weight.dtype, [&](auto format) {
        return with_16_bit_type(desc.in.dtype, [&](auto type) {
            using Format = decltype(format);
            using T = decltype(type);
            const auto kernel = back ? quant_back_kernel<Format, T> : quant_kernel<Format, T>;
            return run_row_gemm(launch, desc, kernel,
                                Params<Format, T>(launch, desc, back ? back_columns : columns),
                                threads, 0);
        });
    });
}

} // namespace

const RowGemmKernel *portable_quant_gemv()
{
    static const RowGemmKernel kernel = {"portable/quant_gemv", tier_portable, accepts, nullptr,
                                         launch_tiles};
    return &kernel;
}

} // namespace moe
