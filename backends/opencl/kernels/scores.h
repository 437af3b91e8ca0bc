/* One token's scores, worked out by a work-group. A score is term / total: kept apart, softmax over
 * all experts or over the chosen, and the renormalised scores, are one case. */
#ifndef MOE_OPENCL_SCORES_H
#define MOE_OPENCL_SCORES_H

#include "backends/opencl/kernels/group.h"

typedef struct scores {
    tensor logits;
    int token, score;
    real largest; /* softmax only */
    real total;
} scores;

FUNCTION real logit(const scores *s, int expert)
{
    return load(s->logits, at(s->logits, s->token, expert));
}

FUNCTION real term(const scores *s, int expert, real *slope)
{
    if (s->score != MOE_SCORE_SOFTMAX)
        return moe_score_value(s->score, logit(s, expert), slope);
    return *slope = exp(logit(s, expert) - s->largest);
}

FUNCTION real score_of(const scores *s, int expert)
{
    real slope;
    return term(s, expert, &slope) / s->total;
}

/* The derivative of a score by its logit, with the total held still. */
FUNCTION real slope_of(const scores *s, int expert)
{
    real slope;
    term(s, expert, &slope);
    return slope / s->total;
}

/* The token's j-th choice, or -1 if it is absent. */
FUNCTION int choice_of(const scores *s, tensor ids, int j)
{
    return (int)load_below(ids, at(ids, s->token, j), s->logits.columns);
}

enum { OVER_NONE, OVER_ALL, OVER_CHOSEN };

/* Scores that sum to 1 over all experts, over those in `ids`, or that are left as they are. */
FUNCTION scores make_scores(local board *b, tensor logits, int token, int score, int over,
                            tensor ids)
{
    scores s = {logits, token, score, 0, 1};
    const int count = over == OVER_ALL ? logits.columns : over == OVER_CHOSEN ? ids.columns : 0;
    ranked best = ranked_of(0, -1);
    for (int j = item_index(); j < count && score == MOE_SCORE_SOFTMAX; j += ITEMS) {
        const int id = over == OVER_ALL ? j : choice_of(&s, ids, j);
        if (id >= 0)
            best = better(best, ranked_of(logit(&s, id), id));
    }
    s.largest = group_best(b, best).value;
    real sum = 0;
    for (int j = item_index(); j < count; j += ITEMS) {
        const int id = over == OVER_ALL ? j : choice_of(&s, ids, j);
        real slope;
        if (id >= 0)
            sum += term(&s, id, &slope);
    }
    sum = group_sum(b, sum) + (score == MOE_SCORE_SOFTMAX ? 0 : (real)MOE_SCORE_EPSILON);
    s.total = over == OVER_NONE ? 1 : sum;
    return s;
}

#endif
