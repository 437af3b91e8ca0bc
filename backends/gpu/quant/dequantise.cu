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

/* A Reader has a weight's type, how many lines a warp takes, and fetch(). This one is for the
 * formats of formats.h. */
template <typename Format>
struct WordReader {
    using Weight = QuantWeight<Format>;
    static constexpr int lines = 8;
    QuantChunk<Format> chunks[lines];

    template <typename LineOf>
    __device__ void fetch(const Weight &weight, LineOf line_of, int column, int count)
    {
#pragma unroll
        for (int i = 0; i < lines; i++)
            chunks[i] = weight.fetch(line_of(i), column, count);
    }
};

/* For any row of the list. Each has a kernel of its own, as one for all would need the registers of
 * the dearest. */
template <moe_format Format, unsigned ScaleTypes, int Values>
struct ListReader {
    using Weight = QuantWeight<AnyFormat>;
    static constexpr int lines = Values > 32 ? 2 : 4;
    QuantChunk<AnyFormat> chunks[lines];

    template <typename LineOf>
    __device__ void fetch(const Weight &weight, LineOf line_of, int column, int count)
    {
        const unsigned block = weight.block_in.divide(column);
        float scales[lines];
        /* With the type a constant, no branch lies between the loads. */
        const auto load_scales = [&](moe_dtype dtype) {
            if (!(ScaleTypes >> dtype & 1) || dtype != weight.scale_dtype)
                return;
#pragma unroll
            for (int i = 0; i < lines; i++) {
                moe_line line = line_of(i);
                line.scale_dtype = dtype;
                scales[i] = moe_line_scale(line, block);
            }
        };
#pragma unroll
        for (float &scale : scales)
            scale = 1;
        static_assert(!(ScaleTypes & ~(MOE_FLOAT_SCALES | 1 << MOE_E4M3 | 1 << MOE_E8M0)));
        load_scales(MOE_F32);
        load_scales(MOE_F16);
        load_scales(MOE_BF16);
        load_scales(MOE_E4M3);
        load_scales(MOE_E8M0);
#pragma unroll
        for (int i = 0; i < lines; i++) {
            const moe_line line = line_of(i);
            const int zero = moe_line_zero(line, block);
            chunks[i] = {Weight::decode<Format>(line.codes, column / chunk_size, count, zero)
                             .times(scales[i])};
        }
    }
};

template <typename Weight, typename T>
struct Params {
    Segments segments; /* of one expert's groups of lines */
    RowMap map;
    Weight weight;
    T *out;
    int lines;
};

template <typename Reader, typename T>
__global__ void __launch_bounds__(Segments::threads)
    dequantise_kernel(const Params<typename Reader::Weight, T> p)
{
    constexpr int lines_at_once = Reader::lines;
    int column;
    const int64_t group = p.segments.locate(&column);
    const int width = p.segments.width;
    /* Last expert first, so that the GEMM starts on what is still in L2. */
    const int expert = p.map.experts - 1 - int(blockIdx.y);
    port::enter_kernel();
    if (column >= width || group >= p.segments.vectors || p.map.rows_of(expert).size() == 0)
        return;
    const int first = int(group) * lines_at_once;
    Reader reader;
    reader.fetch(
        p.weight, [&](int i) { return p.weight.line(expert, lesser(first + i, p.lines - 1)); },
        column, width - column);
    T *const out = p.out + (int64_t(expert) * p.lines + first) * width + column;
#pragma unroll
    for (int i = 0; i < lines_at_once; i++) {
        if (first + i < p.lines)
            store_chunk(out + int64_t(i) * width, width - column, reader.chunks[i].widened());
    }
}

template <typename Reader>
moe_status launch_with(moe_launch *launch, const moe_widen_desc &desc)
{
    const Device &device = device_of(launch);
    const Segments segments(device, ceil_div(desc.out.shape[1], Reader::lines), desc.out.shape[2]);
    Grid grid = segments.grid(device);
    grid.blocks_y = desc.map.experts;
    return with_16_bit_type(desc.out.dtype, [&](auto type) {
        using T = decltype(type);
        const Params<typename Reader::Weight, T> params = {
            segments,
            desc.map,
            {desc.weight, desc.scaling, desc.encoding},
            data_of<T>(desc.out),
            int(desc.out.shape[1])};
        return enqueue(launch, dequantise_kernel<Reader, T>, grid, params);
    });
}

} // namespace

#define MOE_LAUNCH_CASE(format, name, decoder, codes, values, bytes, scales, ...)                  \
    case format:                                                                                   \
        return launch_with<ListReader<format, (scales), values>>(launch, desc);

moe_status dequantise(moe_launch *launch, const moe_widen_desc &desc)
{
    if (!(desc.head.extras & MOE_EXTRA_ENCODING))
        return with_format(desc.weight.dtype, [&](auto format) {
            return launch_with<WordReader<decltype(format)>>(launch, desc);
        });
    switch (desc.encoding.format) {
        MOE_EACH_FORMAT(MOE_LAUNCH_CASE)
    default: /* `query` declines it */
        return MOE_ERROR_UNSUPPORTED;
    }
}

} // namespace moe
