/* Combine: y[t] = the sum over j of weights[t,j] * rows[index[t,j]], plus addend[t].
 *
 * A warp makes one segment of one token. Lane j looks up slot j for the whole warp, and each lane
 * then has several rows' loads in flight before it adds any. */
#include "backends/gpu/rows/segments.h"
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

/* With few slots to a token, one chunk a lane would leave too few bytes on their way. */
template <typename T>
constexpr int chunks = sizeof(T) == 2 ? 2 : 1;

template <typename T, bool Packed>
__global__ void __launch_bounds__(Segments::threads) combine_kernel(const Params<T> p)
{
    using R = Real<T>;
    constexpr int in_flight = Packed ? 4 : 1, step = warp * chunk_size;
    int column;
    const int64_t token = p.segments.locate(&column, chunks<T>);
    port::enter_kernel();
    if (token >= p.segments.vectors)
        return;
    const int count = p.segments.width - column;
    const bool live = token < p.tokens.live();
    const int top_k = live ? p.index.columns : 0;

    Chunk<R> sums[chunks<T>] = {};
    for (int first = 0; first < top_k; first += warp) {
        const int j = lesser(first + lane_index(), top_k - 1);
        const int64_t row = p.index.load_below(p.index.at(token, j), p.limit);
        const R given = p.weights.data ? p.weights.template load<R>(token, j) : 1;
        const int64_t start = (p.by_slot ? token * top_k + j : row) * p.rows.stride;
        const R weight = row >= 0 && first + lane_index() < top_k ? given : 0;
#pragma unroll 1
        for (int lane = 0; lane < lesser(warp, top_k - first); lane += in_flight) {
            StoredChunk<T> loaded[in_flight][chunks<T>] = {};
            R factor[in_flight];
#pragma unroll
            for (int i = 0; i < in_flight; i++) {
                factor[i] = port::shuffle(weight, lane + i);
                const T *from = p.rows.data + port::shuffle(start, lane + i) + column;
#pragma unroll
                for (int c = 0; c < chunks<T>; c++) {
                    if (factor[i] != 0 && count > c * step)
                        loaded[i][c] = fetch_chunk<Packed>(from + c * step, count - c * step);
                }
            }
#pragma unroll
            for (int i = 0; i < in_flight * chunks<T>; i++)
                sums[i % chunks<T>].add(loaded[i / chunks<T>][i % chunks<T>].widened(),
                                        factor[i / chunks<T>]);
        }
    }
#pragma unroll
    for (int c = 0; c < chunks<T>; c++) {
        const int rest = count - c * step;
        if (rest > 0 && live && p.addend.data)
            sums[c].add(load_chunk<Packed>(p.addend[token] + column + c * step, rest));
        if (rest > 0)
            store_chunk<Packed>(p.y[token] + column + c * step, rest, sums[c]);
    }
}

} // namespace

moe_status combine(moe_launch *launch, const moe_combine_desc &desc)
{
    const bool packed =
        in_whole_chunks(desc.rows) && in_whole_chunks(desc.addend) && in_whole_chunks(desc.y);
    return with_type(desc.y.dtype, [&](auto type) {
        using T = decltype(type);
        const Segments segments(device_of(launch), desc.y.shape[0], desc.y.shape[1], chunks<T>);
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
