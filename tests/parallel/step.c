/* A training step over several ranks gives what one process gives for all their tokens. */
#include "ranks.h"

#include <string.h>

enum { HIDDEN = 40, WIDTH = 24, EXPERTS = 13, TOP_K = 4, MOST_RANKS = 4 };

typedef enum placing { RUNS, SHUFFLED, NONE_ON_RANK_0 } placing;

typedef struct step_case {
    case_head head;
    int64_t tokens[MOST_RANKS];
    id_pattern ids;
    placing placing;
    int32_t rows_per_peer;
} step_case;

static const step_case cases[] = {
    {{"exact", ALL}, {33, 20, 41, 7}, UNIFORM, RUNS},
    {{"shuffled", F32 | BF16, SMALL, ODD}, {33, 20, 41, 7}, WILD, SHUFFLED},
    {{"no-tokens", F32}, {25, 0, 9, 0}, HOT, RUNS},
    {{"no-experts", F32}, {25, 3, 9, 4}, WILD, NONE_ON_RANK_0},
    {{"no-rows", F32}, {5, 3, 9, 4}, ABSENT, RUNS},
    {{"fixed", ALL}, {33, 20, 41, 7}, WILD, SHUFFLED, 41},
    {{"fixed-no-tokens", F32}, {0, 20, 0, 7}, UNIFORM, NONE_ON_RANK_0, 20},
    {{"overflow", F32 | BF16}, {33, 20, 41, 7}, HOT, RUNS, 12},
};

typedef struct results {
    operand y, d_x, d_weights, d_gate_up, d_down;
} results;

/* The operands of the experts' two calls. */
typedef struct problem {
    moe_tensor x, ids, weights, d_y;
    operand gate_up, down;
} problem;

typedef struct share {
    const step_case *row;
    int32_t placement[EXPERTS];
    int64_t own[EXPERTS]; /* this rank's experts */
    int64_t experts;
    int64_t first; /* of its tokens */
    int64_t tokens;
    moe_exchange *exchange;
    moe_buffer saved;
} share;

static operand output_like(check *c, const char *name, moe_tensor like)
{
    extent shape = {like.rank, {0}};
    memcpy(shape.size, like.shape, sizeof shape.size);
    return output(c, name, like.dtype, shape, DENSE);
}

static results train(check *c, const problem *p)
{
    results r = {.y = output_like(c, "y", p->x)};
    const moe_projection gate_up = {sizeof gate_up, p->gate_up.device};
    const moe_projection down = {sizeof down, p->down.device};
    const moe_mlp mlp = {sizeof mlp, &gate_up, NULL, &down};
    moe_experts_args args = {sizeof args,          &mlp, .x = p->x, .ids = p->ids, .y = r.y.device,
                             .weights = p->weights};
    MEASURE(c, moe_experts_forward(&c->context, &args));
    args.saved = saved_output(c);
    RUN(c, moe_experts_forward(&c->context, &args));

    r.d_x = output_like(c, "d_x", p->x);
    r.d_weights = output_like(c, "d_weights", p->weights);
    r.d_gate_up = output_like(c, "d_gate_up", gate_up.weight);
    r.d_down = output_like(c, "d_down", down.weight);
    const moe_projection_grads d_gate_up = {sizeof d_gate_up, .d_weight = r.d_gate_up.device};
    const moe_projection_grads d_down = {sizeof d_down, .d_weight = r.d_down.device};
    const moe_mlp_grads d_mlp = {sizeof d_mlp, &d_gate_up, NULL, &d_down};
    const moe_experts_grads grads = {sizeof grads, &d_mlp, p->d_y, r.d_x.device,
                                     r.d_weights.device};
    RUN(c, moe_experts_backward(&c->context, &args, &grads));
    return r;
}

