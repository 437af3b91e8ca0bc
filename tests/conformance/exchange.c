/* One rank's side of an expert-parallel exchange. Its transport is a mirror, which hands back what
 * it is given, so the rows that arrive are those that were packed. tests/parallel has real ranks.
 */
#include "cases.h"

#include <moe/parallel.h>

#include <string.h>

typedef struct exchange_case {
    case_head head;
    routing_shape shape;
    id_pattern ids;
    int32_t hidden;
    int32_t ranks;
    int32_t rows_per_peer;
    bool shuffled; /* the placement is random, and so uneven */
    bool int64_ids;
    layout slot_layout;
    int64_t live;
} exchange_case;

/* Shapes are T, E, k; then H, the ranks and the rows for each. */
static const exchange_case cases[] = {
    {{"exact", ALL, SMALL}, {37, 8, 3}, UNIFORM, 24, 4},
    {{"uneven", ALL, SMALL, ODD}, {45, 7, 4}, WILD, 33, 3, .slot_layout = COLUMNS},
    {{"shuffled", F32, SMALL}, {90, 9, 5}, WILD, 8, 6, .shuffled = true, .int64_ids = true},
    {{"one-rank", F32, SMALL}, {9, 4, 3}, WILD, 8, 1},
    {{"live", COMMON, SMALL}, {37, 8, 2}, UNIFORM, 16, 2, .live = 20},
    {{"roomy", ALL, SMALL}, {20, 8, 3}, WILD, 24, 4, 25, .shuffled = true},
    {{"overflow", ALL, SMALL, ODD}, {45, 8, 3}, HOT, 7, 4, 19, .live = 40},
    {{"all-absent", F32, SMALL}, {9, 4, 2}, ABSENT, 8, 2},
    {{"no-tokens", F32, SMALL}, {0, 4, 2}, UNIFORM, 8, 2},
    {{"no-tokens-fixed", F32, SMALL}, {0, 4, 2}, UNIFORM, 8, 2, 3},
    {{"deepseek", BF16, NORMAL, PACKED}, {1000, 256, 8}, UNIFORM, 136, 32},
    {{"deepseek-fixed", BF16, NORMAL, PACKED}, {1000, 256, 8}, HOT, 136, 32, 240},
};

static const char *mirror(void *user, void *stream, const moe_transfer *transfers, int32_t count)
{
    (void)stream;
    const int32_t last = ((const exchange_case *)user)->ranks - 1;
    for (const moe_transfer *t = transfers; t < transfers + count; t++) {
        const int64_t rows = t->send_offsets[last] + t->send_counts[last];
        if (rows > 0)
            memcpy(t->receive, t->send, (size_t)(rows * t->row_bytes));
    }
    return NULL;
}

typedef struct journey {
    const exchange_case *row;
    int32_t *placement;
    moe_peers *peers;
    moe_exchange *exchange;
} journey;

typedef struct packing {
    ref_matrix tokens; /* [R,1]: each row's token, or -1 */
    ref_matrix ids;    /* [R,k] */
    double dropped;
} packing;

static double number_on(const journey *j, int32_t rank, double id)
{
    if (id < 0 || id >= (double)j->row->shape.experts || j->placement[(int64_t)id] != rank)
        return -1;
    double earlier = 0;
    for (int64_t e = 0; e < (int64_t)id; e++)
        earlier += j->placement[e] == rank;
    return earlier;
}

static packing pack_naively(const journey *j, ref_matrix ids)
{
    const int64_t fixed = j->row->rows_per_peer;
    const int64_t most = j->row->ranks * (fixed ? fixed : ids.rows);
    packing want = {ref_constant(most, 1, -1), ref_constant(most, ids.columns, -1)};
    int64_t next = 0;
    for (int32_t rank = 0; rank < j->row->ranks; rank++) {
        next = fixed ? rank * fixed : next;
        for (int64_t t = 0; t < live_count(j->row->live, ids.rows); t++) {
            bool goes = false;
            for (int64_t i = 0; i < ids.columns; i++)
                goes |= number_on(j, rank, ref_at(ids, t, i)) >= 0;
            const bool fits = !fixed || next < (rank + 1) * fixed;
            want.dropped += goes && !fits;
            for (int64_t i = 0; goes && fits && i < ids.columns; i++)
                ref_put(want.ids, next, i, number_on(j, rank, ref_at(ids, t, i)));
            if (goes && fits)
                ref_put(want.tokens, next++, 0, (double)t);
        }
    }
    want.tokens.rows = want.ids.rows = fixed ? most : next;
    return want;
}

static ref_matrix sum_by_token(const packing *want, int64_t tokens, operand rows)
{
    const ref_matrix from = ref_load(rows.host);
    const ref_matrix sums = ref_zeros(tokens, from.columns);
    for (int64_t r = 0; r < from.rows; r++)
        for (int64_t i = 0; want->tokens.value[r] >= 0 && i < from.columns; i++)
            ref_add_term(sums, (int64_t)want->tokens.value[r] * from.columns + i, 1, from,
                         r * from.columns + i);
    return sums;
}

