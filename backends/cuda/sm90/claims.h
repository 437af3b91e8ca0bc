/* Clusters claim turns as they become free, from a counter. So if another stream's kernel holds
 * some multiprocessors, the clusters that start late find nothing left to do. Which cluster takes a
 * turn does not change its bits. */
#ifndef MOE_SM90_CLAIMS_H
#define MOE_SM90_CLAIMS_H

#include "backends/cuda/sm90/pipeline.h"
#include "backends/gpu/support/launch.h"

namespace moe::sm90
{

/* The counter is the start of a launch's scratch. */
constexpr int64_t counter_bytes = MOE_BUFFER_ALIGNMENT;

/* Gives the grid for at most `turns`, and zeroes the counter. If there is a cluster for every turn,
 * the counter is null. */
moe_status prepare_claims(moe_launch *launch, int64_t turns, Grid *grid, uint32_t **counter);

/* Every loading warp has one, and calls `request` and `take` by turns. The cluster's first two
 * lanes ask, and tell one block each. */
struct Claims {
    uint32_t *const counter;
    uint32_t taken = 0;
    uint32_t coming = 0;

    __device__ static bool asks()
    {
        return threadIdx.x < cluster_size && blockIdx.x % cluster_size == 0;
    }

    __device__ void request()
    {
        if (counter && asks() && threadIdx.x == 0)
            coming = atomicAdd(counter, 1);
    }

    __device__ int take()
    {
        if (!counter)
            return blockIdx.x / cluster_size + taken++ * (gridDim.x / cluster_size);
        Shared &shared = shared_state();
        const uint32_t turn = shared_address(shared.turns + taken % claim_slots);
        const uint32_t barrier = shared_address(shared.claimed + taken % claim_slots);
        const uint32_t word = uniform(coming);
        if (asks())
            send_word(address_in_block(turn, threadIdx.x), word,
                      address_in_block(barrier, threadIdx.x));
        barrier_wait(barrier, taken++ / claim_slots % 2);
        return uniform(load_shared<4>(turn));
    }
};

} // namespace moe::sm90
#endif
