/* Routing, a work-group to a token: the choice of experts, their weights, and the gradient. */
#include "backends/opencl/kernels/scores.h"

typedef struct contest {
    scores scores;
    tensor bias;
    global real *group_scores; /* the token's; null if there are no groups */
    int group_size;
    ranked last_kept; /* group */
} contest;

FUNCTION real biased(const contest *c, int expert)
{
    return score_of(&c->scores, expert) + load_optional(c->bias, expert, 0);
}

FUNCTION ranked candidate(const contest *c, bool of_groups, int id)
{
    if (of_groups)
        return ranked_of(c->group_scores[id], id);
    const int group = id / c->group_size;
    if (c->group_scores && is_before(c->last_kept, ranked_of(c->group_scores[group], group)))
        return ranked_of(0, -1);
    return ranked_of(c->bias.dtype ? biased(c, id) : logit(&c->scores, id), id);
}

/* Takes the best `wanted` of `count` candidates and returns the last; experts are listed. An item
 * keeps the best of its own that is left, and looks again only when that has won. */
FUNCTION ranked take_best(local board *b, const contest *c, bool of_groups, int count, int wanted,
                          local int *chosen)
{
    ranked own = ranked_of(0, -1), winner = own;
    for (int j = 0; j < wanted; j++) {
        if (own.id == winner.id) {
            own.id = -1;
            for (int id = item_index(); id < count; id += ITEMS) {
                const ranked next = candidate(c, of_groups, id);
                if (j == 0 || is_before(winner, next))
                    own = better(own, next);
            }
        }
        winner = group_best(b, own);
        if (!of_groups && item_index() == 0)
            chosen[j] = winner.id;
    }
    return winner;
}

KERNEL(ITEMS)
void choose(TENSOR(logits), TENSOR(bias), TENSOR(live_tokens), TENSOR(group_scores), TENSOR(ids),
            const int score, const int order, const int keep_groups, const int group_score)
{
    local board b;
    local int chosen[1024];
    OPEN(logits);
    OPEN(bias);
    OPEN(live_tokens);
    OPEN(group_scores);
    OPEN(ids);
    const int token = group_index(), groups = group_scores.dtype ? group_scores.columns : 0;
    if (token >= count_live(live_tokens, get_num_groups(0)))
        return;
    const bool needs_total = score == MOE_SCORE_SOFTMAX && (bias.dtype || groups);
    contest c = {make_scores(&b, logits, token, score, needs_total ? OVER_ALL : OVER_NONE, ids),
                 bias, groups ? (global real *)group_scores.data + (long)token * groups : 0,
                 logits.columns / max(groups, 1)};

    for (int group = item_index(); group < groups; group += ITEMS) {
        ranked first = ranked_of(0, -1), second = first;
        for (int expert = group * c.group_size; expert < (group + 1) * c.group_size; expert++) {
            const ranked next = ranked_of(biased(&c, expert), expert);
            second = is_before(next, first) ? first : better(second, next);
            first = better(first, next);
        }
        c.group_scores[group] = first.value + (group_score == MOE_GROUP_TOP2 ? second.value : 0);
    }
    barrier(CLK_GLOBAL_MEM_FENCE);
    c.last_kept = take_best(&b, &c, true, groups, groups ? keep_groups : 0, chosen);
    take_best(&b, &c, false, logits.columns, ids.columns, chosen);
    barrier(CLK_LOCAL_MEM_FENCE);

    for (int j = item_index(); j < ids.columns; j += ITEMS) {
        int position = order == MOE_ORDER_ID ? 0 : j;
        for (int other = 0; order == MOE_ORDER_ID && other < ids.columns; other++)
            position += chosen[other] < chosen[j];
        store_integer(ids, at(ids, token, position), chosen[j]);
    }
}

FUNCTION int normalized_over(int score, int weighting)
{
    return weighting == MOE_WEIGHTS_RENORMALIZED ? OVER_CHOSEN
           : score == MOE_SCORE_SOFTMAX          ? OVER_ALL
                                                 : OVER_NONE;
}

/* `choices` is the given ids, or `ids` itself. */
KERNEL(ITEMS)
void weigh(TENSOR(logits), TENSOR(live_tokens), TENSOR(choices), TENSOR(ids), TENSOR(weights),
           const int score, const int weighting, const real scale)
{
    local board b;
    OPEN(logits);
    OPEN(live_tokens);
    OPEN(choices);
    OPEN(ids);
    OPEN(weights);
    const int token = group_index();
    const bool live = token < count_live(live_tokens, get_num_groups(0));
    const scores s = make_scores(&b, logits, token, score,
                                 live ? normalized_over(score, weighting) : OVER_NONE, choices);
    barrier(CLK_GLOBAL_MEM_FENCE);
    for (int j = item_index(); j < ids.columns; j += ITEMS) {
        const int id = live ? choice_of(&s, choices, j) : -1;
        store_integer(ids, at(ids, token, j), id);
        store(weights, at(weights, token, j), id < 0 ? 0 : score_of(&s, id) * scale);
    }
}

KERNEL(ITEMS)
void route_grad(TENSOR(logits), TENSOR(live_tokens), TENSOR(ids), TENSOR(d_weights), TENSOR(addend),
                TENSOR(d_logits), const int score, const int weighting, const real scale)
{
    local board b;
    OPEN(logits);
    OPEN(live_tokens);
    OPEN(ids);
    OPEN(d_weights);
    OPEN(addend);
    OPEN(d_logits);
    const int token = group_index();
    const bool live = token < count_live(live_tokens, get_num_groups(0));
    const int top_k = live ? ids.columns : 0;
    const int over = live ? normalized_over(score, weighting) : OVER_NONE;
    const scores s = make_scores(&b, logits, token, score, over, ids);

    real mean = 0; /* of the weights' gradient, under the weights */
    for (int j = item_index(); j < top_k; j += ITEMS) {
        const int id = choice_of(&s, ids, j);
        if (id >= 0)
            mean += score_of(&s, id) * (load(d_weights, at(d_weights, token, j)) * scale);
    }
    mean = group_sum(&b, mean);

    for (int expert = item_index(); expert < logits.columns; expert += ITEMS) {
        real sum = 0;
        for (int j = 0; j < top_k; j++) { /* given ids may name an expert twice */
            if (choice_of(&s, ids, j) == expert)
                sum += slope_of(&s, expert) * (load(d_weights, at(d_weights, token, j)) * scale -
                                               (over == OVER_CHOSEN ? mean : 0));
        }
        if (over == OVER_ALL && mean != 0)
            sum -= score_of(&s, expert) * mean;
        if (live)
            sum += load_optional(addend, token, expert);
        store(d_logits, at(d_logits, token, expert), sum);
    }
}
