/* Routing and its backward, a token at a time. The choice is a scan in id order that keeps the best
 * so far, and passes over whole vectors that cannot join them. */
#ifndef MOE_CPU_KERNELS_ROUTE_H
#define MOE_CPU_KERNELS_ROUTE_H

#include "backends/cpu/kernels/scores.h"

#include <stdlib.h>

/* Up to this many are kept in a sorted list. More form a heap with the worst at its root, as each
 * newcomer may have to move the whole of a list. */
enum { LONGEST_SORTED = 64 };

typedef struct best_list {
    const moe_real *keys;
    int32_t *ids;
    int64_t count;
    int64_t room;
} best_list;

_Static_assert((5 * sizeof(moe_real) + sizeof(int32_t)) * MAX_EXPERTS +
                       MAX_TOP_K * sizeof(int32_t) <=
                   CPU_BUFFER_BYTES,
               "a token's arrays fit a thread's buffer");

/* Ids are offered in ascending order, so a tie never displaces. */
INLINE int displaces(moe_real key, moe_real other)
{
    return moe_ranks_before(key, 1, other, 0);
}

INLINE int any_displaces(const moe_real *keys, moe_real worst)
{
    int any = 0;
#pragma GCC unroll 1
    for (int lane = 0; lane < LANES; lane++)
        any |= !(keys[lane] <= worst);
    return any;
}

INLINE int is_worse(const best_list *best, int32_t a, int32_t b)
{
    return moe_ranks_before(best->keys[b], b, best->keys[a], a);
}

/* Puts `id` in place of the root of a heap of `count`. */
static void sift_down(const best_list *best, int64_t count, int32_t id)
{
    int32_t *ids = best->ids;
    int64_t place = 0;
    for (int64_t child = 1; child < count; place = child, child = 2 * child + 1) {
        child += child + 1 < count && is_worse(best, ids[child + 1], ids[child]);
        if (!is_worse(best, ids[child], id))
            break;
        ids[place] = ids[child];
    }
    ids[place] = id;
}

/* Drops the worst if there is no room. */
INLINE void insert(best_list *best, int32_t id)
{
    int32_t *ids = best->ids;
    const int is_heap = best->room > LONGEST_SORTED;
    if (is_heap && best->count == best->room) {
        sift_down(best, best->count, id);
        return;
    }
    best->count += best->count < best->room;
    int64_t place = best->count - 1;
    for (; is_heap && place > 0 && is_worse(best, id, ids[(place - 1) / 2]);
         place = (place - 1) / 2)
        ids[place] = ids[(place - 1) / 2];
    for (; !is_heap && place > 0 && displaces(best->keys[id], best->keys[ids[place - 1]]); place--)
        ids[place] = ids[place - 1];
    ids[place] = id;
}

static void offer(best_list *best, int64_t begin, int64_t end)
{
    const moe_real *keys = best->keys;
    const int32_t *worst = best->ids + (best->room > LONGEST_SORTED ? 0 : best->room - 1);
    for (int64_t first = begin; first < end; first += LANES) {
        if (best->count == best->room && first + LANES <= end &&
            !any_displaces(keys + first, keys[*worst]))
            continue;
        for (int64_t id = first; id < host_min(first + LANES, end); id++)
            if (best->count < best->room || displaces(keys[id], keys[*worst]))
                insert(best, (int32_t)id);
    }
}

static void sort_best_first(const best_list *best)
{
    for (int64_t last = best->count - 1; best->room > LONGEST_SORTED && last > 0; last--) {
        const int32_t id = best->ids[last];
        best->ids[last] = best->ids[0];
        sift_down(best, last, id);
    }
}

static int by_id(const void *a, const void *b)
{
    return *(const int32_t *)a - *(const int32_t *)b;
}

/* Offers the experts of the best groups, which are judged by token->work. */
static void offer_groups(const moe_route_desc *desc, const token_state *token, best_list *best)
{
    const int64_t size = token->experts / desc->groups;
    moe_real *group_scores = (moe_real *)(best->ids + MAX_TOP_K);
    for (int64_t group = 0; group < desc->groups; group++) {
        int32_t top[2] = {0, 0};
        best_list members = {token->work, top, 0, desc->group_score == MOE_GROUP_TOP2 ? 2 : 1};
        offer(&members, group * size, (group + 1) * size);
        group_scores[group] = token->work[top[0]] + (members.room == 2 ? token->work[top[1]] : 0);
    }
    best_list groups = {group_scores, (int32_t *)(group_scores + desc->groups), 0,
                        desc->keep_groups};
    offer(&groups, 0, desc->groups);
    qsort(groups.ids, (size_t)groups.count, sizeof *groups.ids, by_id);
    for (int64_t i = 0; i < groups.count; i++)
        offer(best, groups.ids[i] * size, (groups.ids[i] + 1) * size);
}

static void choose_experts(const moe_route_desc *desc, const token_state *token, int64_t t)
{
    best_list best = {desc->bias.dtype ? token->work : token->logits, token->rest, 0,
                      desc->ids.shape[1]};
    if (desc->bias.dtype || desc->groups > 1) {
        score_all(desc->score, token);
        memcpy(token->work, token->scores, (size_t)token->experts * sizeof(moe_real));
        if (desc->bias.dtype)
            widen_add(token->work, 1, host_data(&desc->bias), MOE_F32, 1, token->experts);
    }
    if (desc->groups > 1)
        offer_groups(desc, token, &best);
    else
        offer(&best, 0, token->experts);
    if (desc->order == MOE_ORDER_ID)
        qsort(best.ids, (size_t)best.count, sizeof *best.ids, by_id);
    else
        sort_best_first(&best);
    for (int64_t j = 0; j < best.count; j++)
        host_set(&desc->ids, t, j, best.ids[j]);
}

