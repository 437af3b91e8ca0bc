/* moe_layer_forward and moe_layer_backward. */
#include "cases.h"

#include <math.h>

/* Shapes are T, H, I, E, k. */
/* clang-format off */
static const layer_case cases[] = {
    {{"softmax", ALL, SMALL}, {70, 40, 24, 4, 2}, INFERENCE},
    {{"biases", ALL, SMALL}, {33, 24, 16, 3, 2}, GPT_OSS_LAYER, .d_logits = true},
    {{"shared", ALL, SMALL}, {33, 24, 16, 3, 2}, INFERENCE, {SIGMOID}, .selection_bias = true, .shared_width = 24},
    {{"shared-gate", ALL, SMALL}, {33, 24, 16, 3, 2}, 0, {AS_SCORED}, .shared_width = 8, .shared_gate = true},
    {{"each-alone", BF16 | F32, SMALL}, {9, 16, 8, 2, 2}, EACH_ALONE, GPT_OSS_LAYER, .shared_width = 8, .shared_gate = true},
    {{"given-ids", COMMON, SMALL}, {33, 16, 16, 4, 3}, 0, .given_ids = true, .int64_ids = true},
    {{"live", COMMON, SMALL}, {33, 16, 16, 3, 2}, INFERENCE, GPT_OSS_LAYER, .shared_width = 8, .shared_gate = true, .d_logits = true, .live = 20},
    {{"none-live", COMMON, SMALL}, {5, 16, 16, 3, 2}, 0, GPT_OSS_LAYER, .shared_width = 8, .live = -1},
    {{"capacity", COMMON, SMALL}, {33, 16, 16, 3, 2}, .capacity = 13, .keep = MOE_KEEP_LARGEST_WEIGHT},
    {{"odd", ALL, SMALL, ODD}, {23, 33, 7, 5, 3}, INFERENCE, GPT_OSS_LAYER, .shared_width = 9, .shared_gate = true},
    {{"stages", BF16 | F32, SMALL}, {23, 16, 16, 3, 2}, IN_STAGES, GPT_OSS_LAYER, .shared_width = 8, .shared_gate = true, .d_logits = true, .live = 20},
    {{"one-token", COMMON, SMALL}, {1, 72, 24, 8, 3}, INFERENCE, .shared_width = 16},
    {{"no-tokens", COMMON, SMALL}, {0, 16, 8, 3, 2}, GPT_OSS_LAYER, .shared_width = 8, .shared_gate = true},

    {{"mixtral", ALL, NORMAL}, {300, 136, 72, 8, 2}, INFERENCE, .mlp = {.two_tensors = true}},
    {{"qwen3", COMMON, NORMAL, PACKED}, {200, 72, 24, 128, 8}, INFERENCE, .d_logits = true},
    {{"olmoe", BF16 | F32, NORMAL}, {100, 72, 40, 64, 8}, 0, {AS_SCORED}, .router = {COLUMNS}},
    {{"qwen3-next", COMMON, NORMAL}, {150, 136, 40, 16, 4}, INFERENCE, .shared_width = 200, .shared_gate = true},
    {{"gpt-oss", ALL, NORMAL}, {300, 136, 136, 8, 2}, INFERENCE, GPT_OSS_LAYER},
    {{"deepseek-v2", BF16 | F32, NORMAL}, {100, 72, 24, 160, 6}, 0, {AS_SCORED, .groups = 8, .keep_groups = 3, .group_score = MOE_GROUP_MAX, .scale = 16}, .shared_width = 48},
    {{"deepseek-v3", COMMON, NORMAL}, {100, 72, 24, 256, 8}, 0, {SIGMOID, .groups = 8, .keep_groups = 4, .scale = 2.5}, .selection_bias = true, .shared_width = 24},
    {{"deepseek-v4", BF16 | F32, NORMAL}, {150, 72, 40, 32, 6}, 0, {.score = MOE_SCORE_SQRT_SOFTPLUS, .scale = 1.5}, {.activation = {.limit = 10}}, .selection_bias = true, .shared_width = 40},
    {{"deepseek-v4-hash", BF16 | F32, NORMAL}, {150, 72, 40, 32, 6}, 0, {.score = MOE_SCORE_SQRT_SOFTPLUS, .scale = 1.5}, {.activation = {.limit = 10}}, .given_ids = true, .shared_width = 40},
    {{"nemotron-h", BF16 | F32, NORMAL}, {60, 72, 40, 64, 22}, 0, {SIGMOID, .scale = 5}, {.activation = {.function = MOE_RELU_SQUARED, .gating = MOE_GATE_NONE}}, .selection_bias = true, .shared_width = 72},
    {{"llama-4", COMMON, NORMAL}, {300, 136, 72, 16, 1}, INFERENCE, {SIGMOID, AS_SCORED}, {{COLUMNS}}, .weight_on_input = true, .shared_width = 72},
    {{"gemma-4", BF16 | F32, NORMAL}, {100, 72, 88, 32, 8}, 0, {.order = MOE_ORDER_ID}, {.activation = {.function = MOE_GELU_TANH}}},
    {{"switch", BF16 | F32, NORMAL}, {300, 72, 136, 8, 1}, 0, {AS_SCORED}, {.activation = {.function = MOE_RELU, .gating = MOE_GATE_NONE}}, .capacity = 36},
    {{"accumulate", COMMON, NORMAL}, {150, 72, 72, 8, 2}, .mlp = {{ROWS, BIAS, .fp32_grads = true, .accumulate = true}}, .router = {ROWS, BIAS, .fp32_grads = true, .accumulate = true}, .shared_width = 72, .shared_gate = true},
    {{"tiles-live", BF16 | F32, NORMAL}, {300, 72, 72, 8, 2}, INFERENCE, GPT_OSS_LAYER, .shared_width = 72, .live = 131},
    {{"invariant", COMMON, NORMAL}, {150, 328, 72, 8, 2}, INVARIANT | INFERENCE, .shared_width = 72, .shared_gate = true},
    {{"decode-3", COMMON, NORMAL}, {3, 328, 136, 8, 4}, INFERENCE, GPT_OSS_LAYER},
    {{"decode-16", COMMON, NORMAL}, {16, 200, 72, 24, 8}, INFERENCE, .shared_width = 136, .shared_gate = true},
    {{"long", BF16 | F32, NORMAL}, {9001, 24, 8, 8, 2}, .router = {ROWS, BIAS}},
    {{"16-bit-weights", F32, NORMAL}, {70, 72, 40, 8, 2}, .mlp = {{.dtype = MOE_BF16}}, .router = {.dtype = MOE_BF16}, .shared_width = 24},

    {{"gpt-oss-test", BF16 | F32, LARGE, PACKED}, {4096, 2880, 2880, 8, 2}, SAMPLED, GPT_OSS_LAYER},
    {{"qwen3.5-35b", BF16, LARGE, PACKED}, {8192, 2048, 512, 256, 8}, SAMPLED, .shared_width = 512, .shared_gate = true},
};
/* clang-format on */

