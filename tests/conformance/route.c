/* moe_route_forward and moe_route_backward. */
#include "cases.h"

#include <math.h>

#define SOFTPLUS .score = MOE_SCORE_SQRT_SOFTPLUS
#define BY_ID .order = MOE_ORDER_ID

/* Shapes are T, E, k. */
/* clang-format off */
static const route_case cases[] = {
    {{"softmax", ALL, SMALL}, {37, 8, 2}},
    {{"as-scored", ALL, SMALL}, {37, 60, 4}, {AS_SCORED, .scale = 1.5}, .int64_ids = true},
    {{"by-id", ALL, SMALL}, {19, 33, 5}, {BY_ID}, .narrow_weights = true},
    {{"sigmoid", ALL, SMALL}, {19, 16, 1}, {SIGMOID, AS_SCORED}},
    {{"sigmoid-bias", ALL, SMALL}, {19, 72, 6}, {SIGMOID, .scale = 2.5}, .selection_bias = true},
    {{"softmax-bias", ALL, SMALL}, {19, 24, 3}, .selection_bias = true},
    {{"softplus", ALL, SMALL}, {19, 40, 6}, {SOFTPLUS, .scale = 1.5}, .selection_bias = true},
    {{"softplus-as-scored", ALL, SMALL}, {19, 40, 3}, {SOFTPLUS, AS_SCORED, .scale = -2}},
    {{"identity", ALL, SMALL}, {19, 12, 3}, {.score = MOE_SCORE_IDENTITY}},
    {{"identity-as-scored", ALL, SMALL}, {19, 12, 12}, {.score = MOE_SCORE_IDENTITY, AS_SCORED}},
    {{"groups-max", ALL, SMALL}, {19, 30, 4}, {AS_SCORED, .groups = 6, .keep_groups = 2, .group_score = MOE_GROUP_MAX}},
    {{"groups-top2", ALL, SMALL}, {19, 64, 6}, {SIGMOID, BY_ID, .groups = 4, .keep_groups = 2}, .selection_bias = true},
    {{"groups-softmax-top2", ALL, SMALL}, {19, 35, 7}, {.groups = 5}},
    {{"given", ALL, SMALL}, {37, 9, 3}, .given_ids = true, .int64_ids = true},
    {{"given-as-scored", ALL, SMALL}, {37, 9, 3}, {AS_SCORED}, .given_ids = true},
    {{"given-many", COMMON, SMALL}, {9, 5, 70}, {SIGMOID}, .given_ids = true},
    {{"ties", COMMON, SMALL}, {19, 130, 9}, .step = 2},
    {{"many-ties", COMMON, SMALL}, {5, 150, 71}, .step = 2},
    {{"live", ALL, SMALL}, {37, 16, 4}, .live = 21},
    {{"none-live", COMMON, SMALL}, {5, 16, 4}, {AS_SCORED}, .live = -1},
    {{"no-tokens", COMMON, SMALL}, {0, 16, 4}},
    {{"odd", ALL, SMALL, ODD}, {23, 67, 33}, {AS_SCORED}, .slot_layout = COLUMNS},
    {{"spread", COMMON, SMALL, ODD}, {23, 3, 2}, .slot_layout = SPREAD, .int64_ids = true},
    {{"wide", COMMON, SMALL}, {3, 1025, 3}, {AS_SCORED}},

    {{"wider", ALL, NORMAL}, {9, 4097, 8}, {AS_SCORED}},
    {{"widest", BF16 | F32, NORMAL}, {3, 65535, 4}, {AS_SCORED, BY_ID}},
    {{"largest-k", BF16 | F32, NORMAL}, {3, 1100, 1024}},
    {{"largest-k-by-id", F32, NORMAL}, {3, 2000, 1024}, {SIGMOID, BY_ID}, .selection_bias = true},
    {{"many-groups", F32, NORMAL}, {9, 2100, 16}, {SIGMOID, .groups = 300, .keep_groups = 70}, .selection_bias = true},
    {{"many-tokens", BF16, NORMAL}, {70001, 4, 2}},
    {{"vllm-1", F32, NORMAL, PACKED}, {1, 256, 8}},
    {{"vllm-1-as-scored", F32, NORMAL, PACKED}, {1, 256, 8}, {AS_SCORED}},
    {{"vllm-32", F32, NORMAL, PACKED}, {32, 256, 8}},
    {{"vllm-32-as-scored", F32, NORMAL, PACKED}, {32, 256, 8}, {AS_SCORED}},
    {{"qwen3", COMMON, NORMAL, PACKED}, {301, 128, 8}},
    {{"qwen3-next", COMMON, NORMAL, PACKED}, {301, 512, 10}},
    {{"deepseek-v2", COMMON, NORMAL, PACKED}, {301, 160, 6}, {AS_SCORED, .groups = 8, .keep_groups = 3, .group_score = MOE_GROUP_MAX, .scale = 16}},
    {{"deepseek-v3", COMMON, NORMAL, PACKED}, {301, 256, 8}, {SIGMOID, .groups = 8, .keep_groups = 4, .scale = 2.5}, .selection_bias = true},
    {{"deepseek-v4", COMMON, NORMAL, PACKED}, {301, 256, 6}, {SOFTPLUS, .scale = 1.5}, .selection_bias = true},
    {{"kimi-k2", COMMON, NORMAL, PACKED}, {301, 384, 8}, {SIGMOID, .scale = 2.827}, .selection_bias = true},
    {{"nemotron-h", COMMON, NORMAL, PACKED}, {301, 512, 22}, {SIGMOID, .scale = 5}, .selection_bias = true},
};
/* clang-format on */

