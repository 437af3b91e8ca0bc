/* moe_experts_forward and moe_experts_backward. */
#include "cases.h"

#include <math.h>
#include <string.h>

#define GPT_OSS                                                                                    \
    {                                                                                              \
        {COLUMNS, BIAS}, GPT_OSS_ACTIVATION                                                        \
    }

/* Shapes are T, H, I, E, k. */
/* clang-format off */
static const experts_case cases[] = {
    {{"swiglu", ALL, SMALL}, {150, 72, 24, 5, 2}, RAGGED, INFERENCE},
    {{"gpt-oss", ALL, SMALL}, {150, 24, 40, 5, 2}, RAGGED, 0, GPT_OSS},
    {{"two-tensors", ALL, SMALL}, {90, 24, 16, 3, 3}, WILD, 0, {{ROWS, BIAS}, .two_tensors = true}, .int64_ids = true},
    {{"gelu", ALL, SMALL}, {30, 16, 24, 3, 2}, WILD, 0, {.activation = {.function = MOE_GELU}}},
    {{"gelu-tanh", ALL, SMALL}, {30, 16, 24, 3, 2}, WILD, 0, {{COLUMNS}, {.function = MOE_GELU_TANH}}},
    {{"relu-squared", ALL, SMALL}, {30, 16, 24, 3, 2}, WILD, 0, {{ROWS, BIAS}, {.function = MOE_RELU_SQUARED, .gating = MOE_GATE_NONE}}},
    {{"each-alone", BF16 | F32, SMALL}, {20, 16, 16, 2, 2}, WILD, EACH_ALONE, GPT_OSS},
    {{"weight-on-input", ALL, SMALL}, {30, 24, 16, 3, 2}, WILD, 0, {{ROWS, BIAS}}, .weight_on_input = true},
    {{"accumulate", ALL, SMALL}, {4, 16, 24, 6, 2}, WILD, 0, {{ROWS, BIAS, .fp32_grads = true, .accumulate = true}}},
    {{"live", COMMON, SMALL}, {30, 16, 16, 3, 2}, UNIFORM, INFERENCE, GPT_OSS, .live = 19},
    {{"none-live", COMMON, SMALL}, {5, 16, 16, 3, 2}, UNIFORM, INFERENCE, GPT_OSS, .live = -3},
    {{"capacity", COMMON, SMALL}, {30, 16, 16, 3, 2}, HOT, INFERENCE, .capacity = 9, .keep = MOE_KEEP_LARGEST_WEIGHT},
    {{"expert-map", COMMON, SMALL}, {30, 16, 16, 3, 4}, WILD, INFERENCE, .expert_map = true},
    {{"odd", ALL, SMALL, ODD}, {23, 33, 7, 3, 2}, WILD, INFERENCE, {{ROWS, BIAS}}, .slot_layout = COLUMNS},
    {{"odd-gpt-oss", ALL, SMALL, ODD}, {23, 7, 33, 3, 2}, WILD, 0, GPT_OSS, .slot_layout = SPREAD, .int64_ids = true},
    {{"width-1", ALL, SMALL, ODD}, {23, 1, 1, 3, 2}, UNIFORM, 0, {{ROWS, BIAS}}},
    {{"no-unit-stride", COMMON, SMALL}, {23, 16, 8, 3, 2}, WILD, 0, {{SPREAD, BIAS}}},
    {{"one-token", COMMON, SMALL}, {1, 72, 40, 6, 3}, UNIFORM, INFERENCE},
    {{"three-tokens", COMMON, SMALL}, {3, 40, 72, 4, 2}, WILD, INFERENCE, GPT_OSS},
    {{"invariant", COMMON, SMALL}, {140, 24, 16, 2, 2}, UNIFORM, INVARIANT | FORWARD_ONLY},
    {{"no-tokens", COMMON, SMALL}, {0, 16, 8, 3, 2}, UNIFORM, 0, GPT_OSS},
    {{"all-absent", COMMON, SMALL}, {5, 16, 8, 3, 2}, ABSENT, INFERENCE, GPT_OSS},
    {{"16-bit-weights", F32, SMALL}, {23, 24, 16, 3, 2}, WILD, INFERENCE, {{ROWS, BIAS, MOE_BF16}}},
    {{"stages", ALL, SMALL}, {30, 24, 16, 3, 2}, WILD, IN_STAGES, {{ROWS, BIAS}, .two_tensors = true}, .live = 27},
    {{"stages-on-input", BF16, SMALL}, {20, 16, 16, 2, 2}, WILD, IN_STAGES, {.activation = {.function = MOE_RELU_SQUARED, .gating = MOE_GATE_NONE}}, .weight_on_input = true},
    {{"stages-accumulate", BF16, SMALL}, {20, 16, 16, 2, 2}, WILD, IN_STAGES, {{ROWS, BIAS, .fp32_grads = true, .accumulate = true}}},
    {{"stages-adapters", BF16, SMALL}, {20, 32, 32, 2, 2}, WILD, IN_STAGES, {{.format = MOE_FORMAT_MXFP4, .rank = 8}}},
    {{"stages-no-tokens", BF16, SMALL}, {0, 16, 8, 3, 2}, UNIFORM, IN_STAGES, GPT_OSS},

    {{"tiles", ALL, NORMAL}, {300, 200, 136, 5, 2}, RAGGED, INFERENCE},
    {{"tiles-wide", COMMON, NORMAL}, {150, 72, 328, 5, 4}, RAGGED, .weights_dtype = MOE_BF16},
    {{"tiles-deep", COMMON, NORMAL}, {150, 704, 72, 6, 2}, RAGGED, .int64_ids = true},
    {{"tiles-whole", COMMON, NORMAL, PACKED}, {200, 256, 128, 2, 2}, UNIFORM, INFERENCE},
    {{"tiles-transposed", COMMON, NORMAL}, {300, 136, 200, 5, 2}, RAGGED, 0, {{COLUMNS}}},
    {{"tiles-interleaved", COMMON, NORMAL}, {200, 136, 200, 5, 2}, RAGGED, 0, {.activation = {.gating = MOE_GATE_INTERLEAVED}}},
    {{"tiles-gpt-oss", COMMON, NORMAL}, {300, 264, 136, 5, 2}, RAGGED, INFERENCE, GPT_OSS},
    {{"tiles-clamped", COMMON, NORMAL}, {150, 72, 200, 5, 2}, RAGGED, 0, {{ROWS, FP32_BIAS}, {.limit = 10}}, .weights_dtype = MOE_F16},
    {{"tiles-two-tensors", COMMON, NORMAL}, {200, 136, 200, 5, 2}, RAGGED, INFERENCE, {{ROWS, BIAS}, .two_tensors = true}},
    {{"tiles-two-transposed", COMMON, NORMAL}, {150, 200, 72, 5, 2}, RAGGED, 0, {{COLUMNS}, .two_tensors = true}},
    {{"tiles-gelu", BF16 | F32, NORMAL}, {150, 72, 136, 5, 2}, RAGGED, 0, {.activation = {.function = MOE_GELU}}},
    {{"tiles-gelu-tanh", COMMON, NORMAL}, {150, 72, 136, 5, 2}, RAGGED, 0, {.activation = {.function = MOE_GELU_TANH}}},
    {{"tiles-reglu", BF16 | F32, NORMAL}, {150, 72, 136, 5, 2}, RAGGED, 0, {{COLUMNS}, {.function = MOE_RELU, .limit = 4}}},
    {{"tiles-relu", BF16 | F32, NORMAL}, {150, 72, 264, 5, 2}, RAGGED, 0, {.activation = {.function = MOE_RELU, .gating = MOE_GATE_NONE}}},
    {{"tiles-ungated-silu", BF16 | F32, NORMAL}, {150, 72, 136, 5, 2}, RAGGED, 0, {{ROWS, BIAS}, {.gating = MOE_GATE_NONE, .alpha = 1.702}}},
    {{"tiles-each-alone", BF16 | F32, NORMAL}, {150, 72, 136, 5, 2}, RAGGED, EACH_ALONE, {{ROWS, BIAS}, .two_tensors = true}},
    {{"tiles-on-input", BF16 | F32, NORMAL}, {150, 136, 72, 5, 2}, RAGGED, EACH_ALONE | INFERENCE, {{COLUMNS}}, .weight_on_input = true},
    {{"on-input-seed-200862", BF16, NORMAL}, {511, 472, 88, 2, 1}, UNIFORM, .weight_on_input = true},
    {{"on-input-seed-200673", BF16, NORMAL}, {127, 136, 24, 85, 1}, UNIFORM, .weight_on_input = true},
    {{"on-input-long", HALVES, NORMAL}, {6000, 16, 40, 2, 1}, UNIFORM, 0, {.activation = {.function = MOE_RELU_SQUARED, .gating = MOE_GATE_NONE}}, .weight_on_input = true},
    {{"on-input-two-tensors", BF16, NORMAL}, {150, 72, 136, 5, 2}, RAGGED, 0, {{ROWS, BIAS}, .two_tensors = true}, .weight_on_input = true, .slot_layout = COLUMNS},
    {{"on-input-gpt-oss", F16, NORMAL, ODD}, {150, 72, 133, 5, 2}, RAGGED, 0, GPT_OSS, .weight_on_input = true, .weights_dtype = MOE_F16},
    {{"tiles-accumulate", COMMON, NORMAL}, {200, 72, 136, 6, 2}, RAGGED, 0, {{COLUMNS, BIAS, .accumulate = true}}},
    {{"tiles-fp32-grads", HALVES, NORMAL}, {200, 136, 72, 6, 2}, RAGGED, 0, {{ROWS, BIAS, .fp32_grads = true, .other_grad_layout = true}}},
    {{"tiles-stages", HALVES, NORMAL}, {200, 136, 72, 5, 2}, RAGGED, IN_STAGES},
    {{"tiles-live", COMMON, NORMAL}, {300, 72, 72, 4, 2}, UNIFORM, INFERENCE, GPT_OSS, .live = 211},
    {{"tiles-capacity", BF16 | F32, NORMAL}, {300, 72, 72, 4, 2}, HOT, .capacity = 130, .keep = MOE_KEEP_FIRST_CHOICES, .live = 9999},
    {{"tiles-expert-map", BF16 | F32, NORMAL}, {300, 72, 72, 4, 4}, WILD, .expert_map = true, .capacity = 70, .int64_ids = true},
    {{"tiles-invariant", ALL, NORMAL}, {150, 200, 136, 5, 2}, UNIFORM, INVARIANT | INFERENCE, GPT_OSS},
    {{"tiles-invariant-swiglu", COMMON, NORMAL}, {150, 704, 72, 4, 2}, UNIFORM, INVARIANT | FORWARD_ONLY},
    {{"tiles-odd", COMMON, NORMAL, ODD}, {150, 97, 133, 5, 2}, RAGGED, INFERENCE, GPT_OSS},
    {{"tiles-misaligned", COMMON, NORMAL, ODD}, {150, 72, 136, 5, 2}, RAGGED, INFERENCE},
    {{"tiles-16-bit-weights", F32, NORMAL}, {150, 136, 72, 5, 2}, RAGGED, 0, {{COLUMNS, BIAS, MOE_F16, .fp32_grads = true}}},
    {{"many-tiles", BF16 | F32, NORMAL}, {4200, 16, 16, 200, 8}, HOT},
    {{"many-experts", BF16 | F32, NORMAL}, {100, 16, 8, 1025, 22}, UNIFORM},
    {{"decode-1", ALL, NORMAL}, {1, 704, 200, 8, 4}, UNIFORM, INFERENCE},
    {{"decode-1-gpt-oss", COMMON, NORMAL}, {1, 328, 328, 6, 4}, UNIFORM, INFERENCE, GPT_OSS},
    {{"decode-3", COMMON, NORMAL}, {3, 328, 200, 4, 3}, WILD, INFERENCE, {{ROWS, BIAS}, .two_tensors = true}, .int64_ids = true},
    {{"decode-3-transposed", COMMON, NORMAL}, {3, 200, 328, 4, 2}, UNIFORM, FORWARD_ONLY, {{COLUMNS}}},
    {{"decode-16", COMMON, NORMAL}, {16, 328, 136, 12, 8}, UNIFORM, INFERENCE, .weights_dtype = MOE_BF16},
    {{"decode-16-gpt-oss", COMMON, NORMAL}, {16, 200, 200, 6, 4}, HOT, INFERENCE, GPT_OSS},
    {{"decode-31", COMMON, NORMAL}, {31, 200, 328, 5, 8}, WILD, INFERENCE, {{ROWS, BIAS}, GPT_OSS_ACTIVATION}},
    {{"decode-31-odd", COMMON, NORMAL, ODD}, {31, 97, 33, 5, 2}, WILD, INFERENCE, GPT_OSS},
    {{"decode-on-input", BF16 | F32, NORMAL}, {3, 200, 72, 4, 1}, UNIFORM, INFERENCE, .weight_on_input = true},
    {{"decode-relu-squared", BF16 | F32, NORMAL}, {3, 200, 72, 24, 22}, UNIFORM, INFERENCE, {.activation = {.function = MOE_RELU_SQUARED, .gating = MOE_GATE_NONE}}},
    {{"decode-hot-planned", HALVES, NORMAL}, {70, 136, 40, 300, 4}, HOT, INFERENCE, {{ROWS, BIAS}}},
    {{"decode-many-tiles", BF16, NORMAL}, {900, 64, 8, 1100, 2}, SKEWED, FORWARD_ONLY},
    {{"decode-128", COMMON, NORMAL}, {128, 136, 72, 64, 8}, UNIFORM, FORWARD_ONLY},
    {{"dense", ALL, NORMAL, .dense = true}, {300, 200, 136, 5, 2}, RAGGED, INFERENCE},
    {{"dense-gpt-oss", COMMON, NORMAL, .dense = true}, {300, 264, 136, 5, 4}, RAGGED, 0, GPT_OSS},
    {{"dense-on-input", HALVES, NORMAL, .dense = true}, {2000, 64, 40, 2, 1}, UNIFORM, .weight_on_input = true},
    {{"dense-decode", HALVES, NORMAL, .dense = true}, {3, 328, 200, 8, 4}, UNIFORM, INFERENCE},
    {{"miles", BF16, NORMAL, PACKED}, {64, 128, 256, 4, 2}, UNIFORM, 0, {{.fp32_grads = true, .accumulate = true}}, .weights_dtype = MOE_BF16},

    {{"long", BF16 | F32, LARGE, PACKED}, {65600, 32, 32, 4, 2}, HOT, 0, {{ROWS, BIAS}}},
    {{"qwen3-30b", BF16, LARGE, PACKED}, {8192, 2048, 768, 128, 8}, UNIFORM, SAMPLED | IN_STAGES},
    {{"qwen3-30b-decode", BF16, LARGE, PACKED}, {16, 2048, 768, 128, 8}, UNIFORM, SAMPLED | FORWARD_ONLY},
    {{"gpt-oss-test", BF16 | F32, LARGE, PACKED}, {4096, 2880, 2880, 8, 2}, HOT, SAMPLED, GPT_OSS},
    {{"fine-7b", F16, LARGE, PACKED}, {24576, 1536, 256, 128, 8}, UNIFORM, SAMPLED},
};
/* clang-format on */

