#include "backends/cuda/sm90/claims.h"

namespace moe::sm90
{
namespace
{

/* It lets the GEMM take up its places at once, as that waits for this kernel, and so for the one
 * before. A memset would cost that overlap. */
__global__ void zero_counter(uint32_t *counter)
{
    let_next_kernel_start();
    port::enter_kernel();
    *counter = 0;
}

} // namespace

moe_status prepare_claims(moe_launch *launch, int64_t turns, Grid *grid, uint32_t **counter)
{
    const int64_t clusters = lesser<int64_t>(turns, persistent_clusters(launch, cluster_size));
    *grid = {clusters * cluster_size, block_threads, sizeof(Shared), 1, cluster_size};
    *counter = turns > clusters ? scratch_of<uint32_t>(launch) : nullptr;
    return *counter ? enqueue(launch, zero_counter, {1, 32}, *counter) : MOE_OK;
}

} // namespace moe::sm90
