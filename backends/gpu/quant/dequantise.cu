/* Quantised weights to 16 bits. A warp takes the same segment of a few neighbouring lines, so that
 * each lane has several loads under way. */
#include "backends/gpu/quant/any_format.h"
#include "backends/gpu/rows/segments.h"
#include "backends/gpu/slots.h"
#include "backends/gpu/support/row_map.h"

namespace moe
{
namespace
{

template <typename Format>
constexpr int lines_of_a_warp = is_same<Format, AnyFormat> ? 1 : 8;

template <typename Format, typename T>
struct Params {
    Segments segments; /* of one expert's groups of lines */
    RowMap map;
    QuantWeight<Format> weight;
    T *out;
    int lines;
};

template <typename Format, typename T>
__global__ void __launch_bounds__(Segments::threads) dequantise_kernel(const Params<Format, T> p)
{
    constexpr int lines_at_once = lines_of_a_warp<Format>;
    int column;
    const int64_t group = p.segments.locate(&column);
    const int width = p.segments.width;
    /* Last expert first, so that the GEMM starts on what is still in L2. */
    const int expert = p.map.experts - 1 - int(blockIdx.y);
    port::enter_kernel();
    if (column >= width || group >= p.segments.vectors || p.map.rows_of(expert).size() == 0)
        return;
    const int first = int(group) * lines_at_once;
    QuantChunk<Format> chunks[lines_at_once];
#pragma unroll
    for (int i = 0; i < lines_at_once; i++)
        chunks[i] = p.weight.fetch(p.weight.line(expert, lesser(first + i, p.lines - 1)), column,
                                   width - column);
    T *const out = p.out + (int64_t(expert) * p.lines + first) * width + column;
#pragma unroll
    for (int i = 0; i < lines_at_once; i++) {
        if (first + i < p.lines)
            store_chunk(out + int64_t(i) * width, width - column, chunks[i].widened());
    }
}

} // namespace

moe_status dequantise(moe_launch *launch, const moe_widen_desc &desc)
{
    const Device &device = device_of(launch);
    return with_any_format(desc.head, desc.weight.dtype, [&](auto format) {
        return with_16_bit_type(desc.out.dtype, [&](auto type) {
            using Format = decltype(format);
            using T = decltype(type);
            const Segments segments(device, ceil_div(desc.out.shape[1], lines_of_a_warp<Format>),
                                    desc.out.shape[2]);
            Grid grid = segments.grid(device);
            grid.blocks_y = desc.map.experts;
            const Params<Format, T> params = {segments,
                                              desc.map,
                                              {desc.weight, desc.scaling, desc.encoding},
                                              data_of<T>(desc.out),
                                              int(desc.out.shape[1])};
            return enqueue(launch, dequantise_kernel<Format, T>, grid, params);
        });
    });
}

} // namespace moe