typedef struct fixture {
    const experts_case *row;
    int64_t live;
    mlp *mlp;
    operand x, ids, weights, expert_map, d_y;
    moe_capacity capacity;
    moe_experts_args args;
    double rounded_bound; /* of y, if a kernel has quantised the activations */
    bool in_fp8;
} fixture;

static void note_kernel(void *user, const char *step, const char *kernel)
{
    (void)step;
    fixture *f = user;
    if (strstr(kernel, "fp8")) { /* the bounds of docs/quantised.md and docs/cpu.md */
        f->rounded_bound = 0.1;
        f->in_fp8 = true;
    }
    if (strstr(kernel, "int8"))
        f->rounded_bound = 0.03;
}

static void prepare(check *c, const experts_case *row, fixture *f)
{
    const model_shape s = row->shape;
    const extent slots = dims2(s.tokens, s.top_k);
    *f = (fixture){.row = row, .live = live_count(row->live, s.tokens)};
    f->mlp = mlp_new(c, false, row->mlp, s.experts, s.hidden, s.width);
    f->x = tokens_new(c, s.tokens, s.hidden);
    f->d_y = random_input(c, "d_y", c->dtype, dims2(s.tokens, s.hidden), ROWS, 2);
    f->ids = input(c, "ids", row->int64_ids ? MOE_I64 : MOE_I32, slots, row->slot_layout);
    f->weights = input(c, "weights", row->weights_dtype ? row->weights_dtype : check_real(c), slots,
                       row->slot_layout);
    draw_ids(c, f->ids.host, row->expert_map ? 2 * s.experts : s.experts, row->ids);
    if (row->weight_on_input &&
        !c->dense) /* z stays exact, though bf16 rounds w*x; some weights are 0 */
        draw_between(c, f->weights.host, 0, 1, row->mlp.parameters.rank ? 0.5 : 1. / 32);
    else
        draw_between(c, f->weights.host, 0.125, 1, 0);
    fill_rows_from(f->x.host, f->live, NAN);
    fill_rows_from(f->d_y.host, f->live, NAN);
    fill_rows_from(f->weights.host, f->live, NAN);
    if (row->expert_map)
        f->expert_map = expert_map_new(c, s.experts);
    f->capacity =
        (moe_capacity){.size = sizeof f->capacity, .rows = row->capacity, .keep = row->keep};
    f->args = (moe_experts_args){.size = sizeof f->args,
                                 .experts = &f->mlp->call,
                                 .capacity = row->capacity ? &f->capacity : NULL,
                                 .weight_on_input = row->weight_on_input,
                                 .x = f->x.device,
                                 .ids = f->ids.device,
                                 .weights = f->weights.device,
                                 .expert_map = f->expert_map.device,
                                 .live_tokens = live_input(c, row->live).device};
    c->context.flags = row->extras & INVARIANT ? MOE_BATCH_INVARIANT : 0;
    if (row->extras & (ALLOW_FP8 | ALLOW_INT8)) {
        c->context.flags |= row->extras & ALLOW_FP8 ? MOE_ALLOW_FP8 : MOE_ALLOW_INT8;
        c->context.trace = note_kernel;
        c->context.trace_user = f;
    }
    c->zeros_allowed = f->live == 0 || row->ids == ABSENT;
}

