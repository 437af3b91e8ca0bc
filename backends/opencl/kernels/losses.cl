/* The balance loss, the z-loss and the bias update. Both losses are sums over tokens: a work-group
 * makes one token's terms, and one group then adds them up. */
#include "backends/opencl/kernels/scores.h"

/* What a token gives to the losses that are wanted. */
typedef struct token_terms {
    scores shares, softmax;
    real mean_count; /* under the shares */
    real log_sum;
} token_terms;

FUNCTION token_terms terms_of(local board *b, tensor logits, tensor counts, int score,
                              bool wants_balance, bool wants_z)
{
    const int token = group_index();
    token_terms t;
    t.shares = make_scores(b, logits, token, score, wants_balance ? OVER_ALL : OVER_NONE, logits);
    t.softmax =
        make_scores(b, logits, token, MOE_SCORE_SOFTMAX, wants_z ? OVER_ALL : OVER_NONE, logits);
    real sum = 0;
    for (int expert = item_index(); wants_balance && expert < logits.columns; expert += ITEMS)
        sum += score_of(&t.shares, expert) * ints(counts)[expert];
    t.mean_count = group_sum(b, sum);
    t.log_sum = t.softmax.largest + log(t.softmax.total);
    return t;
}

FUNCTION real balance_factor(int experts, int top_k, int live)
{
    return (real)experts / top_k / live / live;
}

KERNEL(ITEMS)
void loss_terms(TENSOR(logits), TENSOR(counts), TENSOR(live_tokens), TENSOR(terms), const int score,
                const int wants_balance, const int wants_z)
{
    local board b;
    OPEN(logits);
    OPEN(counts);
    OPEN(live_tokens);
    OPEN(terms);
    const bool live = group_index() < count_live(live_tokens, get_num_groups(0));
    const token_terms t =
        terms_of(&b, logits, counts, score, live && wants_balance, live && wants_z);
    if (item_index() < 2)
        store(terms, at(terms, group_index(), item_index()),
              item_index() ? t.log_sum * t.log_sum : t.mean_count);
}

/* Group 0 makes the balance loss, and group 1 the z-loss. */
KERNEL(ITEMS)
void loss_totals(TENSOR(terms), TENSOR(live_tokens), TENSOR(balance_loss), TENSOR(z_loss),
                 const int tokens, const int experts, const int top_k)
{
    local board b;
    OPEN(terms);
    OPEN(live_tokens);
    OPEN(balance_loss);
    OPEN(z_loss);
    const int live = count_live(live_tokens, tokens);
    const long run = MOE_RUN_TERMS * ITEMS;
    real sum = 0, part = 0;
    for (long first = 0; first < live; first += run) {
        for (long token = first + item_index(); token < min(first + run, (long)live);
             token += ITEMS)
            part += load(terms, at(terms, token, group_index()));
        part = moe_carry(&sum, part);
    }
    sum = group_sum(&b, sum);
    if (item_index() == 0 && group_index() == 0 && balance_loss.dtype)
        store(balance_loss, 0, live ? sum * balance_factor(experts, top_k, live) : 0);
    if (item_index() == 0 && group_index() == 1 && z_loss.dtype)
        store(z_loss, 0, live ? sum / live : 0);
}

KERNEL(ITEMS)
void losses_grad(TENSOR(logits), TENSOR(counts), TENSOR(live_tokens), TENSOR(d_balance),
                 TENSOR(d_z), TENSOR(d_logits), const int score, const int top_k)
{
    local board b;
    OPEN(logits);
    OPEN(counts);
    OPEN(live_tokens);
    OPEN(d_balance);
    OPEN(d_z);
    OPEN(d_logits);
    const int token = group_index(), live = count_live(live_tokens, get_num_groups(0));
    const bool wants_balance = token < live && d_balance.dtype, wants_z = token < live && d_z.dtype;
    const token_terms t = terms_of(&b, logits, counts, score, wants_balance, wants_z);
    for (int expert = item_index(); expert < logits.columns; expert += ITEMS) {
        real sum = 0;
        if (wants_balance)
            sum = slope_of(&t.shares, expert) * (ints(counts)[expert] - t.mean_count) *
                  balance_factor(logits.columns, top_k, live) * load(d_balance, 0);
        if (wants_z)
            sum += 2 * t.log_sum * score_of(&t.softmax, expert) / live * load(d_z, 0);
        store(d_logits, at(d_logits, token, expert), sum);
    }
}

KERNEL(ITEMS) void update_bias(TENSOR(counts), TENSOR(bias), const real rate)
{
    local long parts[ITEMS];
    OPEN(counts);
    OPEN(bias);
    long own = 0, total;
    for (int expert = item_index(); expert < bias.columns; expert += ITEMS)
        own += load_integer(counts, expert);
    group_scan(parts, own, &total);
    for (int expert = item_index(); expert < bias.columns; expert += ITEMS) {
        const long below_mean = total - load_integer(counts, expert) * bias.columns;
        if (below_mean != 0)
            store(bias, expert, load(bias, expert) + (below_mean > 0 ? rate : -rate));
    }
}
