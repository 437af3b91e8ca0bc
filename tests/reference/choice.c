/* Which experts a token chooses. */
#include "reference.h"

#include <math.h>

bool ref_ranks_before(double a, int64_t a_id, double b, int64_t b_id)
{
    if (isnan(a) || isnan(b))
        return isnan(a) && isnan(b) ? a_id < b_id : isnan(a);
    return a == b ? a_id < b_id : a > b;
}

/* Takes the best candidate that is still open. */
static int64_t take_best(const double *key, bool *open, int64_t count)
{
    int64_t best = -1;
    for (int64_t i = 0; i < count; i++)
        if (open[i] && (best < 0 || ref_ranks_before(key[i], i, key[best], best)))
            best = i;
    open[best] = false;
    return best;
}

/* What experts and groups are ranked by, a row for each token. */
typedef struct keys {
    ref_matrix expert;
    ref_matrix group;
} keys;

static keys make_keys(const moe_routing *routing, ref_matrix logits)
{
    const int64_t groups = routing->groups ? routing->groups : 1;
    const int64_t members = logits.columns / groups;
    const ref_matrix biased = ref_scores(routing->score, logits);
    const ref_matrix bias = ref_load(routing->bias);
    const keys out = {ref_zeros(logits.rows, logits.columns), ref_zeros(logits.rows, groups)};
    bool *open = ref_allocate(members);
    for (int64_t i = 0; i < logits.rows * logits.columns; i++) {
        biased.value[i] += bias.value ? bias.value[i % logits.columns] : 0;
        out.expert.value[i] = bias.value ? biased.value[i] : logits.value[i];
    }
    for (int64_t g = 0; groups > 1 && g < logits.rows * groups; g++) {
        const double *key = biased.value + g * members;
        for (int64_t i = 0; i < members; i++)
            open[i] = true;
        out.group.value[g] = key[take_best(key, open, members)];
        if (routing->group_score == MOE_GROUP_TOP2)
            out.group.value[g] += key[take_best(key, open, members)];
    }
    return out;
}

static void choose(const moe_routing *routing, keys by, int64_t token, moe_order order, double *ids)
{
    const int64_t mark = ref_mark();
    const int64_t experts = by.expert.columns;
    const int64_t groups = by.group.columns;
    bool *losing = ref_allocate(groups);
    bool *open = ref_allocate(experts);
    for (int64_t g = 0; g < groups; g++)
        losing[g] = true;
    for (int64_t kept = 0; kept < (routing->keep_groups ? routing->keep_groups : 1); kept++)
        take_best(by.group.value + token * groups, losing, groups);
    for (int64_t e = 0; e < experts; e++)
        open[e] = !losing[e / (experts / groups)];
    for (int64_t j = 0; j < routing->top_k; j++)
        ids[j] = (double)take_best(by.expert.value + token * experts, open, experts);
    for (int64_t e = 0, j = 0; order == MOE_ORDER_ID && e < experts; e++)
        if (!open[e] && !losing[e / (experts / groups)])
            ids[j++] = (double)e;
    ref_release(mark);
}

ref_matrix ref_route_ids(const moe_routing *routing, ref_matrix logits)
{
    const ref_matrix ids = ref_zeros(logits.rows, routing->top_k);
    if (routing->given_ids.dtype) {
        const ref_matrix given = ref_load(routing->given_ids);
        for (int64_t s = 0; s < ids.rows * ids.columns; s++) {
            const double id = given.value[s];
            ids.value[s] = id >= 0 && id < (double)logits.columns ? id : -1;
        }
        return ids;
    }
    const keys by = make_keys(routing, logits);
    for (int64_t t = 0; t < logits.rows; t++)
        choose(routing, by, t, routing->order, ids.value + t * ids.columns);
    return ids;
}

static bool contains(const double *ids, int64_t count, int64_t first, int64_t end)
{
    for (int64_t j = 0; j < count; j++)
        if (ids[j] >= (double)first && ids[j] < (double)end)
            return true;
    return false;
}

/* Moves the keys by the margin in favour of the claimed ids, and asks whether they then win. */
static bool within_margin(const moe_routing *routing, keys by, int64_t token, const double *claimed,
                          double *own, double margin)
{
    const int64_t k = routing->top_k;
    const int64_t experts = by.expert.columns;
    const int64_t members = experts / by.group.columns;
    double *key = by.expert.value + token * experts;
    for (int64_t g = 0; g < by.group.columns; g++) {
        const bool favoured = contains(claimed, k, g * members, (g + 1) * members);
        const bool rival = contains(own, k, g * members, (g + 1) * members);
        by.group.value[token * by.group.columns + g] += favoured ? margin : rival ? -margin : 0;
    }
    for (int64_t e = 0; e < experts; e++)
        key[e] += contains(claimed, k, e, e + 1) ? margin : 0;
    choose(routing, by, token, MOE_ORDER_ID, own);
    for (int64_t j = 0; j < k; j++)
        if (!contains(claimed, k, (int64_t)own[j], (int64_t)own[j] + 1))
            return false;
    for (int64_t j = 1; j < k; j++)
        if (routing->order == MOE_ORDER_ID
                ? claimed[j] < claimed[j - 1]
                : key[(int64_t)claimed[j]] > key[(int64_t)claimed[j - 1]] + margin)
            return false;
    return true;
}

int64_t ref_route_dispute(const moe_routing *routing, ref_matrix logits, ref_matrix ids,
                          double margin)
{
    const ref_matrix own = ref_route_ids(routing, logits);
    const bool exact = margin == 0 || routing->given_ids.dtype;
    const keys by = exact ? (keys){0} : make_keys(routing, logits);
    const int64_t k = own.columns;
    for (int64_t t = 0; t < own.rows; t++) {
        bool equal = true;
        for (int64_t j = 0; j < k; j++)
            equal &= ref_at(own, t, j) == ref_at(ids, t, j);
        if (!equal &&
            (exact || !within_margin(routing, by, t, ids.value + t * k, own.value + t * k, margin)))
            return t;
    }
    return -1;
}