static ref_experts_result oracle(const check *c, const fixture *f, ref_wanted wanted, bool in_fp8,
                                 ref_plan *plan)
{
    const bool few = wanted == REF_BY_TOKEN;
    const ref_mlp view = mlp_view(f->mlp, wanted == REF_BY_EXPERT);
    const ref_matrix weights = load_tokens(f->weights.host, f->live, few);
    *plan = ref_plan_build(&(ref_plan_args){.ids = load_tokens(f->ids.host, f->live, few),
                                            .experts = f->row->shape.experts,
                                            .expert_map = ref_load(f->expert_map.host),
                                            .weights = weights,
                                            .capacity = f->row->capacity,
                                            .keep = f->row->keep});
    return ref_experts(&(ref_experts_args){plan, &view, c->dtype, f->row->weight_on_input, wanted,
                                           load_tokens(f->x.host, f->live, few), weights,
                                           load_tokens(f->d_y.host, f->live, few), in_fp8});
}

/* Over the whole of y, as one code that rounds the other way can move a token by several percent.
 */
static void expect_quantised_alike(check *c, const fixture *f, operand y)
{
    ref_plan plan;
    const ref_matrix want = oracle(c, f, REF_EVERYTHING, true, &plan).y;
    const int64_t count = want.rows * want.columns;
    expect_within(c, "y in FP8", moe_tensor_2d(ref_load(y.host).value, MOE_F64, 1, count),
                  ref_reshape(want, 1, count), BY_TOKEN, 0.015);
}

