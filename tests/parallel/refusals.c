/* One rank's mistake hangs nobody, is told to everybody, and leaves the next step whole. The last
 * rank is the one that errs. Every token is all ones and goes to every rank, which returns it. */
#include "ranks.h"

#include "tests/conformance/block.h"

#include <string.h>

enum { TOKENS = 3, HIDDEN = 8, MOST_RANKS = 4, BUFFER_BYTES = 1 << 16 };

typedef enum stage { NEVER, IN_PLAN, IN_SEND, IN_RETURN, IN_SET_UP } stage;

typedef struct refusal_case {
    case_head head;
    stage errs;
    int32_t rows_per_peer;
} refusal_case;

static const refusal_case cases[] = {
    {{"set-up", F32}, IN_SET_UP},
    {{"plan", F32}, IN_PLAN},
    {{"send", F32}, IN_SEND},
    {{"return", F32}, IN_RETURN},
    {{"fixed-plan", F32}, IN_PLAN, TOKENS},
    {{"fixed-send", F32}, IN_SEND, TOKENS},
    {{"fixed-return", F32}, IN_RETURN, TOKENS},
};

typedef struct rig {
    moe_exchange *exchange;
    moe_exchange_plan_args plan;
    moe_exchange_args send, back;
    operand y, row_ids, refused;
} rig;

static bool is_culprit(void)
{
    return the_transport.rank == the_transport.ranks - 1;
}

static void expect_status(check *c, moe_status got, moe_status want, const char *words)
{
    c->comparisons++;
    if (got != want || (want != MOE_OK && !strstr(moe_error_get(), words)))
        check_fail(c, "rank %d got status %d, not %d with \"%s\": %s", the_transport.rank, got,
                   want, words, got == MOE_OK ? "" : moe_error_get());
}

static moe_peers_args agreement(int32_t rows_per_peer)
{
    const int32_t ranks = the_transport.ranks;
    return (moe_peers_args){sizeof(moe_peers_args), NULL, ranks, ranks, HIDDEN, MOE_F32,
                            rows_per_peer};
}

static void expect_discord(check *c, moe_peers_args odd, moe_status culprits, const char *words,
                           const char *culprits_words)
{
    const moe_peers_args args = is_culprit() ? odd : agreement(0);
    moe_peers *peers = NULL;
    expect_status(c, moe_peers_open(&c->context, &the_transport, &args, &peers),
                  is_culprit() ? culprits : MOE_ERROR_PEER, is_culprit() ? culprits_words : words);
    if (peers)
        check_fail(c, "peers were opened");
}

static void disagree(check *c)
{
    static const int32_t all_on_0[MOST_RANKS], astray[MOST_RANKS] = {MOST_RANKS};
    const char *const names[] = {"experts", "top_k", "hidden", "dtype", "rows_per_peer"};
    for (size_t i = 0; i < COUNT(names); i++) {
        moe_peers_args odd = agreement(0);
        int32_t *const fields[] = {&odd.experts, &odd.top_k, &odd.hidden, &odd.dtype,
                                   &odd.rows_per_peer};
        *fields[i] += 2;
        expect_discord(c, odd, MOE_ERROR_PEER, names[i], names[i]);
    }
    moe_peers_args odd = agreement(0);
    odd.placement = all_on_0;
    expect_discord(c, odd, MOE_ERROR_PEER, "placement", "placement");
    odd.placement = astray;
    expect_discord(c, odd, MOE_ERROR_INVALID, "refused", "placement");
}

static void make_rig(check *c, rig *r, bool is_fixed)
{
    const int32_t ranks = the_transport.ranks;
    const extent rows = dims2((int64_t)ranks * TOKENS, HIDDEN);
    const operand ids = input(c, "ids", MOE_I32, dims2(TOKENS, ranks), DENSE);
    const operand x = input(c, "x", MOE_F32, dims2(TOKENS, HIDDEN), DENSE);
    for (int64_t slot = 0; slot < (int64_t)TOKENS * ranks; slot++)
        ref_set(&ids.host, slot, (double)(slot % ranks));
    fill_with(x.host, 1);
    r->plan = (moe_exchange_plan_args){sizeof r->plan, ids.device};
    r->plan.dropped = output(c, "dropped", MOE_I32, dims1(1), DENSE).device;
    r->plan.saved = (moe_buffer){block_bare(c, BUFFER_BYTES), 0, BUFFER_BYTES};
    r->y = input(c, "y", MOE_F32, dims2(TOKENS, HIDDEN), DENSE);
    r->row_ids = input(c, "row_ids", MOE_I32, dims2(rows.size[0], ranks), DENSE);
    r->refused = is_fixed ? input(c, "refused", MOE_I32, dims1(ranks), DENSE) : (operand){0};
    r->send = r->back = (moe_exchange_args){.size = sizeof r->send,
                                            .x = x.device,
                                            .rows = input(c, "rows", MOE_F32, rows, DENSE).device,
                                            .row_ids = r->row_ids.device,
                                            .refused = r->refused.device,
                                            .saved = r->plan.saved};
    r->back.x = r->y.device;
    RUN(c, moe_exchange_plan(r->exchange, &c->context, &r->plan)); /* which uploads them all */
    c->context.workspace = (moe_buffer){block_bare(c, BUFFER_BYTES), 0, BUFFER_BYTES};
}