typedef struct fixture {
    const layer_case *row;
    int64_t live;
    mlp *mlp, *shared;
    projection router, shared_gate;
    operand x, d_y, d_logits;
    operand y, logits, ids, weights, counts, dropped;
    routing_pair routing;
    moe_capacity capacity;
    moe_layer_args args;
} fixture;

static void prepare(check *c, const layer_case *row, fixture *f)
{
    const model_shape s = row->shape;
    *f = (fixture){.row = row, .live = live_count(row->live, s.tokens)};
    f->mlp = mlp_new(c, false, row->mlp, s.experts, s.hidden, s.width);
    f->router = projection_new(c, "router", row->router, dims2(s.experts, s.hidden), 1, 0);
    if (row->shared_width)
        f->shared = mlp_new(c, true, row->mlp, 0, s.hidden, row->shared_width);
    if (row->shared_gate)
        f->shared_gate = projection_new(c, "shared_gate", row->router, dims2(1, s.hidden), 1, 0);
    f->x = tokens_new(c, s.tokens, s.hidden);
    f->d_y = random_input(c, "d_y", c->dtype, dims2(s.tokens, s.hidden), ROWS, 2);
    if (row->d_logits)
        f->d_logits =
            random_input(c, "d_logits", check_real(c), dims2(s.tokens, s.experts), ROWS, 1);
    fill_rows_from(f->x.host, f->live, NAN);
    fill_rows_from(f->d_y.host, f->live, NAN);
    fill_rows_from(f->d_logits.host, f->live, NAN);
    f->routing = routing_new(c, row->routing, s, row->selection_bias,
                             !row->given_ids  ? 0
                             : row->int64_ids ? MOE_I64
                                              : MOE_I32);
    f->capacity =
        (moe_capacity){.size = sizeof f->capacity, .rows = row->capacity, .keep = row->keep};
    f->args = (moe_layer_args){.size = sizeof f->args,
                               .router = &f->router.call,
                               .routing = &f->routing.device,
                               .experts = &f->mlp->call,
                               .shared = f->shared ? &f->shared->call : NULL,
                               .shared_gate = row->shared_gate ? &f->shared_gate.call : NULL,
                               .capacity = row->capacity ? &f->capacity : NULL,
                               .weight_on_input = row->weight_on_input,
                               .x = f->x.device,
                               .live_tokens = live_input(c, row->live).device};
    c->context.flags = row->extras & INVARIANT ? MOE_BATCH_INVARIANT : 0;
    c->zeros_allowed = f->live == 0;
}

