/* Routing by the logits alone, when they fit registers and the choices fit a warp. A token has a
 * team of lanes, and the team's lane j ends up with the j-th choice.
 *
 * For a few choices among few experts, a lane holds one chunk of keys, narrow tokens share a warp,
 * and there is a round for each choice. The low bits of each key give way to its id, which makes
 * keys distinct and a round one maximum. A 16-bit logit loses nothing by that. An fp32 one may, so
 * where two winners agree in the bits that are left, the warp chooses again with whole keys.
 *
 * Otherwise the team is a warp. No choice is below the k-th largest of the lanes' maxima, so it
 * sifts out the few logits that reach that, and sorts them. */
#include "backends/gpu/routing/routing.h"
#include "backends/gpu/routing/scores.h"
#include "backends/gpu/support/chunk.h"

namespace moe
{
namespace
{

constexpr int threads = 128;
constexpr int most_chunks = 8;
constexpr int most_rounds = 10;

template <typename T>
struct Params : Routing<T> {
    int lane_bits;    /* a team has 2 to this power */
    uint32_t id_mask; /* the low bits that hold any id */
};

template <typename T>
struct Team {
    static constexpr int own = chunk_size;
    const Params<T> &p;
    int64_t token;
    const T *logits;
    int experts; /* 0 if the team has no live token */
    int lanes, lane;

    __device__ Team(const Params<T> &params, int lane_bits)
        : p(params), token((int64_t(blockIdx.x) * threads + threadIdx.x) >> lane_bits),
          logits(p.logits[token]), experts(token < p.tokens.live() ? p.experts : 0),
          lanes(1 << lane_bits), lane(threadIdx.x & (lanes - 1))
    {
    }

    __device__ int id(int i) const
    {
        return (i / chunk_size * lanes + lane) * chunk_size + i % chunk_size;
    }

    __device__ void load_keys(uint32_t *keys) const
    {
        const Chunk<float> chunk = load_chunk(logits + id(0), experts - id(0));
#pragma unroll
        for (int i = 0; i < own; i++)
            keys[i] = key_of(chunk[i]);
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

    /* Bit i is set if id(i) may be chosen. NaN raises no maximum, and passes the sieve. */
    template <int Chunks>
    __device__ uint64_t sift() const
    {
        StoredChunk<T> stored[Chunks];
#pragma unroll
        for (int c = 0; c < Chunks; c++)
            stored[c] = fetch_chunk(logits + id(c * chunk_size), experts - id(c * chunk_size));
        float largest = -INFINITY;
#pragma unroll
        for (int c = 0; c < Chunks; c++) {
            const Chunk<float> z = stored[c].widened();
            const float most = fmaxf(fmaxf(fmaxf(z[0], z[1]), fmaxf(z[2], z[3])),
                                     fmaxf(fmaxf(z[4], z[5]), fmaxf(z[6], z[7])));
            if (experts - id(c * chunk_size) >= chunk_size) /* a part chunk is padded with zeros */
                largest = fmaxf(largest, most);
        }
        const float least = port::shuffle(warp_sort(largest), p.top_k - 1);
        uint64_t passed = 0;
#pragma unroll
        for (int c = 0; c < Chunks; c++) {
            const Chunk<float> z = stored[c].widened();
            uint32_t bits = 0;
#pragma unroll
            for (int i = 0; i < chunk_size; i++)
                bits |= z[i] < least ? 0 : 1 << i;
            bits &= (1 << clamp(experts - id(c * chunk_size), 0, chunk_size)) - 1;
            passed |= uint64_t(bits) << c * chunk_size;
        }
        return passed;
    }

    /* `list` has room for all of the warp's experts. */
    __device__ int choose_among(uint64_t passed, uint16_t *list) const
    {
        int count, at = warp_scan(int(__popcll(passed)), &count);
        for (; passed; passed &= passed - 1)
            list[at++] = uint16_t(id(__popcll((passed - 1) & ~passed)));
        __syncthreads();
        uint64_t best = 0;
        for (int first = 0; first < count; first += warp) {
            const uint32_t expert = list[lesser(first + lane, count - 1)];
            const uint64_t key = uint64_t(key_of(widen(logits[expert]))) << 32 | ~expert;
            const uint64_t next = warp_sort(first + lane < count ? key : 0);
            best =
                first ? merge_lanes(greater(best, port::shuffle_xor(next, warp - 1)), warp) : next;
        }
        return int(~uint32_t(best));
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

    __device__ void finish(int choice) const
    {
        const bool live = experts > 0, has_choice = live && lane < p.top_k;
        const float weight = weigh(has_choice ? widen(logits[choice]) : 0, has_choice);
        int position = 0;
        for (int j = 0; j < (p.by_id ? p.top_k : 0); j++)
            position += port::shuffle(choice, lane_index() - lane + j) < choice;
        position = p.by_id && live ? position : lane;
        if (token < p.tokens.allocated && lane < p.top_k) {
            p.ids.store(p.ids.at(token, position), live ? choice : -1);
            p.weights.store(token, position, live ? weight * p.scale : 0);
        }
    }
};

template <typename T>
__global__ void __launch_bounds__(threads) rounds_kernel(const Params<T> p)
{
    port::enter_kernel();
    const Team<T> team(p, p.lane_bits);
    bool doubtful;
    int choice = team.choose_quickly(&doubtful);
    if (sizeof(T) > 2 && port::ballot(doubtful))
        choice = team.choose_exactly();
    team.finish(choice);
}

template <typename T, int Chunks>
__global__ void __launch_bounds__(threads) sieve_kernel(const Params<T> p)
{
    __shared__ uint16_t lists[threads / warp][Chunks * chunk_size * warp];
    port::enter_kernel();
    const Team<T> team(p, warp == 32 ? 5 : 6);
    team.finish(team.choose_among(team.template sift<Chunks>(), lists[warp_in_block()]));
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
    const bool in_rounds = chunks <= width && desc.ids.shape[1] <= most_rounds;
    const int lane_bits = bits_for(in_rounds ? greater(chunks, desc.ids.shape[1]) : width);
    const Params<T> params = {{launch, desc}, lane_bits, (1u << bits_for(experts)) - 1};
    return enqueue(launch,
                   in_rounds             ? rounds_kernel<T>
                   : chunks <= 2 * width ? sieve_kernel<T, 2>
                                         : sieve_kernel<T, most_chunks>,
                   {ceil_div(desc.logits.shape[0] << lane_bits, threads), threads}, params);
}

} // namespace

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