/* All of an operand must be `most`, but for the last `count` elements. */
static void expect_fetched(check *c, operand got, double most, int64_t count, double last)
{
    const moe_tensor *t = &got.device;
    const int64_t elements = t->shape[0] * (t->rank == 2 ? t->shape[1] : 1);
    if (!got.name)
        return;
    check_status(c, "moe_memory_download",
                 moe_memory_download(c->device, NULL, (char *)got.host.memory + t->offset,
                                     t->memory, t->offset, 4 * elements));
    expect_exact(c, got, ref_constant(1, elements - count, most), last);
}

static void step(check *c, const rig *r, stage errs)
{
    const int32_t ranks = the_transport.ranks;
    const stage mine = is_culprit() ? errs : NEVER;
    const bool is_fixed = r->refused.name != NULL;
    moe_exchange_plan_args plan = r->plan;
    moe_exchange_args send = r->send;
    plan.ids.shape[1] -= mine == IN_PLAN;
    send.x.dtype = mine == IN_SEND ? MOE_F16 : MOE_F32;

    moe_status status = moe_exchange_plan(r->exchange, &c->context, &plan);
    if (errs == IN_PLAN && !is_fixed) {
        expect_status(c, status, mine ? MOE_ERROR_INVALID : MOE_ERROR_PEER,
                      mine ? "ids" : "refused");
        expect_status(c, moe_exchange_send(r->exchange, &c->context, &send), MOE_ERROR_INVALID,
                      "no plan");
        return;
    }
    expect_status(c, status, mine == IN_PLAN ? MOE_ERROR_INVALID : MOE_OK, "ids");

    const bool lost_send = errs == IN_PLAN || errs == IN_SEND;
    status = moe_exchange_send(r->exchange, &c->context, &send);
    expect_status(c, status, mine && lost_send ? MOE_ERROR_INVALID : MOE_OK,
                  mine == IN_SEND ? "x: expected fp32" : "earlier call");
    if (status == MOE_OK)
        expect_fetched(c, r->refused, 0, lost_send, 1);
    if (status == MOE_OK && lost_send) {
        operand culprits = r->row_ids;
        culprits.host = ref_slice(culprits.host, 0, (ranks - 1) * TOKENS, TOKENS, 1);
        culprits.device = ref_slice(culprits.device, 0, (ranks - 1) * TOKENS, TOKENS, 1);
        expect_fetched(c, culprits, -1, 0, 0);
    }

    status = moe_exchange_return(r->exchange, &c->context, mine == IN_RETURN ? NULL : &r->back);
    expect_status(c, status, mine ? MOE_ERROR_INVALID : MOE_OK,
                  mine == IN_RETURN ? "args" : "earlier call");
    if (status == MOE_OK) {
        expect_fetched(c, r->y, ranks - (errs != NEVER), 0, 0);
        expect_fetched(c, r->refused, 0, errs != NEVER, 1);
    }
    if (errs && !is_fixed)
        expect_status(c, moe_exchange_plan(r->exchange, &c->context, &r->plan), MOE_ERROR_PEER,
                      "since its last plan");
}

static void run(check *c, const void *data)
{
    const refusal_case *row = data;
    const moe_peers_args args = agreement(row->rows_per_peer);
    moe_peers *peers = NULL;
    rig r = {0};
    check_status(c, "moe_peers_open", moe_peers_open(&c->context, &the_transport, &args, &peers));
    check_status(c, "moe_exchange_open", moe_exchange_open(peers, &r.exchange));
    make_rig(c, &r, row->rows_per_peer > 0);
    if (row->errs == IN_SET_UP) {
        moe_peers *again = NULL;
        disagree(c);
        expect_status(c,
                      is_culprit() ? moe_peers_open(&c->context, &the_transport, &args, &again)
                                   : moe_exchange_plan(r.exchange, &c->context, &r.plan),
                      MOE_ERROR_PEER, "setting up");
    } else {
        step(c, &r, row->errs);
    }
    step(c, &r, NEVER);
    moe_exchange_close(r.exchange);
    moe_peers_close(peers);
}

const case_table refusal_cases = CASE_TABLE("refusal", run, cases);
