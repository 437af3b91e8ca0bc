/* Combine's backward, in a pass over slots and a pass over rows, each with a warp to a vector.
 *
 * The first makes d_weights and the product, and links each unskipped slot into its row's list. If
 * rows are promised distinct it writes their gradients too, and the second only zeroes rows with an
 * empty list. Otherwise the second sums each list in slot order. */
#include "backends/gpu/rows/segments.h"
#include "backends/gpu/slots.h"
#include "backends/gpu/support/long_sum.h"

namespace moe
{
namespace
{

constexpr int threads = 256;
constexpr uint32_t no_slot = ~0u;

template <typename T>
struct Params {
    Vectors<T> rows, d_y, d_rows;
    Integers index;
    Floats weights, d_weights;
    T *product;
    int64_t product_stride[2];
    uint32_t *head; /* [R]: a slot of the row */
    uint32_t *next; /* [T*k]: another slot of the same row */
    int64_t row_count;
    int slots, width;
    bool distinct;
};

struct Lists {
    uint32_t *head;
    int64_t row_count;
};

__global__ void __launch_bounds__(threads) empty_lists_kernel(const Lists p)
{
    port::enter_kernel();
    const int64_t row = int64_t(blockIdx.x) * threads + threadIdx.x;
    if (row < p.row_count)
        p.head[row] = no_slot;
}

template <typename T, bool Packed>
__global__ void __launch_bounds__(threads) slots_kernel(const Params<T> p)
{
    using R = Real<T>;
    constexpr int in_flight = Packed ? 8 / sizeof(T) : 1, step = warp * chunk_size;
    port::enter_kernel();
    if (warp_in_grid() >= p.slots)
        return;
    const int slot = int(warp_in_grid());
    const int token = slot / p.index.columns, j = slot % p.index.columns;
    const R weight = p.weights.load_slot(slot, R(1));
    const int64_t row = p.index.load_below(p.index.at(token, j), p.row_count);
    const bool named = p.d_rows.data && row >= 0 && weight != 0;
    if (named && lane_index() == 0) {
        if (p.distinct)
            p.head[row] = slot;
        else
            p.next[slot] = atomicExch(p.head + row, uint32_t(slot));
    }

    const bool writes_row = named && p.distinct;
    const bool reads_row = row >= 0 && (p.d_weights.data || p.product);
    const int width = writes_row || reads_row || p.product ? p.width : 0;
    R dot = 0;
    for (int first = lane_index() * chunk_size; first < width; first += in_flight * step) {
        StoredChunk<T> d_y[in_flight] = {}, values[in_flight] = {};
#pragma unroll
        for (int i = 0; i < in_flight; i++) {
            const int column = first + i * step;
            if (column < width && row >= 0)
                d_y[i] = fetch_chunk<Packed>(p.d_y[token] + column, width - column);
            if (column < width && reads_row)
                values[i] = fetch_chunk<Packed>(p.rows[row] + column, width - column);
        }
#pragma unroll
        for (int i = 0; i < in_flight; i++) {
            const int column = first + i * step;
            if (column >= width)
                break;
            const Chunk<R> gradient = d_y[i].widened();
            Chunk<R> value = values[i].widened();
            dot = gradient.dot(value, dot);
            if (writes_row)
                store_chunk<Packed>(p.d_rows[row] + column, width - column, gradient.times(weight));
            if (p.product) {
#pragma unroll
                for (int c = 0; c < chunk_size; c++)
                    value[c] *= gradient[c];
                T *product = p.product + token * p.product_stride[0] + j * p.product_stride[1];
                store_chunk<Packed>(product + column, width - column, value);
            }
        }
    }
    dot = warp_sum(dot);
    if (p.d_weights.data && lane_index() == 0)
        p.d_weights.store(token, j, dot);
}

/* The lowest unskipped slot of a row from `from` on, by reading the index. */
template <typename T>
__device__ uint32_t search_index(const Params<T> &p, int64_t row, uint32_t from)
{
    for (; from < uint32_t(p.slots); from += warp) {
        const uint32_t slot = from + lane_index();
        const LaneMask found = port::ballot(slot < uint32_t(p.slots) &&
                                            p.index.load(p.index.at_slot(int(slot))) == row &&
                                            p.weights.load_slot(int(slot), Real<T>(1)) != 0);
        if (found)
            return from + first_lane(found);
    }
    return no_slot;
}

template <typename T>
__global__ void __launch_bounds__(threads) rows_kernel(const Params<T> p)
{
    using R = Real<T>;
    port::enter_kernel();
    const int64_t row = warp_in_grid();
    if (row >= p.row_count)
        return;
    uint32_t rest = p.head[row];
    if (p.distinct && rest != no_slot)
        return;

    /* A list is in no fixed order. One that fits the warp's lanes is ordered there. */
    uint32_t held = no_slot;
    for (int lane = 0; lane < warp && rest != no_slot; lane++, rest = p.next[rest]) {
        if (lane == lane_index())
            held = rest;
    }
    const auto slot_from = [&](uint32_t from) {
        return rest == no_slot ? warp_min(held >= from ? held : no_slot)
                               : search_index(p, row, from);
    };
    for (int first = 0; first < p.width; first += warp * chunk_size) {
        const int column = first + lane_index() * chunk_size;
        LongChunkSum<R> sum;
        for (uint32_t slot = slot_from(0); slot != no_slot; slot = slot_from(slot + 1)) {
            sum.run.add(load_chunk(p.d_y[slot / p.index.columns] + column, p.width - column),
                        p.weights.load_slot(int(slot), R(1)));
            sum.carry();
        }
        store_chunk(p.d_rows[row] + column, p.width - column, sum.total);
    }
}

int64_t slots_of(const moe_combine_grad_desc &desc)
{
    return desc.index.shape[0] * desc.index.shape[1];
}

template <typename T>
moe_status run(moe_launch *launch, const moe_combine_grad_desc &desc)
{
    const Device &device = device_of(launch);
    const int64_t row_count = (present(desc.d_rows) ? desc.d_rows : desc.rows).shape[0];
    uint32_t *head = scratch_of<uint32_t>(launch);
    const Params<T> params = {desc.rows,
                              desc.d_y,
                              desc.d_rows,
                              desc.index,
                              desc.weights,
                              desc.d_weights,
                              data_of<T>(desc.product),
                              {desc.product.stride[0], desc.product.stride[1]},
                              head,
                              present(desc.d_rows) ? head + row_count : nullptr,
                              row_count,
                              int(slots_of(desc)),
                              int(desc.d_y.shape[1]),
                              desc.distinct != 0};
    const bool packed = in_whole_chunks(desc.rows) && in_whole_chunks(desc.d_y) &&
                        in_whole_chunks(desc.d_rows) && in_whole_chunks(desc.product);
    moe_status status = MOE_OK;
    if (present(desc.d_rows))
        status = enqueue(launch, empty_lists_kernel, {ceil_div(row_count, threads), threads},
                         Lists{head, row_count});
    if (status == MOE_OK)
        status = enqueue(launch, packed ? slots_kernel<T, true> : slots_kernel<T, false>,
                         grid_of_warps(device, params.slots, threads), params);
    if (status == MOE_OK && present(desc.d_rows))
        status = enqueue(launch, rows_kernel<T>, grid_of_warps(device, row_count, threads), params);
    return status;
}

} // namespace

int64_t combine_grad_scratch(const moe_combine_grad_desc &desc)
{
    if (!present(desc.d_rows))
        return 0;
    return 4 * (desc.d_rows.shape[0] + (desc.distinct ? 0 : slots_of(desc)));
}

moe_status combine_grad(moe_launch *launch, const moe_combine_grad_desc &desc)
{
    return with_type(desc.d_y.dtype, [&](auto type) { return run<decltype(type)>(launch, desc); });
}

} // namespace moe
