/* The tables of moe/compat.h. A block scans the experts' tile counts, a thread to an expert. Writes
 * are bounded by the tables' lengths, because a caller's own offsets may not ascend. */
#include "backends/gpu/row_map.h"
#include "backends/gpu/slots.h"
#include "backends/gpu/warp.h"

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

/* A block makes both tables for one block size. */
__global__ void __launch_bounds__(threads) tiles_kernel(const TilesParams p)
{
    const int shift = lesser(p.shift + int(blockIdx.x), 31);
    int32_t *starts = p.token_offs_pad + int64_t(blockIdx.x) * (p.map.experts + 1);
    int32_t *owners = p.block_pid_map + blockIdx.x * p.length;
    port::enter_kernel();
    uint32_t total = 0;
    for (int first = 0; first < p.map.experts; first += threads) {
        const int expert = first + threadIdx.x;
        const uint32_t rows = expert < p.map.experts ? p.map.rows_of(expert).size() : 0;
        const uint32_t count = (rows + (1u << shift) - 1) >> shift;
        uint32_t here;
        const uint32_t start = total + block_scan<threads>(count, &here);
        total += here;
        if (expert < p.map.experts)
            starts[expert] = int32_t(start);
        for (uint32_t tile = 0; tile < count && int64_t(start) + tile < p.length; tile++)
            owners[int64_t(start) + tile] = int32_t(tile << 16 | uint32_t(expert));
    }
    if (threadIdx.x == 0)
        starts[p.map.experts] = int32_t(total);
    for (int64_t i = int64_t(total) + threadIdx.x; i < p.length; i += threads)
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
    return enqueue(launch, tiles_kernel, {desc.token_offs_pad.shape[0], threads}, params);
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