static share share_out(check *c, const step_case *row)
{
    const int32_t ranks = the_transport.ranks;
    share s = {.row = row, .tokens = row->tokens[the_transport.rank]};
    for (int32_t rank = 0; rank < ranks; rank++) {
        s.first += rank < the_transport.rank ? row->tokens[rank] : 0;
        for (int32_t e = rank * EXPERTS / ranks; e < (rank + 1) * EXPERTS / ranks; e++) {
            s.placement[e] = row->placing == RUNS       ? rank
                             : row->placing == SHUFFLED ? (int32_t)draw_below(c, ranks)
                                                        : 1 + e % (ranks - 1);
            if (s.placement[e] == the_transport.rank)
                s.own[s.experts++] = e;
        }
    }
    return s;
}

/* Makes absent the slots that find no room, and returns how many of this rank's rows they were. */
static double drop_overflow(const share *s, ref_matrix ids)
{
    double dropped = 0;
    for (int64_t from = 0, first = 0; from < the_transport.ranks; first += s->row->tokens[from++])
        for (int32_t to = 0; to < the_transport.ranks; to++)
            for (int64_t t = first, sent = 0; t < first + s->row->tokens[from]; t++) {
                const bool is_full = s->row->rows_per_peer && sent >= s->row->rows_per_peer;
                bool goes = false;
                for (double *id = ids.value + t * TOP_K; id < ids.value + (t + 1) * TOP_K; id++)
                    if (*id >= 0 && *id < EXPERTS && s->placement[(int)*id] == to) {
                        goes = true;
                        *id = is_full ? -1 : *id;
                    }
                sent += goes;
                dropped += goes && is_full && from == the_transport.rank;
            }
    return dropped;
}

static moe_tensor own_tokens(const share *s, moe_tensor all)
{
    return ref_slice(all, 0, s->first, s->tokens, 1);
}

static ref_matrix own_experts(const share *s, operand all)
{
    return ref_take_rows(ref_load(all.host), s->own, s->experts);
}

static operand own_weight(check *c, const share *s, operand all)
{
    const extent shape = dims3(s->experts, all.host.shape[1], all.host.shape[2]);
    return input_of(c, all.name, c->dtype, shape, ROWS, own_experts(s, all).value);
}

static void travel(check *c, const share *s, bool is_send, moe_exchange_args args)
{
    operand refused = {0};
    if (s->row->rows_per_peer)
        refused = output(c, "refused", MOE_I32, dims1(the_transport.ranks), DENSE);
    args.size = sizeof args;
    args.refused = refused.device;
    args.saved = s->saved;
    RUN(c, (is_send ? moe_exchange_send : moe_exchange_return)(s->exchange, &c->context, &args));
    if (refused.name)
        expect_exact(c, refused, (ref_matrix){0}, 0);
}

static operand zeros(check *c, moe_tensor like)
{
    const operand made = input(c, "zeros", like.dtype, dims2(like.shape[0], like.shape[1]), DENSE);
    fill_with(made.host, 0);
    return made;
}

static results train_in_parallel(check *c, const share *s, const problem *all)
{
    const int64_t rows = moe_exchange_rows(s->exchange);
    problem p = {.x = output(c, "rows", c->dtype, dims2(rows, HIDDEN), DENSE).device,
                 .ids = output(c, "row_ids", MOE_I32, dims2(rows, TOP_K), DENSE).device,
                 .weights = output(c, "row_w", check_real(c), dims2(rows, TOP_K), DENSE).device};
    const moe_tensor x = own_tokens(s, all->x);
    const moe_tensor weights = own_tokens(s, all->weights);
    travel(c, s, true, (moe_exchange_args){0, x, weights, p.x, p.weights, p.ids});
    p.d_y = output_like(c, "d_y's rows", p.x).device;
    travel(c, s, true, (moe_exchange_args){.x = own_tokens(s, all->d_y), .rows = p.d_y});

    p.gate_up = own_weight(c, s, all->gate_up);
    p.down = own_weight(c, s, all->down);
    const results local =
        s->experts ? train(c, &p) : (results){zeros(c, p.x), zeros(c, p.x), zeros(c, p.weights)};

    results r = local;
    r.y = output_like(c, "y", x);
    travel(c, s, false, (moe_exchange_args){.x = r.y.device, .rows = local.y.device});
    r.d_x = output_like(c, "d_x", x);
    r.d_weights = output_like(c, "d_weights", weights);
    travel(c, s, false,
           (moe_exchange_args){0, r.d_x.device, r.d_weights.device, local.d_x.device,
                               local.d_weights.device});
    return r;
}

