/* The row dot, where a warp takes a slot, and the column sum, where a block takes 64 columns of one
 * expert: its threads stand 8 chunks wide and 32 rows deep. Where that makes too few blocks, each
 * expert's rows are split among several. */
#include "backends/gpu/gemm/gemm_table.h"
#include "backends/gpu/slots.h"
#include "backends/gpu/support/long_sum.h"
#include "backends/gpu/support/warp.h"

namespace moe
{
namespace
{

constexpr int threads = 256;

template <typename T>
struct DotParams {
    RowMap map;
    moe_place left_at, right_at;
    Vectors<T> left;
    Floats right, addend, out;
    int width;
};

/* `Alike` says that both operands are whole chunks of T. */
template <typename T, bool Alike>
__global__ void __launch_bounds__(threads) row_dot_kernel(const DotParams<T> p)
{
    using R = Real<T>;
    constexpr int in_flight = Alike ? 8 / sizeof(T) : 1, step = warp * chunk_size;
    port::enter_kernel();
    if (warp_in_grid() >= p.map.rows)
        return;
    const int slot = int(warp_in_grid()), row = p.map.row_of(slot);
    R dot = 0;
    if (row >= 0) {
        const T *left = p.left[p.map.place(p.left_at, row, slot)];
        const int right =
            p.right_at == MOE_AT_EXPERT ? p.map.expert_of(row) : p.map.place(p.right_at, row, slot);
        for (int first = lane_index() * chunk_size; first < p.width; first += in_flight * step) {
            StoredChunk<T> ones[in_flight] = {}, others[in_flight] = {};
#pragma unroll
            for (int i = 0; i < in_flight; i++) {
                const int column = first + i * step;
                if (column < p.width)
                    ones[i] = fetch_chunk<Alike>(left + column, p.width - column);
                if (column < p.width && Alike)
                    others[i] = fetch_chunk<true>(static_cast<const T *>(p.right.data) +
                                                      p.right.at(right, 0) + column,
                                                  chunk_size);
            }
#pragma unroll
            for (int i = 0; i < in_flight; i++) {
                const Chunk<R> other = Alike
                                           ? others[i].widened()
                                           : load_chunk<R>(p.right, right, first, p.width - first);
                dot = other.dot(ones[i].widened(), dot);
            }
        }
        dot = warp_sum(dot) + p.addend.load_slot(slot, R(0));
    }
    if (lane_index() == 0)
        p.out.store_slot(slot, dot);
}

constexpr int sum_columns = 64;
constexpr int sum_depth = threads / (sum_columns / chunk_size);

template <typename T>
struct SumParams {
    RowMap map;
    moe_place in_at;
    Vectors<T> in;
    Floats scale;
    Floats out; /* [splits * E, N] */
    int width;
    bool accumulate;
};

/* Each thread looks up a few rows of a batch for all, as that costs more than adding a chunk. */
template <typename T, bool Packed>
__global__ void __launch_bounds__(threads) column_sum_kernel(const SumParams<T> p)
{
    using R = Real<T>;
    constexpr int in_flight = Packed ? 16 / sizeof(T) : 1;
    constexpr int lookups = 4, batch = lookups * threads;
    __shared__ int places[batch];
    __shared__ R weights[batch];
    __shared__ R parts[sum_depth][sum_columns + 1];
    /* Experts share their tokens, so there the blocks of one column follow each other through L2.
     */
    const int tiles = ceil_div(p.width, sum_columns);
    const bool shared = p.in_at == MOE_AT_TOKEN;
    const int expert = shared ? blockIdx.x % p.map.experts : blockIdx.x / tiles;
    const int first_column =
        (shared ? blockIdx.x / p.map.experts : blockIdx.x % tiles) * sum_columns;
    const int level = threadIdx.x / (sum_columns / chunk_size);
    const int within = threadIdx.x % (sum_columns / chunk_size) * chunk_size;
    const int column = first_column + within;
    port::enter_kernel();
    const Span rows = p.map.rows_of(expert).part(blockIdx.y, gridDim.y);
    const bool needs_slots = p.in_at != MOE_AT_ROW || p.scale.data;

    LongChunkSum<R> sum;
    for (int64_t first = rows.begin; first < rows.end; first += batch) {
        const int count = int(lesser<int64_t>(batch, rows.end - first));
        int slots[lookups] = {};
        R scales[lookups];
        const auto row_of = [&](int i) {
            return int(first) + lesser(i * threads + int(threadIdx.x), count - 1);
        };
#pragma unroll
        for (int i = 0; i < lookups && needs_slots; i++)
            slots[i] = p.map.slot_of(row_of(i));
#pragma unroll
        for (int i = 0; i < lookups; i++)
            scales[i] = p.scale.load_slot(slots[i], R(1));
        __syncthreads();
#pragma unroll
        for (int i = 0; i < lookups; i++) {
            const int at = i * threads + threadIdx.x;
            places[at] = p.map.place(p.in_at, row_of(i), slots[i]);
            weights[at] = at < count ? scales[i] : 0;
        }
        __syncthreads();
#pragma unroll 1
        for (int base = level; base < count && column < p.width; base += in_flight * sum_depth) {
            StoredChunk<T> loaded[in_flight] = {};
#pragma unroll
            for (int i = 0; i < in_flight; i++) {
                if (base + i * sum_depth < count)
                    loaded[i] = fetch_chunk<Packed>(p.in[places[base + i * sum_depth]] + column,
                                                    p.width - column);
            }
#pragma unroll
            for (int i = 0; i < in_flight; i++)
                sum.run.add(loaded[i].widened(), weights[base + i * sum_depth]);
        }
        sum.carry();
    }
#pragma unroll
    for (int i = 0; i < chunk_size; i++)
        parts[level][within + i] = sum.total[i];
    __syncthreads();

    const int own = first_column + threadIdx.x;
    if (threadIdx.x >= sum_columns || own >= p.width)
        return;
    const int64_t line = int64_t(blockIdx.y) * p.map.experts + expert;
    R total = 0;
    for (int i = 0; i < sum_depth; i++)
        total += parts[i][threadIdx.x];
    p.out.store(line, own, p.accumulate ? p.out.template load<R>(line, own) + total : total);
}

int64_t blocks_of(const moe_column_sum_desc &desc)
{
    return desc.out.shape[0] * ceil_div(desc.out.shape[1], sum_columns);
}

int splits_of(const Device &device, const moe_column_sum_desc &desc)
{
    return count_splits(desc.map, blocks_of(desc), 4 * device.multiprocessors);
}

} // namespace

moe_status row_dot(moe_launch *launch, const moe_row_dot_desc &desc)
{
    const bool alike = desc.right.dtype == desc.left.dtype && in_whole_chunks(desc.left) &&
                       in_whole_chunks(desc.right);
    return with_type(desc.left.dtype, [&](auto type) {
        using T = decltype(type);
        const DotParams<T> params = {
            desc.map,   desc.left_at, desc.right_at, desc.left,
            desc.right, desc.addend,  desc.out,      int(desc.left.shape[1])};
        return enqueue(launch, alike ? row_dot_kernel<T, true> : row_dot_kernel<T, false>,
                       grid_of_warps(device_of(launch), desc.map.rows, threads), params);
    });
}

int64_t column_sum_scratch(const Device &device, const moe_column_sum_desc &desc)
{
    const int splits = splits_of(device, desc);
    const int64_t elements = desc.out.shape[0] * desc.out.shape[1];
    return splits > 1 ? splits * elements * size_of(real_of(desc.in.dtype)) : 0;
}

moe_status column_sum(moe_launch *launch, const moe_column_sum_desc &desc)
{
    const int splits = splits_of(device_of(launch), desc);
    const int64_t experts = desc.out.shape[0], width = desc.out.shape[1];
    moe_tensor parts =
        moe_tensor_2d(launch->scratch.memory, real_of(desc.in.dtype), splits * experts, width);
    parts.offset = launch->scratch.offset;
    const moe_status status = with_type(desc.in.dtype, [&](auto type) {
        using T = decltype(type);
        const SumParams<T> params = {desc.map,
                                     desc.in_at,
                                     desc.in,
                                     desc.scale,
                                     splits > 1 ? parts : desc.out,
                                     int(width),
                                     splits == 1 && desc.accumulate};
        return enqueue(launch,
                       in_whole_chunks(desc.in) ? column_sum_kernel<T, true>
                                                : column_sum_kernel<T, false>,
                       {blocks_of(desc), threads, 0, splits}, params);
    });
    if (status != MOE_OK || splits == 1)
        return status;
    moe_tensor out = moe_tensor_3d(desc.out.memory, desc.out.dtype, experts, 1, width);
    out.offset = desc.out.offset;
    out.stride[0] = desc.out.stride[0];
    out.stride[2] = desc.out.stride[1];
    return add_splits(launch, scratch_of(launch), splits, desc.in.dtype, out, desc.accumulate);
}

} // namespace moe
