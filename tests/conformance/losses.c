/* moe_losses_forward, moe_losses_backward and moe_bias_update. */
#include "cases.h"

#include <math.h>

typedef struct losses_case {
    case_head head;
    routing_shape shape;
    moe_score score;
    bool balance;
    bool z;
    int64_t live;
} losses_case;

static const losses_case cases[] = {
    {{"both", ALL, SMALL}, {37, 8, 2}, MOE_SCORE_SOFTMAX, true, true},
    {{"balance", ALL, SMALL}, {37, 60, 4}, MOE_SCORE_SOFTMAX, true, false},
    {{"z", ALL, SMALL, ODD}, {37, 67, 4}, MOE_SCORE_SOFTMAX, false, true},
    {{"sigmoid", ALL, SMALL, ODD}, {37, 33, 4}, MOE_SCORE_SIGMOID, true, true},
    {{"softplus", ALL, SMALL}, {37, 16, 4}, MOE_SCORE_SQRT_SOFTPLUS, true, false},
    {{"identity", ALL, SMALL}, {37, 16, 4}, MOE_SCORE_IDENTITY, true, false},
    {{"live", ALL, SMALL}, {37, 16, 4}, MOE_SCORE_SOFTMAX, true, true, 20},
    {{"none-live", COMMON, SMALL}, {5, 16, 4}, MOE_SCORE_SOFTMAX, true, true, -1},
    {{"no-tokens", COMMON, SMALL}, {0, 16, 4}, MOE_SCORE_SOFTMAX, true, true},
    {{"deepseek-v3", COMMON, NORMAL}, {301, 256, 8}, MOE_SCORE_SIGMOID, true, true},
    {{"wide", BF16 | F32, NORMAL}, {19, 4097, 8}, MOE_SCORE_SOFTMAX, true, true},
    {{"long", BF16 | F32, NORMAL}, {70001, 4, 2}, MOE_SCORE_SOFTMAX, true, true},
};

static operand scalar_input(check *c, const char *name, double value)
{
    return input_of(c, name, check_real(c), dims1(1), DENSE, &value);
}

static void run_losses(check *c, const void *data)
{
    const losses_case *row = data;
    const routing_shape s = row->shape;
    const int64_t live = live_count(row->live, s.tokens);
    const operand logits = input(c, "logits", c->dtype, dims2(s.tokens, s.experts), ROWS);
    const operand counts = input(c, "counts", MOE_I32, dims1(s.experts), DENSE);
    draw_between(c, logits.host, row->score == MOE_SCORE_IDENTITY ? 0.1 : -4, 4, 0);
    draw_between(c, counts.host, 0, 2 + 2. * (double)(live * s.top_k) / (double)s.experts, 1);
    fill_rows_from(logits.host, live, INFINITY);
    c->zeros_allowed = live == 0;

    /* The losses are means, so only large gradients of them leave d_logits clear of underflow. */
    const double d_balance = row->balance ? 3. * (double)s.tokens : 0;
    const double d_z = row->z ? 0.25 * (double)s.tokens : 0;
    const ref_matrix z = load_tokens(logits.host, live, false);
    const ref_loss want_balance =
        ref_balance_loss(row->score, s.top_k, z, ref_load(counts.host), d_balance);
    const ref_loss want_z = ref_z_loss(z, d_z);
    const operand absent = {0};
    const operand balance =
        row->balance ? output(c, "balance_loss", check_real(c), dims1(1), DENSE) : absent;
    const operand z_loss = row->z ? output(c, "z_loss", check_real(c), dims1(1), DENSE) : absent;
    const moe_losses_args args = {.size = sizeof args,
                                  .top_k = s.top_k,
                                  .score = row->score,
                                  .logits = logits.device,
                                  .counts = row->balance ? counts.device : absent.device,
                                  .live_tokens = live_input(c, row->live).device,
                                  .balance_loss = balance.device,
                                  .z_loss = z_loss.device};
    RUN(c, moe_losses_forward(&c->context, &args));
    const double bound = accuracy_bound(check_real(c));
    if (row->balance)
        expect_within(c, balance.name, balance.host, want_balance.loss, BY_ROW, bound);
    if (row->z)
        expect_within(c, z_loss.name, z_loss.host, want_z.loss, BY_ROW, bound);

    const operand d_logits = output(c, "d_logits", c->dtype, dims2(s.tokens, s.experts), ROWS);
    moe_losses_grads grads = {.size = sizeof grads, .d_logits = d_logits.device};
    if (row->balance)
        grads.d_balance_loss = scalar_input(c, "d_balance_loss", d_balance).device;
    if (row->z)
        grads.d_z_loss = scalar_input(c, "d_z_loss", d_z).device;
    RUN(c, moe_losses_backward(&c->context, &args, &grads));
    ref_add(want_z.d_logits, want_balance.d_logits);
    expect_close(c, d_logits.name, d_logits.host, want_z.d_logits, BY_TOKEN);
}

const case_table losses_cases = CASE_TABLE("losses", run_losses, cases);

typedef struct bias_case {
    case_head head;
    int64_t experts;
    moe_dtype counts;
    double base; /* each count is this, or one more or less */
} bias_case;

static const bias_case bias_rows[] = {
    {{"few", F32, SMALL}, 7, MOE_I32, 5},
    {{"many", F32, SMALL, ODD}, 1500, MOE_I32, 100},
    {{"sum-past-int32", F32, SMALL}, 257, MOE_I32, 0x1p30},
    {{"int64", F32, SMALL}, 384, MOE_I64, 0x1p40},
};

static void run_bias(check *c, const void *data)
{
    const bias_case *row = data;
    const operand counts = input(c, "counts", row->counts, dims1(row->experts), DENSE);
    const operand bias = output(c, "bias", MOE_F32, dims1(row->experts), DENSE);
    /* With an odd number of experts the mean is `base` exactly, which leaves one bias as it is. */
    for (int64_t e = 0; e < row->experts; e++)
        ref_set(&counts.host, e, row->base + (e == 0 ? 0 : e % 2 ? 1 : -1));
    draw_between(c, bias.host, -1, 1, 0x1p-12);
    const moe_bias_args args = {sizeof args, 0x1p-10, counts.device, bias.device};
    const ref_matrix want = ref_bias_update(ref_load(bias.host), ref_load(counts.host), args.rate);
    RUN(c, moe_bias_update(&c->context, &args));
    expect_exact(c, bias, want, 0);
}

const case_table bias_cases = CASE_TABLE("bias", run_bias, bias_rows);