/* Inference, unless there is a place for the new `saved`. */
static operand forward(check *c, moe_experts_args args, moe_buffer *saved)
{
    const operand y = output(c, "y", c->dtype, dims2(args.x.shape[0], args.x.shape[1]), ROWS);
    args.y = y.device;
    args.saved = (moe_buffer){0};
    if (saved) {
        MEASURE(c, moe_experts_forward(&c->context, &args));
        *saved = args.saved = saved_output(c);
    }
    RUN(c, moe_experts_forward(&c->context, &args));
    return y;
}

static void expect_same_in_inference(check *c, const fixture *f, operand y)
{
    moe_experts_args args = f->args;
    c->stage = "inference";
    if (f->row->extras & INFERENCE)
        expect_same_bits(c, y.name, forward(c, args, NULL).host, y.host);
    c->stage = "part of the batch";
    for (int part = 0; f->row->extras & INVARIANT && part < BATCH_PARTS; part++) {
        args.x = batch_part(f->x.device, part);
        args.ids = batch_part(f->ids.device, part);
        args.weights = batch_part(f->weights.device, part);
        expect_same_bits(c, y.name, forward(c, args, NULL).host, batch_part(y.host, part));
    }
    c->stage = NULL;
}

static void backward(check *c, const fixture *f, const ref_experts_result *by_token,
                     const ref_projection_grads *by_expert, gradient_picker *picker)
{
    const model_shape s = f->row->shape;
    const bool sampled = f->row->extras & SAMPLED;
    operand d_x = {0};
    operand d_weights = {0};
    if (pick_gradient(picker))
        d_x = output(c, "d_x", c->dtype, dims2(s.tokens, s.hidden), ROWS);
    if (pick_gradient(picker))
        d_weights = output(c, "d_weights", f->weights.host.dtype, dims2(s.tokens, s.top_k),
                           f->row->slot_layout);
    const moe_experts_grads grads = {sizeof grads, mlp_ask(c, f->mlp, picker), f->d_y.device,
                                     d_x.device, d_weights.device};
    RUN(c, moe_experts_backward(&c->context, &f->args, &grads));
    expect_tokens(c, d_x, by_token->d_x, sampled);
    expect_slots(c, d_weights, by_token->d_weights, sampled);
    mlp_expect(c, f->mlp, by_expert, sampled);
    if (f->row->extras & IN_STAGES && picker->only == ALL_GRADIENTS) {
        experts_in_stages(c, f->row, f->args, f->mlp, f->d_y, d_x, d_weights);
        mlp_expect(c, f->mlp, by_expert, sampled);
    }
}

