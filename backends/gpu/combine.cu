/* Combine: y[t] = the sum over j of weights[t,j] * rows[index[t,j]], plus addend[t].
 *
 * A warp makes one segment of one token. Lane j looks up slot j for the whole warp, and each lane
 * then has several rows' loads in flight before it adds any. */
#include "backends/gpu/segments.h"
#include "backends/gpu/slots.h"

namespace moe
{
namespace
{

template <typename T>
struct Params {
    Segments segments;
    Tokens tokens;
    Vectors<T> rows, addend, y;
    Integers index;
    Floats weights;
    int64_t limit;
    bool by_slot;
};

template <typename T, bool Packed>
__global__ void __launch_bounds__(Segments::threads) combine_kernel(const Params<T> p)
{
    using R = Real<T>;
    constexpr int in_flight = Packed ? 16 / sizeof(T) : 1;
    int column;
    const int64_t token = p.segments.locate(&column);
    port::enter_kernel();
    if (token >= p.segments.vectors)
        return;
    const int count = p.segments.width - column;
    const bool live = token < p.tokens.live();
    const int top_k = live ? p.index.columns : 0;

    Chunk<R> sum = {};
    for (int first = 0; first < top_k; first += warp) {
        const int j = first + lane_index();
        int64_t start = 0;
        R weight = 0; /* stays 0 for a skipped slot */
        if (j < top_k) {
            const R given = p.weights.data ? p.weights.template load<R>(token, j) : 1;
            const int64_t row = p.index.load_below(p.index.at(token, j), p.limit);
            start = (p.by_slot ? token * top_k + j : row) * p.rows.stride;
            weight = row < 0 ? 0 : given;
        }
        for (int lane = 0; lane < lesser(warp, top_k - first); lane += in_flight) {
            StoredChunk<T> loaded[in_flight];
            R factor[in_flight];
#pragma unroll
            for (int i = 0; i < in_flight; i++) {
                factor[i] = port::shuffle(weight, lane + i);
                const T *row = p.rows.data + port::shuffle(start, lane + i);
                loaded[i] = {};
                if (factor[i] != 0 && count > 0)
                    loaded[i] = fetch_chunk<Packed>(row + column, count);
            }
#pragma unroll
            for (int i = 0; i < in_flight; i++)
                sum.add(loaded[i].widened(), factor[i]);
        }
    }
    if (count <= 0)
        return;
    if (live && p.addend.data)
        sum.add(load_chunk<Packed>(p.addend[token] + column, count));
    store_chunk<Packed>(p.y[token] + column, count, sum);
}

} // namespace

moe_status combine(moe_launch *launch, const moe_combine_desc &desc)
{
    const Segments segments(device_of(launch), desc.y.shape[0], desc.y.shape[1]);
    const bool packed =
        in_whole_chunks(desc.rows) && in_whole_chunks(desc.addend) && in_whole_chunks(desc.y);
    return with_type(desc.y.dtype, [&](auto type) {
        using T = decltype(type);
        const Params<T> params = {segments,         {desc.live_tokens, desc.y.shape[0]},
                                  desc.rows,        desc.addend,
                                  desc.y,           desc.index,
                                  desc.weights,     desc.limit,
                                  desc.by_slot != 0};
        return enqueue(launch, packed ? combine_kernel<T, true> : combine_kernel<T, false>,
                       segments.grid(device_of(launch)), params);
    });
}

} // namespace moe
