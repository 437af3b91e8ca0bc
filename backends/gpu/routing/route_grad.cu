/* Routing's backward: a warp writes one token's d_logits, a lane to an expert. Each slot's part is
 * handed to its expert's lane in slot order, since given ids may name an expert twice. */
#include "backends/gpu/routing/scores.h"
#include "backends/gpu/slots.h"
#include "backends/gpu/support/operands.h"

namespace moe
{
namespace
{

constexpr int threads = 128;

template <typename T>
struct Params {
    Tokens tokens;
    Vectors<T> logits;
    Integers ids;
    Floats d_weights, addend, d_logits;
    Real<T> scale;
    int experts;
    moe_score score;
    bool renormalized;
};

template <typename T>
__global__ void __launch_bounds__(threads) route_grad_kernel(const Params<T> p)
{
    using R = Real<T>;
    port::enter_kernel();
    const int64_t token = warp_in_grid();
    if (token >= p.tokens.allocated)
        return;
    if (token >= p.tokens.live()) {
        for (int expert = lane_index(); expert < p.experts; expert += warp)
            p.d_logits.store(token, expert, R(0));
        return;
    }

    const T *logits = p.logits[token];
    const int top_k = p.ids.columns;
    const auto id_of = [&](int j) {
        return j < top_k ? int(p.ids.load_below(p.ids.at(token, j), p.experts)) : -1;
    };
    const auto gradient_of = [&](int j) {
        return p.d_weights.template load<R>(token, j) * p.scale;
    };
    const bool over_all = !p.renormalized && p.score == MOE_SCORE_SOFTMAX;
    Scores<R> scores = {p.score};
    if (p.renormalized)
        scores.normalize(logits, top_k, id_of);
    else if (over_all)
        scores.normalize(logits, p.experts);

    R mean = 0; /* of the weights' gradient, under the weights */
    for (int j = lane_index(); j < top_k; j += warp) {
        const int id = id_of(j);
        if (id >= 0)
            mean += scores(widen(logits[id])) * gradient_of(j);
    }
    mean = warp_sum(mean);

    const auto part_of = [&](int j, int id) {
        if (id < 0)
            return R(0);
        R slope;
        scores.term(widen(logits[id]), &slope);
        return slope / scores.total * (gradient_of(j) - (p.renormalized ? mean : 0));
    };
    const int first_id = id_of(lane_index());
    const R first_part = part_of(lane_index(), first_id);
    for (int base = 0; base < p.experts; base += warp) {
        const int expert = base + lane_index();
        R sum = 0;
        for (int j = lane_index(); j - lane_index() < top_k; j += warp) {
            const int id = j < warp ? first_id : id_of(j);
            LaneMask here = port::ballot(id >= base && id < base + warp);
            const R part = j < warp ? first_part : here ? part_of(j, id) : 0;
            for (; here; here &= here - 1) {
                const R handed = port::shuffle(part, first_lane(here));
                if (port::shuffle(id, first_lane(here)) == expert)
                    sum += handed;
            }
        }
        if (expert >= p.experts)
            break;
        if (over_all && mean != 0)
            sum -= scores(widen(logits[expert])) * mean;
        if (p.addend.data)
            sum += p.addend.template load<R>(token, expert);
        p.d_logits.store(token, expert, sum);
    }
}

} // namespace

moe_status route_grad(moe_launch *launch, const moe_route_desc &desc)
{
    return with_type(desc.logits.dtype, [&](auto type) {
        using T = decltype(type);
        const Params<T> params = {{desc.live_tokens, desc.logits.shape[0]},
                                  desc.logits,
                                  desc.ids,
                                  desc.d_weights,
                                  desc.addend,
                                  desc.d_logits,
                                  Real<T>(desc.scale),
                                  int(desc.logits.shape[1]),
                                  desc.score,
                                  desc.weighting == MOE_WEIGHTS_RENORMALIZED};
        return enqueue(launch, route_grad_kernel<T>,
                       grid_of_warps(device_of(launch), desc.logits.shape[0], threads), params);
    });
}

} // namespace moe
