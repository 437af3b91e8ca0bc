/* Routing: a warp chooses one token's experts, lists them in shared memory, and weighs them.
 *
 * The common case, ranking by the logits alone, has kernels of its own. A bias or groups make each
 * key a computed score, and those take the general kernel. */
#include "backends/gpu/operands.h"
#include "backends/gpu/ranking.h"
#include "backends/gpu/scores.h"
#include "backends/gpu/slots.h"

namespace moe
{
namespace
{

constexpr int threads = 128;

template <typename T>
struct Params {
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
};

/* The ways to choose. Each is called by every warp of the block, with null logits if it has no live
 * token. PerLane is how many logits a lane holds in registers, or 0 for any number of experts. */
template <int PerLane>
struct ByLogits {
    template <typename T>
    __device__ static void choose(const Params<T> &p, int64_t, const T *logits, int *chosen)
    {
        using K = Key<Real<T>>;
        const auto key = [&](int expert) { return key_of(widen(logits[expert])); };
        const auto take = [&](int j, const Ranked<K> &winner) {
            if (lane_index() == 0)
                chosen[j] = int(winner.id);
        };
        if (!logits || p.given_ids.data)
            return;
        if constexpr (PerLane > 0)
            rank_in_registers<K, PerLane>(p.experts, p.top_k, key, take);
        else
            rank_in_memory<K>(p.experts, p.top_k, key, take);
    }
};

struct ByScores {
    template <typename T>
    __device__ static void choose(const Params<T> &p, int64_t token, const T *logits, int *chosen)
    {
        using R = Real<T>;
        using K = Key<R>;
        Scores<R> scores = {p.score};
        if (logits && p.score == MOE_SCORE_SOFTMAX)
            scores.normalize(logits, p.experts);
        const auto biased = [&](int expert) {
            return key_of(scores(widen(logits[expert])) + (p.bias ? R(p.bias[expert]) : R(0)));
        };

        const int size = p.experts / p.groups;
        K *group_keys = p.groups > 1 && logits ? p.group_keys + token * p.groups : nullptr;
        for (int group = 0; group_keys && group < p.groups; group++) {
            Ranked<K> first = {0, 0};
            K second = 0;
            for (int i = lane_index(); i < size; i += warp) {
                const K key = biased(group * size + i);
                second = greater(second, lesser(key, first.key));
                first.offer(key, i);
            }
            const Ranked<K> best = first.best_of_warp();
            second = warp_max(first.id == best.id && first.key ? second : first.key);
            if (lane_index() == 0)
                group_keys[group] =
                    p.top_two ? key_of(value_of<R>(best.key) + value_of<R>(second)) : best.key;
        }
        __syncthreads();
        if (!logits)
            return;

        Ranked<K> last_kept = {0, 0};
        if (group_keys)
            rank_in_memory<K>(
                p.groups, p.keep_groups, [&](int group) { return group_keys[group]; },
                [&](int, const Ranked<K> &winner) { last_kept = winner; });
        rank_in_memory<K>(
            p.experts, p.top_k,
            [&](int expert) {
                const uint32_t group = uint32_t(expert / size);
                if (group_keys && last_kept.before({group_keys[group], group}))
                    return K(0);
                return p.bias ? biased(expert) : key_of(widen(logits[expert]));
            },
            [&](int j, const Ranked<K> &winner) {
                if (lane_index() == 0)
                    chosen[j] = int(winner.id);
            });
    }
};

template <typename T, typename Choice>
__global__ void __launch_bounds__(threads) route_kernel(const Params<T> p)
{
    using R = Real<T>;
    const int64_t token = warp_in_grid();
    int *chosen = reinterpret_cast<int *>(port::shared_memory()) + warp_in_block() * p.top_k;
    port::enter_kernel();
    const T *logits = token < p.tokens.live() ? p.logits[token] : nullptr;
    Choice::choose(p, token, logits, chosen);
    __syncthreads();
    if (token >= p.tokens.allocated)
        return;

    const auto id_of = [&](int j) {
        if (!logits)
            return -1;
        if (p.given_ids.data)
            return int(p.given_ids.load_below(p.given_ids.at(token, j), p.experts));
        return chosen[j];
    };
    Scores<R> scores = {p.score};
    if (p.renormalized)
        scores.normalize(logits, p.top_k, id_of);
    else if (logits && p.score == MOE_SCORE_SOFTMAX)
        scores.normalize(logits, p.experts);
    for (int j = lane_index(); j < p.top_k; j += warp) {
        const int id = id_of(j);
        int position = j;
        if (p.by_id && logits) {
            position = 0;
            for (int other = 0; other < p.top_k; other++)
                position += chosen[other] < id;
        }
        p.ids.store(p.ids.at(token, position), id);
        p.weights.store(token, position, id < 0 ? 0 : scores(widen(logits[id])) * p.scale);
    }
}

template <typename T>
moe_status run(moe_launch *launch, const moe_route_desc &desc)
{
    const Device &device = device_of(launch);
    const bool given = present(desc.given_ids);
    const Params<T> params = {{desc.live_tokens, desc.logits.shape[0]},
                              desc.logits,
                              data_of<float>(desc.bias),
                              desc.given_ids,
                              desc.ids,
                              desc.weights,
                              scratch_of<Key<Real<T>>>(launch),
                              Real<T>(desc.scale),
                              int(desc.logits.shape[1]),
                              int(desc.ids.shape[1]),
                              desc.groups,
                              desc.keep_groups,
                              desc.score,
                              desc.weighting == MOE_WEIGHTS_RENORMALIZED,
                              desc.order == MOE_ORDER_ID && !given,
                              desc.group_score == MOE_GROUP_TOP2};
    Grid grid = grid_of_warps(device, desc.logits.shape[0], threads);
    grid.shared_bytes = given ? 0 : threads / device.warp * params.top_k * int(sizeof(int));
    const bool scored = !given && (present(desc.bias) || desc.groups > 1);
    return enqueue(launch,
                   scored                              ? route_kernel<T, ByScores>
                   : params.experts <= 4 * device.warp ? route_kernel<T, ByLogits<4>>
                   : params.experts <= 8 * device.warp ? route_kernel<T, ByLogits<8>>
                                                       : route_kernel<T, ByLogits<0>>,
                   grid, params);
}

} // namespace

int64_t route_scratch(const moe_route_desc &desc)
{
    const int64_t keys = desc.groups > 1 ? desc.logits.shape[0] * desc.groups : 0;
    return keys * size_of(real_of(desc.logits.dtype));
}

moe_status route(moe_launch *launch, const moe_route_desc &desc)
{
    return with_type(desc.logits.dtype,
                     [&](auto type) { return run<decltype(type)>(launch, desc); });
}

} // namespace moe
