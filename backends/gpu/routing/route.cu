/* Routing in general: a warp chooses one token's experts, lists them in shared memory, and weighs
 * them. top_k.cu has the kernels for the usual cases. */
#include "backends/gpu/routing/ranking.h"
#include "backends/gpu/routing/routing.h"
#include "backends/gpu/routing/scores.h"
#include "backends/gpu/slots.h"

namespace moe
{
namespace
{

constexpr int threads = 128;

/* The ways to choose. Each is called by every warp of the block, with null logits if it has no live
 * token. */
struct ByLogits {
    template <typename T>
    __device__ static void choose(const Routing<T> &p, int64_t, const T *logits, int *chosen)
    {
        using K = Key<Real<T>>;
        const auto key = [&](int expert) { return key_of(widen(logits[expert])); };
        const auto take = [&](int j, const Ranked<K> &winner) {
            if (lane_index() == 0)
                chosen[j] = int(winner.id);
        };
        if (logits && !p.given_ids.data)
            take_in_order<K>(p.experts, p.top_k, key, take);
    }
};

struct ByScores {
    template <typename T>
    __device__ static void choose(const Routing<T> &p, int64_t token, const T *logits, int *chosen)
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
            take_in_order<K>(
                p.groups, p.keep_groups, [&](int group) { return group_keys[group]; },
                [&](int, const Ranked<K> &winner) { last_kept = winner; });
        take_in_order<K>(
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
__global__ void __launch_bounds__(threads) route_kernel(const Routing<T> p)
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
    const Routing<T> params(launch, desc);
    Grid grid = grid_of_warps(device, desc.logits.shape[0], threads);
    grid.shared_bytes = given ? 0 : threads / device.warp * params.top_k * int(sizeof(int));
    const bool scored = !given && (present(desc.bias) || desc.groups > 1);
    return enqueue(launch, scored ? route_kernel<T, ByScores> : route_kernel<T, ByLogits>, grid,
                   params);
}

} // namespace

int64_t route_scratch(const moe_route_desc &desc)
{
    const int64_t keys = desc.groups > 1 ? desc.logits.shape[0] * desc.groups : 0;
    return keys * size_of(real_of(desc.logits.dtype));
}

moe_status route(moe_launch *launch, const moe_route_desc &desc)
{
    if (top_k_accepts(device_of(launch), desc))
        return top_k(launch, desc);
    return with_type(desc.logits.dtype,
                     [&](auto type) { return run<decltype(type)>(launch, desc); });
}

} // namespace moe