static void forward_with_every_output(check *c, fixture *f)
{
    const model_shape s = f->row->shape;
    const extent slots = dims2(s.tokens, s.top_k);
    moe_layer_args args = f->args;
    f->y = output(c, "y", c->dtype, dims2(s.tokens, s.hidden), ROWS);
    f->logits = output(c, "logits", check_real(c), dims2(s.tokens, s.experts), ROWS);
    f->ids = output(c, "ids", f->row->int64_ids ? MOE_I64 : MOE_I32, slots, ROWS);
    f->weights = output(c, "weights", check_real(c), slots, ROWS);
    f->counts = output(c, "counts", MOE_I32, dims1(s.experts), DENSE);
    if (f->row->capacity)
        f->dropped = output(c, "dropped", MOE_I32, dims1(1), DENSE);
    f->capacity.dropped = f->dropped.device;
    args.y = f->y.device;
    args.logits = f->logits.device;
    args.ids = f->ids.device;
    args.weights = f->weights.device;
    args.counts = f->counts.device;
    if (!(f->row->extras & FORWARD_ONLY)) {
        MEASURE(c, moe_layer_forward(&c->context, &args));
        f->args.saved = args.saved = saved_output(c);
    }
    RUN(c, moe_layer_forward(&c->context, &args));
    f->capacity.dropped = (moe_tensor){0};
}

/* The plan follows the library's choices, which are checked first. */
static ref_plan plan_of(const fixture *f, bool few)
{
    return ref_plan_build(&(ref_plan_args){.ids = load_tokens(f->ids.host, f->live, few),
                                           .experts = f->row->shape.experts,
                                           .weights = load_tokens(f->weights.host, f->live, few),
                                           .capacity = f->row->capacity,
                                           .keep = f->row->keep});
}

static void expect_routing(check *c, const fixture *f)
{
    const ref_projection router = projection_view(&f->router);
    const ref_matrix logits = ref_project(&router, 0, load_tokens(f->x.host, f->live, false));
    expect_within(c, f->logits.name, first_rows(f->logits.host, f->live), logits, BY_TOKEN,
                  accuracy_bound(check_real(c)));
    expect_choices(c, &f->routing.host, logits, f->ids, f->weights, true);
    const ref_plan plan = plan_of(f, false);
    expect_exact(c, f->counts, plan.demand, 0);
    if (f->dropped.name)
        expect_exact(c, f->dropped, plan.dropped, 0);
    if (c->observer)
        c->observer->load(c->observer->user, plan.demand);
}

