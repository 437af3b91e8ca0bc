/* Taking candidates in rank order, with a warp. Candidate c has the unsigned key key_of(c), larger
 * first with ties to the lower c, and key 0 if it may not be taken. Lane l looks after the
 * candidates l, l + warp and so on. */
#ifndef MOE_GPU_ROUTING_RANKING_H
#define MOE_GPU_ROUTING_RANKING_H

#include "backends/gpu/support/warp.h"

namespace moe
{

template <typename K>
struct Ranked {
    K key;
    uint32_t id;

    __device__ bool before(const Ranked &other) const
    {
        return key > other.key || (key == other.key && id < other.id);
    }

    /* Offers must come in ascending order of id. */
    __device__ void offer(K other_key, int other_id)
    {
        if (other_key > key)
            *this = {other_key, uint32_t(other_id)};
    }

    __device__ Ranked best_of_warp() const
    {
        const K best = warp_max(key);
        return {best, warp_min(key == best ? id : ~0u)};
    }
};

/* A lane keeps only its best, and when that is taken the whole warp goes through
 * that lane's candidates for its next. */
template <typename K, typename KeyOf, typename Take>
__device__ inline void take_in_order(int candidates, int wanted, KeyOf key_of, Take take)
{
    constexpr int in_flight = 8;
    Ranked<K> own = {0, 0};
    for (int first = lane_index(); first < candidates; first += in_flight * warp) {
        K keys[in_flight];
#pragma unroll
        for (int i = 0; i < in_flight; i++)
            keys[i] = key_of(lesser(first + i * warp, candidates - 1));
#pragma unroll
        for (int i = 0; i < in_flight; i++)
            own.offer(first + i * warp < candidates ? keys[i] : 0, first + i * warp);
    }
    for (int j = 0; j < wanted; j++) {
        const Ranked<K> winner = own.best_of_warp();
        take(j, winner);
        if (j + 1 == wanted)
            break;
        const int owner = winner.id % warp;
        Ranked<K> next = {0, 0};
        for (int c = owner + lane_index() * warp; c < candidates; c += warp * warp) {
            const K key = key_of(c);
            if (winner.before({key, uint32_t(c)}))
                next.offer(key, c);
        }
        next = next.best_of_warp();
        if (lane_index() == owner)
            own = next;
    }
}

} // namespace moe
#endif
