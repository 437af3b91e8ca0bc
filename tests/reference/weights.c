/* Scores, the routing weights of given choices, and their gradient. */
#include "reference.h"

#include <math.h>

static double sigmoid(double z)
{
    return 1 / (1 + exp(-z));
}

static double score_of(moe_score score, double z)
{
    if (score == MOE_SCORE_SQRT_SOFTPLUS)
        return sqrt(z > 40 ? z : log1p(exp(z)));
    return score == MOE_SCORE_SIGMOID ? sigmoid(z) : z;
}

double ref_score_slope(moe_score score, double logit)
{
    if (score == MOE_SCORE_SQRT_SOFTPLUS)
        return score_of(score, logit) > 0 ? sigmoid(logit) / (2 * score_of(score, logit)) : 0;
    return score == MOE_SCORE_SIGMOID ? sigmoid(logit) * sigmoid(-logit) : 1;
}

static void softmax(double *values, int64_t count)
{
    double largest = -INFINITY;
    double sum = 0;
    for (int64_t i = 0; i < count; i++)
        largest = fmax(largest, values[i]);
    for (int64_t i = 0; i < count; i++) {
        values[i] = exp(values[i] - largest);
        sum += values[i];
    }
    for (int64_t i = 0; i < count; i++)
        values[i] /= sum;
}

ref_matrix ref_scores(moe_score score, ref_matrix logits)
{
    const ref_matrix p = ref_zeros(logits.rows, logits.columns);
#pragma omp parallel for if (p.rows * p.columns > 1 << 14)
    for (int64_t t = 0; t < p.rows; t++) {
        for (int64_t e = 0; e < p.columns; e++)
            p.value[t * p.columns + e] = score_of(score, ref_at(logits, t, e));
        if (score == MOE_SCORE_SOFTMAX)
            softmax(p.value + t * p.columns, p.columns);
        for (int64_t e = 0; e < p.columns; e++)
            ref_put(p, t, e, ref_at(p, t, e));
    }
    return p;
}

static double scale_of(const moe_routing *routing)
{
    return routing->scale != 0 ? routing->scale : 1;
}

static double renormalizer(ref_matrix p, ref_matrix ids, int64_t t)
{
    double sum = 1e-20;
    for (int64_t j = 0; j < ids.columns; j++)
        sum += ref_at(ids, t, j) < 0 ? 0 : ref_at(p, t, (int64_t)ref_at(ids, t, j));
    return sum;
}

ref_matrix ref_route_weights(const moe_routing *routing, ref_matrix logits, ref_matrix ids)
{
    const bool renormalize = routing->weighting == MOE_WEIGHTS_RENORMALIZED;
    const bool own_softmax = renormalize && routing->score == MOE_SCORE_SOFTMAX;
    const ref_matrix p = own_softmax ? logits : ref_scores(routing->score, logits);
    const ref_matrix weights = ref_zeros(logits.rows, ids.columns);
    for (int64_t t = 0; t < weights.rows; t++) {
        const double *id = ids.value + t * ids.columns;
        const double divisor = renormalize && !own_softmax ? renormalizer(p, ids, t) : 1;
        double *w = weights.value + t * ids.columns;
        for (int64_t j = 0; j < ids.columns; j++)
            w[j] = id[j] < 0 ? -INFINITY : ref_at(p, t, (int64_t)id[j]) / divisor;
        if (own_softmax)
            softmax(w, ids.columns);
        for (int64_t j = 0; j < ids.columns; j++)
            ref_put(weights, t, j, id[j] < 0 ? 0 : w[j] * scale_of(routing));
    }
    return weights;
}

ref_matrix ref_route_backward(const moe_routing *routing, ref_matrix logits, ref_matrix ids,
                              ref_matrix d_weights)
{
    const bool renormalize = routing->weighting == MOE_WEIGHTS_RENORMALIZED;
    const bool is_softmax = routing->score == MOE_SCORE_SOFTMAX;
    const double scale = scale_of(routing);
    const int64_t k = ids.columns;
    const ref_matrix p = ref_scores(routing->score, logits);
    const ref_matrix w = ref_route_weights(routing, logits, ids);
    const ref_matrix mean = ref_zeros(logits.rows, 1); /* of the gradients, under the weights */
    const ref_matrix d_logits = ref_zeros(logits.rows, logits.columns);
    for (int64_t s = 0; s < logits.rows * k; s++)
        if (ids.value[s] >= 0)
            ref_add_term(mean, s / k, w.value[s] / scale, d_weights, s);
    for (int64_t s = 0; s < logits.rows * k; s++) {
        if (ids.value[s] < 0)
            continue;
        const int64_t at = s / k * logits.columns + (int64_t)ids.value[s];
        const double factor = is_softmax
                                  ? w.value[s]
                                  : scale * ref_score_slope(routing->score, logits.value[at]) /
                                        (renormalize ? renormalizer(p, ids, s / k) : 1);
        ref_add_term(d_logits, at, factor, d_weights, s);
        if (renormalize)
            ref_add_term(d_logits, at, -factor, mean, s / k);
    }
    for (int64_t i = 0; is_softmax && !renormalize && i < p.rows * p.columns; i++)
        ref_add_term(d_logits, i, -scale * p.value[i], mean, i / p.columns);
    return d_logits;
}