static void send_and_return(check *c, const journey *j, const packing *want, moe_buffer saved)
{
    const int64_t tokens = j->row->shape.tokens;
    const int64_t count = want->tokens.rows;
    const int64_t top_k = j->row->shape.top_k;
    const int64_t hidden = j->row->hidden;
    const moe_dtype real = check_real(c);
    const operand x = random_input(c, "x", c->dtype, dims2(tokens, hidden), ROWS, 2);
    const operand w = random_input(c, "weights", real, dims2(tokens, top_k), ROWS, 1);
    operand rows = output(c, "rows", c->dtype, dims2(count, hidden), DENSE);
    operand row_w = output(c, "row_weights", real, dims2(count, top_k), DENSE);
    const operand ids = output(c, "row_ids", MOE_I32, dims2(count, top_k), DENSE);
    operand refused = {0};
    if (j->row->rows_per_peer)
        refused = output(c, "refused", MOE_I32, dims1(j->row->ranks), DENSE);
    moe_exchange_args args = {sizeof args,  x.device,   w.device,       rows.device,
                              row_w.device, ids.device, refused.device, saved};
    RUN(c, moe_exchange_send(j->exchange, &c->context, &args));
    expect_exact(c, rows, ref_combine(ref_load(x.host), want->tokens, (ref_matrix){0}), 0);
    expect_exact(c, row_w, ref_combine(ref_load(w.host), want->tokens, (ref_matrix){0}), 0);
    expect_exact(c, ids, want->ids, 0);

    rows = random_input(c, "rows", c->dtype, dims2(count, hidden), DENSE, 2);
    row_w = random_input(c, "row_weights", real, dims2(count, top_k), DENSE, 1);
    const operand y = output(c, "y", c->dtype, dims2(tokens, hidden), ROWS);
    const operand d_w = output(c, "d_weights", real, dims2(tokens, top_k), ROWS);
    if (refused.name)
        refused = output(c, "refused", MOE_I32, dims1(j->row->ranks), DENSE);
    args = (moe_exchange_args){sizeof args,  y.device, d_w.device,     rows.device,
                               row_w.device, {0},      refused.device, saved};
    RUN(c, moe_exchange_return(j->exchange, &c->context, &args));
    expect_close(c, y.name, y.host, sum_by_token(want, tokens, rows), BY_TOKEN);
    expect_close(c, d_w.name, d_w.host, sum_by_token(want, tokens, row_w), BY_TOKEN);
    if (refused.name)
        expect_exact(c, refused, (ref_matrix){0}, 0);
}

static void plan_and_travel(check *c, const journey *j)
{
    const exchange_case *row = j->row;
    const extent slots = dims2(row->shape.tokens, row->shape.top_k);
    const operand ids =
        input(c, "ids", row->int64_ids ? MOE_I64 : MOE_I32, slots, row->slot_layout);
    const operand dropped = output(c, "dropped", MOE_I32, dims1(1), DENSE);
    draw_ids(c, ids.host, row->shape.experts, row->ids);
    moe_exchange_plan_args args = {sizeof args, ids.device, live_input(c, row->live).device,
                                   dropped.device};
    MEASURE(c, moe_exchange_plan(j->exchange, &c->context, &args));
    args.saved = saved_output(c);
    RUN(c, moe_exchange_plan(j->exchange, &c->context, &args));

    const packing want = pack_naively(j, ref_load(ids.host));
    expect_values(c, dropped, &want.dropped, 0);
    if (moe_exchange_rows(j->exchange) == want.tokens.rows)
        send_and_return(c, j, &want, args.saved);
    else
        check_fail(c, "%lld rows arrive, not %lld", (long long)moe_exchange_rows(j->exchange),
                   (long long)want.tokens.rows);
}

static void run(check *c, const void *data)
{
    const exchange_case *row = data;
    const int32_t experts = (int32_t)row->shape.experts;
    journey j = {row, ref_allocate(experts * (int64_t)sizeof(int32_t))};
    for (int32_t rank = 0; rank < row->ranks; rank++)
        for (int32_t e = rank * experts / row->ranks; e < (rank + 1) * experts / row->ranks; e++)
            j.placement[e] = row->shuffled ? (int32_t)draw_below(c, row->ranks) : rank;
    const moe_transport transport = {sizeof transport, 0, row->ranks, .all_to_all = mirror,
                                     .user = (void *)row};
    const moe_peers_args args = {sizeof args,       row->shuffled ? j.placement : NULL,
                                 experts,           row->shape.top_k,
                                 row->hidden,       c->dtype,
                                 row->rows_per_peer};
    c->zeros_allowed = row->shape.tokens == 0 || row->ids == ABSENT;
    check_status(c, "moe_peers_open", moe_peers_open(&c->context, &transport, &args, &j.peers));
    check_status(c, "moe_exchange_open", moe_exchange_open(j.peers, &j.exchange));
    plan_and_travel(c, &j);
    moe_exchange_close(j.exchange);
    moe_peers_close(j.peers);
}

const case_table exchange_cases = CASE_TABLE("exchange", run, cases);
