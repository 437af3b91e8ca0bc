/* What the two sets of routing kernels share. */
#ifndef MOE_GPU_ROUTING_ROUTING_H
#define MOE_GPU_ROUTING_ROUTING_H

#include "backends/gpu/support/launch.h"
#include "backends/gpu/support/maths.h"
#include "backends/gpu/support/operands.h"

namespace moe
{

template <typename T>
struct Routing {
    Tokens tokens;
    Vectors<T> logits;
    const float *bias;
    Integers given_ids, ids;
    Floats weights;
    Key<Real<T>> *group_keys; /* [T][groups] */
    Real<T> scale;
    int experts, top_k, groups, keep_groups;
    moe_score score;
    bool renormalized, by_id, top_two;

    Routing(const moe_launch *launch, const moe_route_desc &desc)
        : tokens(desc.live_tokens, desc.logits.shape[0]), logits(desc.logits),
          bias(data_of<float>(desc.bias)), given_ids(desc.given_ids), ids(desc.ids),
          weights(desc.weights), group_keys(scratch_of<Key<Real<T>>>(launch)),
          scale(Real<T>(desc.scale)), experts(int(desc.logits.shape[1])),
          top_k(int(desc.ids.shape[1])), groups(desc.groups), keep_groups(desc.keep_groups),
          score(desc.score), renormalized(desc.weighting == MOE_WEIGHTS_RENORMALIZED),
          by_id(desc.order == MOE_ORDER_ID && !present(desc.given_ids)),
          top_two(desc.group_score == MOE_GROUP_TOP2)
    {
    }
};

bool top_k_accepts(const Device &device, const moe_route_desc &desc);
moe_status top_k(moe_launch *launch, const moe_route_desc &desc);

} // namespace moe
#endif
