/* The tables of moe/compat.h. A block scans the experts' tile counts, a thread to an expert. Writes
 * are bounded by the tables' lengths, because a caller's own offsets may not ascend. */
#include "backends/gpu/slots.h"
#include "backends/gpu/support/row_map.h"
#include "backends/gpu/support/warp.h"

namespace moe
{
namespace
{

constexpr int threads = 512;

struct TilesParams {
    RowMap map;
    int shift; /* of the first block size */
    int64_t length;
    int32_t *token_offs_pad, *block_pid_map;
};

/* Blocks with one x make the same scan, for one block size, and share out the tiles. */
__global__ void __launch_bounds__(threads) tiles_kernel(const TilesParams p)
{
    const int shift = lesser(p.shift + int(blockIdx.x), 31);
    int32_t *starts = p.token_offs_pad + int64_t(blockIdx.x) * (p.map.experts + 1);
    int32_t *owners = p.block_pid_map + blockIdx.x * p.length;
    const uint32_t own = blockIdx.y * threads + threadIdx.x, all = gridDim.y * threads;
    __shared__ uint32_t firsts[threads];
    port::enter_kernel();
    uint32_t total = 0;
    for (int first = 0; first < p.map.experts; first += threads) {
        const int expert = first + threadIdx.x;
        const uint32_t rows = expert < p.map.experts ? p.map.rows_of(expert).size() : 0;
        const uint32_t count = (rows + (1u << shift) - 1) >> shift;
        uint32_t here;
        firsts[threadIdx.x] = block_scan<threads>(count, &here);
        if (expert < p.map.experts && blockIdx.y == 0)
            starts[expert] = int32_t(total + firsts[threadIdx.x]);
        __syncthreads();
        for (int64_t tile = own; tile < here && total + tile < p.length; tile += all) {
            uint32_t owner = 0;
#pragma unroll
            for (int step = threads / 2; step > 0; step /= 2)
                owner += firsts[owner + step] <= uint32_t(tile) ? step : 0;
            owners[total + tile] =
                int32_t((uint32_t(tile) - firsts[owner]) << 16 | (first + owner));
        }
        total += here;
    }
    if (own == 0)
        starts[p.map.experts] = int32_t(total);
    for (int64_t i = int64_t(total) + own; i < p.length; i += all)
        owners[i] = -1;
}

struct BlocksParams {
    RowMap map;
    int64_t block, length, blocks;
    int32_t *sorted_token_ids, *expert_ids, *padded_length;
};

/* Every block makes the same scan, and copies the rows of its own share of the experts. */
__global__ void __launch_bounds__(threads) blocks_kernel(const BlocksParams p)
{
    __shared__ int64_t starts[threads];
    port::enter_kernel();
    int64_t total = 0;
    for (int first = 0; first < p.map.experts; first += threads) {
        const int size = lesser(threads, p.map.experts - first);
        const int64_t own = int(threadIdx.x) < size ? p.map.rows_of(first + threadIdx.x).size() : 0;
        int64_t here;
        starts[threadIdx.x] = total + block_scan<threads>(ceil_div(own, p.block), &here);
        total += here;
        __syncthreads();
        for (int e = blockIdx.x; e < size; e += gridDim.x) {
            const Span rows = p.map.rows_of(first + e);
            const int64_t count = ceil_div(int64_t(rows.size()), p.block), at = starts[e] * p.block;
            for (int64_t i = threadIdx.x; i < count * p.block && at + i < p.length; i += threads)
                p.sorted_token_ids[at + i] =
                    i < rows.size() ? p.map.slot_of(rows.begin + int(i)) : p.map.rows;
            for (int64_t i = threadIdx.x; i < count && starts[e] + i < p.blocks; i += threads)
                p.expert_ids[starts[e] + i] = first + e;
        }
    }
    const int64_t in_grid = int64_t(blockIdx.x) * threads + threadIdx.x;
    for (int64_t i = total * p.block + in_grid; i < p.length; i += gridDim.x * threads)
        p.sorted_token_ids[i] = p.map.rows;
    for (int64_t i = total + in_grid; i < p.blocks; i += gridDim.x * threads)
        p.expert_ids[i] = -1;
    if (in_grid == 0)
        *p.padded_length = int32_t(total * p.block);
}

} // namespace

moe_status tiles(moe_launch *launch, const moe_tiles_desc &desc)
{
    const TilesParams params = {desc.map, __builtin_ctzll(uint64_t(desc.block)),
                                desc.block_pid_map.shape[1], data_of<int32_t>(desc.token_offs_pad),
                                data_of<int32_t>(desc.block_pid_map)};
    const int sharers = int(clamp<int64_t>(ceil_div(params.length, threads), 1, 24));
    return enqueue(launch, tiles_kernel, {desc.token_offs_pad.shape[0], threads, 0, sharers},
                   params);
}

moe_status blocks(moe_launch *launch, const moe_blocks_desc &desc)
{
    const BlocksParams params = {desc.map,
                                 desc.block,
                                 desc.sorted_token_ids.shape[0],
                                 desc.expert_ids.shape[0],
                                 data_of<int32_t>(desc.sorted_token_ids),
                                 data_of<int32_t>(desc.expert_ids),
                                 data_of<int32_t>(desc.num_tokens_post_padded)};
    const int sharers = lesser(desc.map.experts, device_of(launch).multiprocessors);
    return enqueue(launch, blocks_kernel, {sharers, threads}, params);
}

} // namespace moe
