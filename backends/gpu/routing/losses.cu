/* The balance loss, the z-loss and the bias update. Both losses are sums over tokens: a warp makes
 * one token's terms, and one block then adds them up. */
#include "backends/gpu/routing/scores.h"
#include "backends/gpu/slots.h"
#include "backends/gpu/support/operands.h"

namespace moe
{
namespace
{

constexpr int threads = 256;

template <typename T>
struct Params {
    Tokens tokens;
    Vectors<T> logits;
    const int32_t *counts;
    Floats balance_loss, z_loss, d_logits;
    Real<T> *terms; /* [T][2] */
    int experts, top_k;
    moe_score score;

    __device__ Real<T> balance_factor(int live) const
    {
        return Real<T>(experts) / Real<T>(top_k) / Real<T>(live) / Real<T>(live);
    }
};

/* What a token gives to the losses that are wanted. */
template <typename T>
struct TokenTerms {
    using R = Real<T>;
    Scores<R> shares, softmax;
    R mean_count = 0; /* under the shares */
    R log_sum = 0;

    __device__ TokenTerms(const Params<T> &p, const T *logits)
        : shares{p.score}, softmax{MOE_SCORE_SOFTMAX}
    {
        if (p.balance_loss.data) {
            shares.normalize(logits, p.experts);
            for (int expert = lane_index(); expert < p.experts; expert += warp)
                mean_count += shares(widen(logits[expert])) * R(p.counts[expert]);
            mean_count = warp_sum(mean_count);
        }
        if (p.z_loss.data) {
            softmax.normalize(logits, p.experts);
            log_sum = softmax.largest + log(softmax.total);
        }
    }
};

template <typename T>
__global__ void __launch_bounds__(threads) terms_kernel(const Params<T> p)
{
    port::enter_kernel();
    const int64_t token = warp_in_grid();
    if (token >= p.tokens.live())
        return;
    const TokenTerms<T> terms(p, p.logits[token]);
    if (lane_index() == 0) {
        p.terms[2 * token] = terms.mean_count;
        p.terms[2 * token + 1] = terms.log_sum * terms.log_sum;
    }
}

/* Block 0 makes the balance loss, and block 1 the z-loss. */
template <typename T>
__global__ void __launch_bounds__(threads) total_kernel(const Params<T> p)
{
    using R = Real<T>;
    constexpr int run = MOE_RUN_TERMS * threads;
    port::enter_kernel();
    const int live = p.tokens.live();
    R sum = 0, part = 0;
    for (int64_t first = 0; first < live; first += run) {
        const int64_t end = lesser<int64_t>(first + run, live);
#pragma unroll 8
        for (int64_t token = first + threadIdx.x; token < end; token += threads)
            part += p.terms[2 * token + blockIdx.x];
        part = moe_carry(&sum, part);
    }
    sum = block_sum<threads>(sum);
    if (threadIdx.x != 0)
        return;
    if (blockIdx.x == 0 && p.balance_loss.data)
        p.balance_loss.store(0, 0, live ? sum * p.balance_factor(live) : 0);
    if (blockIdx.x == 1 && p.z_loss.data)
        p.z_loss.store(0, 0, live ? sum / R(live) : 0);
}

template <typename T>
__global__ void __launch_bounds__(threads) losses_grad_kernel(const Params<T> p)
{
    using R = Real<T>;
    port::enter_kernel();
    const int64_t token = warp_in_grid();
    const int live = p.tokens.live();
    if (token >= live) {
        for (int expert = lane_index(); token < p.tokens.allocated && expert < p.experts;
             expert += warp)
            p.d_logits.store(token, expert, R(0));
        return;
    }
    const T *logits = p.logits[token];
    const TokenTerms<T> terms(p, logits);
    for (int expert = lane_index(); expert < p.experts; expert += warp) {
        const R z = widen(logits[expert]);
        R sum = 0;
        if (p.balance_loss.data) {
            R slope;
            terms.shares.term(z, &slope);
            sum = slope / terms.shares.total * (R(p.counts[expert]) - terms.mean_count) *
                  p.balance_factor(live) * p.balance_loss.template load<R>(0, 0);
        }
        if (p.z_loss.data)
            sum += 2 * terms.log_sum * terms.softmax(z) / R(live) * p.z_loss.template load<R>(0, 0);
        p.d_logits.store(token, expert, sum);
    }
}

template <typename T>
Params<T> params_of(const moe_launch *launch, const moe_losses_desc &desc)
{
    return {{desc.live_tokens, desc.logits.shape[0]},
            desc.logits,
            data_of<int32_t>(desc.counts),
            desc.balance_loss,
            desc.z_loss,
            desc.d_logits,
            scratch_of<Real<T>>(launch),
            int(desc.logits.shape[1]),
            desc.top_k,
            desc.score};
}

struct BiasParams {
    Integers counts;
    float *bias;
    int experts;
    float rate;
};

__global__ void __launch_bounds__(threads) bias_kernel(const BiasParams p)
{
    port::enter_kernel();
    int64_t total = 0;
    for (int expert = threadIdx.x; expert < p.experts; expert += threads)
        total += p.counts.load(expert);
    total = block_sum<threads>(total);
    for (int expert = threadIdx.x; expert < p.experts; expert += threads) {
        const int64_t below_mean = total - p.counts.load(expert) * p.experts;
        if (below_mean != 0)
            p.bias[expert] += below_mean > 0 ? p.rate : -p.rate;
    }
}

} // namespace

int64_t losses_scratch(const moe_losses_desc &desc)
{
    return 2 * desc.logits.shape[0] * size_of(real_of(desc.logits.dtype));
}

moe_status losses(moe_launch *launch, const moe_losses_desc &desc)
{
    const Grid grid = grid_of_warps(device_of(launch), desc.logits.shape[0], threads);
    return with_type(desc.logits.dtype, [&](auto type) {
        using T = decltype(type);
        const Params<T> params = params_of<T>(launch, desc);
        const moe_status status = enqueue(launch, terms_kernel<T>, grid, params);
        return status != MOE_OK ? status : enqueue(launch, total_kernel<T>, {2, threads}, params);
    });
}

moe_status losses_grad(moe_launch *launch, const moe_losses_desc &desc)
{
    const Grid grid = grid_of_warps(device_of(launch), desc.logits.shape[0], threads);
    return with_type(desc.logits.dtype, [&](auto type) {
        using T = decltype(type);
        return enqueue(launch, losses_grad_kernel<T>, grid, params_of<T>(launch, desc));
    });
}

moe_status update_bias(moe_launch *launch, const moe_bias_desc &desc)
{
    const BiasParams params = {desc.counts, data_of<float>(desc.bias), int(desc.bias.shape[0]),
                               float(desc.rate)};
    return enqueue(launch, bias_kernel, {1, threads}, params);
}

} // namespace moe
