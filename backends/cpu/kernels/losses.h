/* The balance loss and the z-loss, and their gradient. Both are sums over tokens: each task leaves
 * its part in scratch, and the parts are added in order. */
#ifndef MOE_CPU_KERNELS_LOSSES_H
#define MOE_CPU_KERNELS_LOSSES_H

#include "backends/cpu/kernels/scores.h"

typedef struct loss_sums {
    double balance;
    double z;
} loss_sums;

typedef struct losses_job {
    const moe_losses_desc *desc;
    loss_sums *parts;
} losses_job;

static int64_t losses_scratch(const void *argument)
{
    return token_tasks(&((const moe_losses_desc *)argument)->logits) * (int64_t)sizeof(loss_sums);
}

/* What turns the sums over tokens into the losses. */
static loss_sums loss_factors(const moe_losses_desc *desc)
{
    const double live = (double)host_live_tokens(&desc->live_tokens, desc->logits.shape[0]);
    if (live == 0)
        return (loss_sums){0, 0};
    const double top_k = desc->balance_loss.dtype ? desc->top_k : 1;
    return (loss_sums){(double)desc->logits.shape[1] / (top_k * live * live), 1 / live};
}

/* Scores a token, and returns the mean of the counts weighted by its scores over their *total. */
static double expected_count(const moe_losses_desc *desc, const token_state *token, double *total)
{
    const int32_t *counts = host_data(&desc->counts);
    score_all(desc->score, token);
    double sum = 0;
    *total = (moe_real)MOE_SCORE_EPSILON;
    for (int64_t e = 0; e < token->experts; e++) {
        sum += (double)counts[e] * token->scores[e];
        *total += token->scores[e];
    }
    return sum / *total;
}

static void sum_losses(const void *argument, const cpu_worker *worker)
{
    const losses_job *job = argument;
    const moe_losses_desc *desc = job->desc;
    const token_state token = token_state_in(worker->buffer, desc->logits.shape[1]);
    const int64_t live = host_live_tokens(&desc->live_tokens, desc->logits.shape[0]);
    for (int64_t task; cpu_claim(worker, &task);) {
        const host_range tokens = tokens_of_task(&desc->logits, task);
        loss_sums sums = {0, 0};
        for (int64_t t = tokens.begin; t < host_min(tokens.end, live); t++) {
            span_load(token.logits, &desc->logits, t, 0, token.experts);
            double total = 0;
            if (desc->balance_loss.dtype)
                sums.balance += expected_count(desc, &token, &total);
            if (desc->z_loss.dtype) {
                const double log_sum = softmax(token.scores, token.logits, token.experts);
                sums.z += log_sum * log_sum;
            }
        }
        job->parts[task] = sums;
    }
}

static moe_status losses(const moe_launch *launch, const void *argument)
{
    const moe_losses_desc *desc = argument;
    const losses_job job = {desc, cpu_scratch(launch)};
    const int64_t tasks = token_tasks(&desc->logits);
    const moe_status status = moe_cpu_run(launch, tasks, sum_losses, &job);
    if (status != MOE_OK)
        return status;
    loss_sums sums = {0, 0};
    for (int64_t task = 0; task < tasks; task++) {
        sums.balance += job.parts[task].balance;
        sums.z += job.parts[task].z;
    }
    const loss_sums factors = loss_factors(desc);
    if (desc->balance_loss.dtype)
        host_set(&desc->balance_loss, 0, 0, sums.balance * factors.balance);
    if (desc->z_loss.dtype)
        host_set(&desc->z_loss, 0, 0, sums.z * factors.z);
    return MOE_OK;
}

/* Adds the logits' gradient to token->work. */
static void losses_grad_token(const void *argument, const token_state *token, int64_t t)
{
    const moe_losses_desc *desc = argument;
    const loss_sums factors = loss_factors(desc);
    span_load(token->logits, &desc->logits, t, 0, token->experts);
    if (desc->balance_loss.dtype) {
        const int32_t *counts = host_data(&desc->counts);
        const moe_real *slopes = desc->score == MOE_SCORE_SOFTMAX ? token->scores : token->slopes;
        double total = 0;
        const double expected = expected_count(desc, token, &total);
        const double factor = host_get(&desc->balance_loss, 0, 0) * factors.balance / total;
        for (int64_t e = 0; e < token->experts; e++)
            token->work[e] = (moe_real)((counts[e] - expected) * slopes[e] * factor);
    }
    if (desc->z_loss.dtype) {
        const double log_sum = softmax(token->scores, token->logits, token->experts);
        const double factor = host_get(&desc->z_loss, 0, 0) * factors.z * 2 * log_sum;
        widen_add(token->work, (moe_real)factor, (const char *)token->scores, REAL, 1,
                  token->experts);
    }
}

static moe_status losses_grad(const moe_launch *launch, const void *argument)
{
    const moe_losses_desc *desc = argument;
    return run_logit_grads(launch, &(logit_grads){desc, losses_grad_token, &desc->logits,
                                                  &desc->live_tokens, &desc->d_logits});
}

#endif