chosen_ids route_both_ways(check *c, const route_case *row)
{
    const model_shape s = {
        .tokens = row->shape.tokens, .experts = row->shape.experts, .top_k = row->shape.top_k};
    const extent slots = dims2(s.tokens, s.top_k);
    const int64_t live = live_count(row->live, s.tokens);
    const moe_dtype id_type = row->int64_ids ? MOE_I64 : MOE_I32;
    const moe_dtype weight_type = row->narrow_weights ? c->dtype : check_real(c);
    const routing_pair routing =
        routing_new(c, row->routing, s, row->selection_bias, row->given_ids ? id_type : 0);
    const operand logits = input(c, "logits", c->dtype, dims2(s.tokens, s.experts), ROWS);
    if (row->routing.score == MOE_SCORE_IDENTITY)
        draw_between(c, logits.host, 0.1, 1, 0);
    else
        draw_between(c, logits.host, -4, 4, row->step);
    fill_rows_from(logits.host, live, INFINITY);
    fill_rows_from(routing.host.given_ids, live, -99999);
    c->zeros_allowed = live == 0;

    const chosen_ids out = {output(c, "ids", id_type, slots, row->slot_layout),
                            live_input(c, row->live)};
    const operand weights = output(c, "weights", weight_type, slots, row->slot_layout);
    const moe_route_args args = {sizeof args,     &routing.device, logits.device,
                                 out.live.device, out.ids.device,  weights.device};
    RUN(c, moe_route_forward(&c->context, &args));
    const ref_matrix z = load_tokens(logits.host, live, false);
    expect_choices(c, &routing.host, z, out.ids, weights, false);
    if (row->forward_only)
        return out;

    const operand d_weights = random_input(c, "d_weights", weight_type, slots, row->slot_layout, 2);
    const operand d_logits = output(c, "d_logits", c->dtype, dims2(s.tokens, s.experts), ROWS);
    const moe_route_grads grads = {sizeof grads, d_weights.device, d_logits.device};
    fill_rows_from(d_weights.host, live, NAN);
    RUN(c, moe_route_backward(&c->context, &args, &grads));
    expect_close(c, d_logits.name, d_logits.host,
                 ref_route_backward(&routing.host, z, load_tokens(out.ids.host, live, false),
                                    load_tokens(d_weights.host, live, false)),
                 BY_TOKEN);
    return out;
}

void route_run(check *c, const void *row)
{
    route_both_ways(c, row);
}

const case_table route_cases = CASE_TABLE("route", route_run, cases);
