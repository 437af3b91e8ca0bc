/* One token's scores over all experts, for routing and the losses. */
#ifndef MOE_CPU_KERNELS_SCORES_H
#define MOE_CPU_KERNELS_SCORES_H

#include "backends/cpu/kernels/exponential.h"

enum { MAX_EXPERTS = 65536, MAX_TOP_K = 1024 };

/* A thread's buffer, seen as four arrays of E reals and what follows them. */
typedef struct token_state {
    int64_t experts;
    moe_real *logits;
    moe_real *scores;
    moe_real *slopes;
    moe_real *work;
    void *rest;
} token_state;

static token_state token_state_in(void *buffer, int64_t experts)
{
    moe_real *reals = buffer;
    const int64_t stride = host_round_up(experts, CACHE_LINE);
    return (token_state){
        experts, reals, reals + stride, reals + 2 * stride, reals + 3 * stride, reals + 4 * stride};
}

/* Routing does more to an element than copy it, so its tasks are smaller. */
static int64_t task_tokens(const moe_tensor *logits)
{
    return cpu_grain(8 * logits->shape[1]);
}

static int64_t token_tasks(const moe_tensor *logits)
{
    return moe_divide_up(logits->shape[0], task_tokens(logits));
}

static host_range tokens_of_task(const moe_tensor *logits, int64_t task)
{
    const int64_t grain = task_tokens(logits);
    return (host_range){task * grain, host_min((task + 1) * grain, logits->shape[0])};
}

static moe_real span_sum(const moe_real *span, int64_t count)
{
    moe_real sum = 0;
    int64_t i = 0;
    while (i + LANES <= count) {
        vec block = {0};
        for (const int64_t end = host_min(i + SPAN, count); i + LANES <= end; i += LANES)
            block += vec_load(span + i);
        sum += vec_sum(block);
    }
    for (; i < count; i++)
        sum += span[i];
    return sum;
}

static moe_real span_largest(const moe_real *span, int64_t count)
{
    moe_real lanes[LANES];
    vec_store(lanes, vec_splat(-INFINITY));
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES)
#pragma GCC unroll 1
        for (int lane = 0; lane < LANES; lane++)
            lanes[lane] = span[i + lane] > lanes[lane] ? span[i + lane] : lanes[lane];
    moe_real largest = -INFINITY;
    for (int lane = 0; lane < LANES; lane++)
        largest = lanes[lane] > largest ? lanes[lane] : largest;
    for (; i < count; i++)
        largest = span[i] > largest ? span[i] : largest;
    return largest;
}

/* Returns the log of the sum of the exponentials. */
static moe_real softmax(moe_real *restrict to, const moe_real *restrict logits, int64_t count)
{
    const moe_real largest = span_largest(logits, count);
    for (int64_t i = 0; i < count; i++)
        to[i] = real_exp(logits[i] - largest);
    const moe_real sum = span_sum(to, count);
    span_scale(to, 1 / sum, count);
    return largest + log(sum);
}

/* Fills the scores, and the slopes too but under softmax. */
static void score_all(moe_score score, const token_state *token)
{
    const moe_real *restrict logits = token->logits;
    moe_real *restrict scores = token->scores;
    moe_real *restrict slopes = token->slopes;
    if (score == MOE_SCORE_SOFTMAX)
        softmax(scores, logits, token->experts);
    else if (score == MOE_SCORE_SIGMOID)
        for (int64_t e = 0; e < token->experts; e++)
            scores[e] = moe_score_value(MOE_SCORE_SIGMOID, logits[e], &slopes[e]);
    else
        for (int64_t e = 0; e < token->experts; e++)
            scores[e] = moe_score_value(score, logits[e], &slopes[e]);
}

/* A gradient of the logits. `of_token` adds a live token's to `work`, which starts as zeros. */
typedef struct logit_grads {
    const void *desc;
    void (*of_token)(const void *desc, const token_state *token, int64_t t);
    const moe_tensor *logits;
    const moe_tensor *live_tokens;
    const moe_tensor *d_logits;
} logit_grads;

static void logit_grads_work(const void *argument, const cpu_worker *worker)
{
    const logit_grads *job = argument;
    const token_state token = token_state_in(worker->buffer, job->logits->shape[1]);
    const int64_t live = host_live_tokens(job->live_tokens, job->logits->shape[0]);
    for (int64_t task; cpu_claim(worker, &task);) {
        const host_range tokens = tokens_of_task(job->logits, task);
        for (int64_t t = tokens.begin; t < tokens.end; t++) {
            span_zero(token.work, token.experts);
            if (t < live)
                job->of_token(job->desc, &token, t);
            span_store(job->d_logits, t, 0, token.work, token.experts);
        }
    }
}

static moe_status run_logit_grads(const moe_launch *launch, const logit_grads *job)
{
    return moe_cpu_run(launch, token_tasks(job->logits), logit_grads_work, job);
}

#endif