static inline int64_t chosen(const moe_route_desc *desc, int64_t t, int64_t j)
{
    return host_get_index(&desc->ids, t, j, desc->logits.shape[1]);
}

/* Sets the scores of token t's choices, and returns what to divide them by. */
static moe_real score_chosen(const moe_route_desc *desc, const token_state *token, int64_t t)
{
    const int64_t top_k = desc->ids.shape[1];
    const int is_softmax = desc->score == MOE_SCORE_SOFTMAX;
    if (is_softmax && desc->weighting == MOE_WEIGHTS_AS_SCORED) {
        score_all(desc->score, token);
        return 1;
    }
    moe_real largest = -INFINITY;
    for (int64_t j = 0; is_softmax && j < top_k; j++) {
        const int64_t e = chosen(desc, t, j);
        if (e >= 0 && token->logits[e] > largest)
            largest = token->logits[e];
    }
    double sum = 0;
    for (int64_t j = 0; j < top_k; j++) {
        const int64_t e = chosen(desc, t, j);
        if (e < 0)
            continue;
        token->scores[e] = is_softmax
                               ? real_exp(token->logits[e] - largest)
                               : moe_score_value(desc->score, token->logits[e], &token->slopes[e]);
        sum += token->scores[e];
    }
    if (desc->weighting == MOE_WEIGHTS_AS_SCORED)
        return 1;
    return (moe_real)sum + (is_softmax ? 0 : (moe_real)MOE_SCORE_EPSILON);
}

static void route_token(const moe_route_desc *desc, const token_state *token, int64_t t)
{
    const int64_t top_k = desc->ids.shape[1];
    span_load(token->logits, &desc->logits, t, 0, token->experts);
    if (desc->given_ids.dtype)
        for (int64_t j = 0; j < top_k; j++)
            host_set(&desc->ids, t, j,
                     (double)host_get_index(&desc->given_ids, t, j, token->experts));
    else
        choose_experts(desc, token, t);
    const moe_real divisor = score_chosen(desc, token, t);
    for (int64_t j = 0; j < top_k; j++) {
        const int64_t e = chosen(desc, t, j);
        host_set(&desc->weights, t, j,
                 e < 0 ? 0 : token->scores[e] / divisor * (moe_real)desc->scale);
    }
}

static void route_tokens(const void *argument, const cpu_worker *worker)
{
    const moe_route_desc *desc = argument;
    const token_state token = token_state_in(worker->buffer, desc->logits.shape[1]);
    const int64_t live = host_live_tokens(&desc->live_tokens, desc->logits.shape[0]);
    for (int64_t task; cpu_claim(worker, &task);) {
        const host_range tokens = tokens_of_task(&desc->logits, task);
        for (int64_t t = tokens.begin; t < tokens.end; t++) {
            if (t < live)
                route_token(desc, &token, t);
            for (int64_t j = 0; t >= live && j < desc->ids.shape[1]; j++) {
                host_set(&desc->ids, t, j, -1);
                host_set(&desc->weights, t, j, 0);
            }
        }
    }
}

static moe_status route(const moe_launch *launch, const void *argument)
{
    const moe_route_desc *desc = argument;
    return moe_cpu_run(launch, token_tasks(&desc->logits), route_tokens, desc);
}

/* Adds the logits' gradient to token->work. */
static void route_grad_token(const void *argument, const token_state *token, int64_t t)
{
    const moe_route_desc *desc = argument;
    const int64_t top_k = desc->ids.shape[1];
    const int renormalized = desc->weighting == MOE_WEIGHTS_RENORMALIZED;
    const moe_real scale = (moe_real)desc->scale;
    span_load(token->logits, &desc->logits, t, 0, token->experts);
    const moe_real divisor = score_chosen(desc, token, t);
    const moe_real *slopes = desc->score == MOE_SCORE_SOFTMAX ? token->scores : token->slopes;
    double mean = 0; /* of the weights' gradient, weighted by the weights */
    int any = 0;
    for (int64_t j = 0; j < top_k; j++) {
        const int64_t e = chosen(desc, t, j);
        if (e >= 0)
            mean += token->scores[e] / divisor * host_get(&desc->d_weights, t, j);
        any |= e >= 0;
    }
    for (int64_t j = 0; j < top_k; j++) {
        const int64_t e = chosen(desc, t, j);
        if (e >= 0)
            token->work[e] +=
                slopes[e] / divisor * scale *
                (moe_real)(host_get(&desc->d_weights, t, j) - (renormalized ? mean : 0));
    }
    if (any && !renormalized && desc->score == MOE_SCORE_SOFTMAX)
        widen_add(token->work, -scale * (moe_real)mean, (const char *)token->scores, REAL, 1,
                  token->experts);
    if (desc->addend.dtype)
        span_add(token->work, 1, &desc->addend, t, 0, token->experts);
}

static moe_status route_grad(const moe_launch *launch, const void *argument)
{
    const moe_route_desc *desc = argument;
    return run_logit_grads(launch, &(logit_grads){desc, route_grad_token, &desc->logits,
                                                  &desc->live_tokens, &desc->d_logits});
}

#endif