static ref_layer_result oracle(const check *c, const fixture *f, ref_wanted wanted)
{
    const bool few = wanted == REF_BY_TOKEN;
    const ref_plan plan = plan_of(f, few);
    const ref_mlp routed = mlp_view(f->mlp, wanted == REF_BY_EXPERT);
    const ref_mlp shared = f->shared ? mlp_view(f->shared, wanted == REF_BY_EXPERT) : routed;
    return ref_layer(&(ref_layer_args){.routed = {.plan = &plan,
                                                  .mlp = &routed,
                                                  .storage = c->dtype,
                                                  .weight_on_input = f->row->weight_on_input,
                                                  .wanted = wanted,
                                                  .x = load_tokens(f->x.host, f->live, few),
                                                  .d_y = load_tokens(f->d_y.host, f->live, few)},
                                       .routing = &f->routing.host,
                                       .router = projection_view(&f->router),
                                       .shared = f->shared ? &shared : NULL,
                                       .shared_gate = projection_view(&f->shared_gate),
                                       .ids = load_tokens(f->ids.host, f->live, few),
                                       .d_logits = load_tokens(f->d_logits.host, f->live, few)});
}

static void expect_same_inference(check *c, const fixture *f, moe_tensor x, moe_tensor want)
{
    const operand y = output(c, "y", c->dtype, dims2(x.shape[0], x.shape[1]), ROWS);
    moe_layer_args args = f->args;
    args.saved = (moe_buffer){0};
    args.x = x;
    args.y = y.device;
    RUN(c, moe_layer_forward(&c->context, &args));
    expect_same_bits(c, y.name, y.host, want);
}

static void backward(check *c, fixture *f, const ref_layer_result *by_token,
                     const ref_layer_result *by_expert, gradient_picker *picker)
{
    const model_shape s = f->row->shape;
    const bool sampled = f->row->extras & SAMPLED;
    operand d_x = {0};
    if (pick_gradient(picker))
        d_x = output(c, "d_x", c->dtype, dims2(s.tokens, s.hidden), ROWS);
    moe_layer_grads grads = {.size = sizeof grads,
                             .d_y = f->d_y.device,
                             .d_logits = f->d_logits.device,
                             .d_x = d_x.device};
    grads.router = projection_ask(c, &f->router, picker);
    grads.experts = mlp_ask(c, f->mlp, picker);
    grads.shared = f->shared ? mlp_ask(c, f->shared, picker) : NULL;
    grads.shared_gate = projection_ask(c, &f->shared_gate, picker);
    RUN(c, moe_layer_backward(&c->context, &f->args, &grads));
    expect_tokens(c, d_x, by_token->d_x, sampled);
    projection_expect(c, &f->router, by_expert->router, accuracy_bound(c->dtype));
    projection_expect(c, &f->shared_gate, by_expert->shared_gate, accuracy_bound(c->dtype));
    mlp_expect(c, f->mlp, by_expert->experts, sampled);
    if (f->shared)
        mlp_expect(c, f->shared, by_expert->shared, sampled);
    if (f->row->extras & IN_STAGES && picker->only == ALL_GRADIENTS)
        layer_in_stages(c, f->row, f->args, f->mlp, grads, d_x);
}

void layer_run(check *c, const void *data)
{
    const layer_case *row = data;
    const bool sampled = row->extras & SAMPLED;
    fixture f;
    prepare(c, row, &f);
    forward_with_every_output(c, &f);
    expect_routing(c, &f);
    const ref_layer_result want = oracle(c, &f, sampled ? REF_BY_TOKEN : REF_EVERYTHING);
    expect_tokens(c, f.y, want.y, sampled);

    c->stage = "inference";
    if (row->extras & INFERENCE)
        expect_same_inference(c, &f, f.x.device, f.y.host);
    c->stage = "part of the batch";
    for (int part = 0; row->extras & INVARIANT && part < BATCH_PARTS; part++)
        expect_same_inference(c, &f, batch_part(f.x.device, part), batch_part(f.y.host, part));
    c->stage = NULL;
    if (row->extras & FORWARD_ONLY)
        return;

    const ref_layer_result by_expert = sampled ? oracle(c, &f, REF_BY_EXPERT) : want;
    for (gradient_picker picker = {ALL_GRADIENTS, 0}; next_gradients(c, &picker, row->extras);)
        backward(c, &f, &want, &by_expert, &picker);
}

const case_table layer_cases = CASE_TABLE("layer", layer_run, cases);
