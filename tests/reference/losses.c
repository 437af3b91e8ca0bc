/* The balance loss, the z-loss and the bias update. */
#include "reference.h"

#include <math.h>

ref_loss ref_balance_loss(moe_score score, int64_t top_k, ref_matrix logits, ref_matrix counts,
                          double d_loss)
{
    const int64_t experts = logits.columns;
    const double tokens = (double)logits.rows;
    const ref_matrix p = ref_scores(score, logits);
    const ref_matrix by_token = ref_zeros(logits.rows, 1);
    const ref_loss out = {ref_zeros(1, 1), ref_zeros(logits.rows, experts)};
    for (int64_t t = 0; t < logits.rows; t++) {
        const double factor = (double)experts / ((double)top_k * tokens * tokens);
        double sum = 1e-20;
        for (int64_t e = 0; e < experts; e++)
            sum += ref_at(p, t, e);
        for (int64_t e = 0; e < experts; e++)
            ref_add_term(by_token, t, ref_at(p, t, e) / sum, counts, e);
        ref_put(by_token, t, 0, by_token.value[t]);
        ref_add_term(out.loss, 0, factor, by_token, t);
        for (int64_t e = 0; e < experts; e++) {
            const double slope = score == MOE_SCORE_SOFTMAX
                                     ? ref_at(p, t, e)
                                     : ref_score_slope(score, ref_at(logits, t, e));
            const double chain = d_loss * factor * slope / sum;
            ref_add_term(out.d_logits, t * experts + e, chain, counts, e);
            ref_add_term(out.d_logits, t * experts + e, -chain, by_token, t);
        }
    }
    return out;
}

ref_loss ref_z_loss(ref_matrix logits, double d_loss)
{
    const double tokens = (double)logits.rows;
    const ref_matrix p = ref_scores(MOE_SCORE_SOFTMAX, logits);
    const ref_loss out = {ref_zeros(1, 1), ref_zeros(logits.rows, logits.columns)};
    for (int64_t t = 0; t < logits.rows; t++) {
        int64_t top = 0;
        for (int64_t e = 0; e < logits.columns; e++)
            top = ref_at(p, t, e) > ref_at(p, t, top) ? e : top;
        const double log_sum = ref_at(logits, t, top) - log(ref_at(p, t, top));
        ref_put(out.loss, 0, 0, out.loss.value[0] + log_sum * log_sum / tokens);
        for (int64_t e = 0; e < logits.columns; e++)
            ref_put(out.d_logits, t, e, d_loss * 2 * log_sum * ref_at(p, t, e) / tokens);
    }
    return out;
}

ref_matrix ref_bias_update(ref_matrix bias, ref_matrix counts, double rate)
{
    const ref_matrix out = ref_zeros(1, bias.columns);
    double total = 0;
    for (int64_t e = 0; e < bias.columns; e++)
        total += counts.value[e];
    for (int64_t e = 0; e < bias.columns; e++) {
        const double gap = total - counts.value[e] * (double)bias.columns;
        ref_put(out, 0, e, bias.value[e] + (gap > 0 ? rate : gap < 0 ? -rate : 0));
    }
    return out;
}
