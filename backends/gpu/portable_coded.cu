/* Decoding with quantised weights, on any device and at any address. A tile is 8 rows by 32
 * columns. A warp takes four of its lines at a time, with a chunk of their depth to each lane. */
#include "backends/gpu/coded_row_gemm.h"
#include "backends/gpu/maths.h"

namespace moe
{
namespace
{

constexpr int threads = 256, rows = coded_tile_rows, columns = 32, lines_at_once = 4;

template <typename Format, typename T>
using Params = CodedRowGemm<Format, T, Activation<float>>;

template <typename Format, typename T>
__global__ void __launch_bounds__(threads) coded_kernel(const Params<Format, T> p)
{
    __shared__ RowList<float, rows> list;
    __shared__ Pack<float> staged_packs[rows * columns / 4];
    float *const staged = reinterpret_cast<float *>(staged_packs);
    port::enter_kernel();
    RowTile<rows, columns> tile;
    if (!tile.find(p, &list))
        return;

    for (int first = warp_in_block() * lines_at_once; first < columns;
         first += threads / warp * lines_at_once) {
        CodedLine<Format> lines[lines_at_once];
#pragma unroll
        for (int j = 0; j < lines_at_once; j++)
            lines[j] = p.line(tile, first + j);
        float sums[rows][lines_at_once] = {};
        for (int k = lane_index() * chunk_size; k < p.depth; k += warp * chunk_size) {
            CodedChunk<Format> stored[lines_at_once];
            Chunk<float> weights[lines_at_once];
#pragma unroll
            for (int j = 0; j < lines_at_once; j++)
                stored[j] = p.coded[0].fetch(lines[j], k, p.depth - k);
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
    RowEpilogue<T, Activation<float>, rows, columns, threads, false>{
        p, tile, list, staged, columns, 0, tile.count}
        .finish_forward();
}

bool accepts(const Device &, const moe_row_gemm_desc &desc, int64_t *)
{
    return coded_tiles_accept(desc);
}

moe_status launch_tiles(moe_launch *launch, const moe_row_gemm_desc &desc)
{
    return with_format(desc.weight.dtype, [&](auto format) {
        return with_16_bit_type(desc.in.dtype, [&](auto type) {
            using Format = decltype(format);
            using T = decltype(type);
            return run_row_gemm(launch, desc, coded_kernel<Format, T>,
                                Params<Format, T>(launch, desc, columns), threads, 0);
        });
    });
}

} // namespace

const RowGemmKernel *portable_coded_row_gemm()
{
    static const RowGemmKernel kernel = {"portable/decode_quantised", tier_portable, accepts,
                                         nullptr, launch_tiles};
    return &kernel;
}

} // namespace moe
