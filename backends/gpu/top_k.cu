/* Routing by the logits alone, when they fit registers and the choices fit a warp.
 *
 * A token has a team of lanes, a power of two, so narrow tokens share a warp. Each lane holds the
 * keys of a few chunks of logits, and the team's lane j ends up with the j-th choice.
 *
 * The low bits of each key give way to its id, which makes keys distinct and a round of selection
 * one maximum. A 16-bit logit loses nothing by that. An fp32 one may, so where two winners agree in
 * the bits that are left, the warp chooses again with whole keys. */
#include "backends/gpu/chunk.h"
#include "backends/gpu/routing.h"
#include "backends/gpu/scores.h"

namespace moe
{
namespace
{

constexpr int threads = 128;
constexpr int most_chunks = 8;

template <typename T>
struct Params : Routing<T> {
    int lane_bits;    /* a team has 2 to this power */
    uint32_t id_mask; /* the low bits that hold any id */
};

template <typename T, int Chunks>
struct Team {
    static constexpr int own = Chunks * chunk_size;
    const Params<T> &p;
    const T *logits;
    int experts; /* 0 if the team has no live token */
    int lanes, lane;

    __device__ int id(int i) const
    {
        return (i / chunk_size * lanes + lane) * chunk_size + i % chunk_size;
    }

    __device__ void load_keys(uint32_t *keys) const
    {
        StoredChunk<T> stored[Chunks];
#pragma unroll
        for (int c = 0; c < Chunks; c++)
            stored[c] = fetch_chunk(logits + id(c * chunk_size), experts - id(c * chunk_size));
#pragma unroll
        for (int i = 0; i < own; i++)
            keys[i] = key_of(stored[i / chunk_size].widened()[i % chunk_size]);
    }

    /* Subtracting the last winner wraps the keys below it round to the top, still in order. */
    __device__ int choose_quickly(bool *doubtful) const
    {
        constexpr bool exact = sizeof(T) == 2;
        uint32_t keys[own];
        load_keys(keys);
#pragma unroll
        for (int i = 0; i < own; i++)
            keys[i] = id(i) < experts ? (keys[i] | p.id_mask) - id(i) : 0;
        uint32_t last = 0, chosen = 0, closest = ~0u;
#pragma unroll 1
        for (int j = 0; j < p.top_k + !exact; j++) {
            uint32_t best[2] = {};
#pragma unroll
            for (int i = 0; i < own; i++)
                best[i % 2] = greater(best[i % 2], keys[i] - last);
            const uint32_t winner = last + warp_max(greater(best[0], best[1]), lanes);
            closest = lesser(closest, winner ^ last);
            chosen = j == lane ? winner : chosen;
            last = winner;
        }
        *doubtful = !exact && experts > 0 && closest <= p.id_mask;
        return int(~chosen & p.id_mask);
    }

    __device__ int choose_exactly() const
    {
        uint32_t keys[own];
        load_keys(keys);
#pragma unroll
        for (int i = 0; i < own; i++)
            keys[i] = id(i) < experts ? keys[i] : 0;
        int chosen = 0;
#pragma unroll 1
        for (int j = 0; j < p.top_k; j++) {
            uint32_t best = 0;
            int at = 0;
#pragma unroll
            for (int i = 0; i < own; i++) {
                at = keys[i] > best ? i : at;
                best = greater(best, keys[i]);
            }
            const int winner = int(warp_min(best == warp_max(best, lanes) ? id(at) : ~0u, lanes));
            at = winner == id(at) ? at : -1;
#pragma unroll
            for (int i = 0; i < own; i++)
                keys[i] = i == at ? 0 : keys[i];
            chosen = j == lane ? winner : chosen;
        }
        return chosen;
    }

    /* `z` is the logit of the lane's choice, if it has one. */
    __device__ float weigh(float z, bool has_choice) const
    {
        Scores<float> scores = {p.score, port::shuffle(z, lane_index() - lane)};
        float slope;
        const float term = scores.term(z, &slope);
        float sum = has_choice ? term : 0;
        if (!p.renormalized) {
            if (p.score != MOE_SCORE_SOFTMAX)
                return term;
            sum = 0;
#pragma unroll 4
            for (int expert = lane; expert < experts; expert += lanes)
                sum += exp(widen(logits[expert]) - scores.largest);
        }
        return term / scores.total_of(warp_sum(sum, lanes));
    }
};

template <typename T, int Chunks>
__global__ void __launch_bounds__(threads) top_k_kernel(const Params<T> p)
{
    const int64_t token = (int64_t(blockIdx.x) * threads + threadIdx.x) >> p.lane_bits;
    const int lanes = Chunks > 1 ? warp : 1 << p.lane_bits, lane = threadIdx.x & (lanes - 1);
    port::enter_kernel();
    const bool live = token < p.tokens.live(), has_choice = live && lane < p.top_k;
    const Team<T, Chunks> team = {p, p.logits[token], live ? p.experts : 0, lanes, lane};

    bool doubtful;
    int id = team.choose_quickly(&doubtful);
    if (sizeof(T) > 2 && port::ballot(doubtful))
        id = team.choose_exactly();
    const float weight = team.weigh(has_choice ? widen(team.logits[id]) : 0, has_choice);

    int position = 0;
#pragma unroll 4
    for (int j = 0; j < (p.by_id ? p.top_k : 0); j++)
        position += port::shuffle(id, lane_index() - lane + j) < id;
    position = p.by_id && live ? position : lane;
    if (token < p.tokens.allocated && lane < p.top_k) {
        p.ids.store(p.ids.at(token, position), live ? id : -1);
        p.weights.store(token, position, live ? weight * p.scale : 0);
    }
}

/* The least b with 2^b >= count. */
int bits_for(int64_t count)
{
    return count > 1 ? 64 - __builtin_clzll(uint64_t(count - 1)) : 0;
}

template <typename T>
moe_status run(moe_launch *launch, const moe_route_desc &desc)
{
    const int width = device_of(launch).warp;
    const int64_t experts = desc.logits.shape[1], chunks = ceil_div(experts, chunk_size);
    const int lane_bits = bits_for(clamp<int64_t>(chunks, desc.ids.shape[1], width));
    const Params<T> params = {{launch, desc}, lane_bits, (1u << bits_for(experts)) - 1};
    return enqueue(launch,
                   chunks <= width       ? top_k_kernel<T, 1>
                   : chunks <= 2 * width ? top_k_kernel<T, 2>
                                         : top_k_kernel<T, most_chunks>,
                   {ceil_div(desc.logits.shape[0] << lane_bits, threads), threads}, params);
}

} // namespace

/* Widened fp16 has 13 spare bits, so there is room for an id even with warps of 64. */
bool top_k_accepts(const Device &device, const moe_route_desc &desc)
{
    return desc.logits.dtype != MOE_F64 && !present(desc.given_ids) && !present(desc.bias) &&
           desc.groups == 1 && desc.ids.shape[1] <= device.warp &&
           desc.logits.shape[1] <= most_chunks * chunk_size * device.warp;
}

moe_status top_k(moe_launch *launch, const moe_route_desc &desc)
{
    if (desc.logits.dtype == MOE_F32)
        return run<float>(launch, desc);
    return with_16_bit_type(desc.logits.dtype,
                            [&](auto type) { return run<decltype(type)>(launch, desc); });
}

} // namespace moe