static void compare(check *c, const share *s, const results *got, const results *want)
{
    const operand pairs[][2] = {
        {got->y, want->y}, {got->d_x, want->d_x}, {got->d_weights, want->d_weights}};
    c->zeros_allowed = s->tokens == 0 || s->row->ids == ABSENT;
    for (size_t i = 0; i < COUNT(pairs); i++)
        expect_close(c, pairs[i][0].name, pairs[i][0].host,
                     ref_load(own_tokens(s, pairs[i][1].host)), BY_TOKEN);
    if (s->experts == 0)
        return;
    c->zeros_allowed = s->row->ids == ABSENT;
    expect_close(c, "d_gate_up", got->d_gate_up.host, own_experts(s, want->d_gate_up), BY_ROW);
    expect_close(c, "d_down", got->d_down.host, own_experts(s, want->d_down), BY_ROW);
}

static void run(check *c, const void *data)
{
    const step_case *row = data;
    share s = share_out(c, row);
    int64_t tokens = 0;
    for (int32_t rank = 0; rank < the_transport.ranks; rank++)
        tokens += row->tokens[rank];
    const extent slots = dims2(tokens, TOP_K);
    const operand ids = input(c, "ids", MOE_I32, slots, ROWS);
    draw_ids(c, ids.host, EXPERTS, row->ids);
    const ref_matrix kept = ref_load(ids.host);
    const double want_dropped = drop_overflow(&s, kept);
    problem all = {.ids = input_of(c, "kept ids", MOE_I32, slots, ROWS, kept.value).device};
    all.x = random_input(c, "x", c->dtype, dims2(tokens, HIDDEN), ROWS, 1).device;
    all.d_y = random_input(c, "d_y", c->dtype, dims2(tokens, HIDDEN), ROWS, 1).device;
    all.weights = random_input(c, "weights", check_real(c), slots, ROWS, 1).device;
    all.gate_up = random_input(c, "gate_up", c->dtype, dims3(EXPERTS, 2 * WIDTH, HIDDEN), ROWS, .3);
    all.down = random_input(c, "down", c->dtype, dims3(EXPERTS, HIDDEN, WIDTH), ROWS, .3);
    const results want = train(c, &all);

    const moe_peers_args agreed = {sizeof agreed,
                                   row->placing == RUNS ? NULL : s.placement,
                                   EXPERTS,
                                   TOP_K,
                                   HIDDEN,
                                   c->dtype,
                                   row->rows_per_peer};
    moe_peers *peers = NULL;
    check_status(c, "moe_peers_open", moe_peers_open(&c->context, &the_transport, &agreed, &peers));
    check_status(c, "moe_exchange_open", moe_exchange_open(peers, &s.exchange));
    const operand dropped = output(c, "dropped", MOE_I32, dims1(1), DENSE);
    moe_exchange_plan_args plan = {sizeof plan, own_tokens(&s, ids.device), {0}, dropped.device};
    MEASURE(c, moe_exchange_plan(s.exchange, &c->context, &plan));
    s.saved = plan.saved = saved_output(c);
    RUN(c, moe_exchange_plan(s.exchange, &c->context, &plan));
    expect_values(c, dropped, &want_dropped, 0);
    const results got = train_in_parallel(c, &s, &all);
    compare(c, &s, &got, &want);
    moe_exchange_close(s.exchange);
    moe_peers_close(peers);
}

const case_table step_cases = CASE_TABLE("step", run, cases);
