/* One token's scores and routing weights, worked out by a warp. */
#ifndef MOE_GPU_ROUTING_SCORES_H
#define MOE_GPU_ROUTING_SCORES_H

#include "backends/gpu/support/maths.h"
#include "backends/gpu/support/warp.h"

namespace moe
{

/* A score is term(z) / total. The two are kept apart so that softmax, which has its total over all
 * experts or over the chosen, and the renormalised scores are one case. */
template <typename R>
struct Scores {
    moe_score score;
    R largest = 0; /* softmax only */
    R total = 1;

    __device__ R term(R z, R *slope) const
    {
        if (score != MOE_SCORE_SOFTMAX)
            return moe_score_value(score, z, slope);
        return *slope = exp(z - largest);
    }

    __device__ R operator()(R z) const
    {
        R slope;
        return term(z, &slope) / total;
    }

    __device__ R total_of(R sum_of_terms) const
    {
        return sum_of_terms + (score == MOE_SCORE_SOFTMAX ? R(0) : R(MOE_SCORE_EPSILON));
    }

    /* Makes the scores of the experts id_of(0..count) sum to 1. A negative id is absent. */
    template <typename T, typename IdOf>
    __device__ void normalize(const T *logits, int count, IdOf id_of)
    {
        if (score == MOE_SCORE_SOFTMAX) {
            Key<R> best = 0;
#pragma unroll 4
            for (int j = lane_index(); j < count; j += warp) {
                const int id = id_of(j);
                if (id >= 0)
                    best = greater(best, key_of(widen(logits[id])));
            }
            largest = value_of<R>(warp_max(best));
        }
        R sum = 0;
        for (int j = lane_index(); j < count; j += warp) {
            const int id = id_of(j);
            R slope;
            if (id >= 0)
                sum += term(widen(logits[id]), &slope);
        }
        total = total_of(warp_sum(sum));
    }

    template <typename T>
    __device__ void normalize(const T *logits, int experts)
    {
        normalize(logits, experts, [](int expert) { return expert; });
    }
};

} // namespace moe
#endif