void experts_run(check *c, const void *data)
{
    const experts_case *row = data;
    const bool sampled = row->extras & SAMPLED;
    fixture f;
    ref_plan plan;
    prepare(c, row, &f);
    operand dropped = {0};
    if (row->capacity)
        dropped = output(c, "dropped", MOE_I32, dims1(1), DENSE);
    f.capacity.dropped = dropped.device;
    const operand y = forward(c, f.args, row->extras & FORWARD_ONLY ? NULL : &f.args.saved);
    const ref_experts_result want =
        oracle(c, &f, sampled ? REF_BY_TOKEN : REF_EVERYTHING, false, &plan);
    if (c->observer)
        c->observer->load(c->observer->user,
                          ref_plan_build(&(ref_plan_args){.ids = ref_load(f.ids.host),
                                                          .experts = row->shape.experts})
                              .demand);
    if (f.rounded_bound > 0)
        expect_within(c, y.name, y.host, want.y, BY_TOKEN, f.rounded_bound);
    else
        expect_tokens(c, y, want.y, sampled);
    if (f.in_fp8)
        expect_quantised_alike(c, &f, y);
    if (dropped.name)
        expect_exact(c, dropped, plan.dropped, 0);
    f.capacity.dropped = (moe_tensor){0};
    expect_same_in_inference(c, &f, y);
    if (row->extras & FORWARD_ONLY)
        return;

    const ref_experts_result by_expert =
        sampled ? oracle(c, &f, REF_BY_EXPERT, false, &plan) : want;
    for (gradient_picker picker = {ALL_GRADIENTS, 0}; next_gradients(c, &picker, row->extras);)
        backward(c, &f, &want, by_expert.grads, &picker);
}

const case_table experts_cases = CASE_TABLE("experts", experts_run, cases);
