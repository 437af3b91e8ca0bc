/* Checks the oracle itself: its rounding, a worked example, and every gradient against finite
 * differences. */
#include "reference.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define VALUES(...) ((const double[]){__VA_ARGS__})

enum { T = 5, H = 3, I = 2, E = 4, K = 2 };

static int failures;
static const char *subject;

static void expect(const char *what, double got, double want, double tolerance)
{
    if (got == want || fabs(got - want) <= tolerance)
        return;
    printf("FAIL %s: %s is %.12g, not %.12g\n", subject, what, got, want);
    failures++;
}

static void expect_all(const char *what, ref_matrix got, const double *want, int count)
{
    for (int i = 0; i < count; i++)
        expect(what, got.value[i], want[i], 1e-6);
}

static ref_matrix matrix_of(int64_t rows, int64_t columns, const double *values)
{
    return ref_load(moe_tensor_2d((void *)values, MOE_F64, rows, columns));
}

static void test_rounding(void)
{
    subject = "rounding";
    for (moe_dtype dtype = MOE_F16; dtype <= MOE_BF16; dtype++) {
        uint16_t bits[3];
        const moe_tensor t = moe_tensor_1d(bits, dtype, 3);
        for (unsigned low = 0; low < (dtype == MOE_F16 ? 0x7bffu : 0x7f7fu); low++) {
            bits[0] = (uint16_t)low;
            bits[1] = (uint16_t)(low + 1);
            ref_set(&t, 2, -ref_get(&t, 0));
            expect("a negated value", bits[2], low | 0x8000, 0);
            ref_set(&t, 2, (ref_get(&t, 0) + ref_get(&t, 1)) / 2);
            expect("a midpoint", bits[2], low + low % 2, 0);
        }
        ref_set(&t, 0, 1.5);
        expect("1.5", bits[0], dtype == MOE_F16 ? 0x3e00 : 0x3fc0, 0);
    }
    expect("an overflow", ref_round(MOE_F16, 65520), INFINITY, 0);
}

static void test_worked_example(void)
{
    subject = "the worked example";
    const ref_matrix logits =
        matrix_of(4, 4, VALUES(0, 1, -1, 2, 1, 1, 0, 1, .5, 2, -2, 0, -1, 0, -3, 3));
    const ref_matrix d_weights = matrix_of(4, 2, VALUES(3, 7, 1, 4, 2, 5, 6, 8));
    moe_routing routing = {.top_k = 2, .order = MOE_ORDER_ID};
    const ref_matrix ids = ref_route_ids(&routing, logits);
    const ref_plan plan = ref_plan_build(&(ref_plan_args){.ids = ids, .experts = 4});
    expect_all("offsets", plan.offsets, VALUES(0, 2, 6, 6, 8), 5);
    expect_all("row_to_slot", plan.row_to_slot, VALUES(2, 4, 0, 3, 5, 6, 1, 7), 8);
    expect_all("slot_to_row", plan.slot_to_row, VALUES(2, 6, 0, 3, 1, 4, 5, 7), 8);
    expect_all("block_pid_map", ref_tiles_build(&plan, 16, 1).block_pid_map, VALUES(0, 1, 3, -1),
               4);
    expect_all("sorted_token_ids", ref_blocks_build(&plan, 3).sorted_token_ids,
               VALUES(2, 4, 8, 0, 3, 5, 6, 8, 8, 1, 7, 8, 8, 8, 8, 8), 16);
    expect_all("d_logits", ref_route_backward(&routing, logits, ids, d_weights),
               VALUES(0, -.786448, 0, .786448), 4);
    routing.weighting = MOE_WEIGHTS_AS_SCORED;
    expect_all("plain d_logits", ref_route_backward(&routing, logits, ids, d_weights),
               VALUES(-.454723, -.525418, -.167283, 1.147424), 4);

    routing.order = MOE_ORDER_SCORE;
    ref_plan_args padded = {
        .ids = ref_route_ids(&routing, logits), .experts = 4, .capacity = 2, .padded = true};
    expect_all("lowest slots", ref_plan_build(&padded).slot_to_row,
               VALUES(6, 2, 0, 3, -1, 1, 7, -1), 8);
    padded.keep = MOE_KEEP_FIRST_CHOICES;
    expect_all("first choices", ref_plan_build(&padded).slot_to_row,
               VALUES(6, 3, 0, -1, 2, 1, 7, -1), 8);

    const ref_matrix tied = matrix_of(4, 2, VALUES(3, 1, 3, 1, 1, 0, 3, 1));
    const ref_matrix wrong = matrix_of(4, 2, VALUES(3, 1, 0, 1, 0, 1, 3, 1));
    expect("an exact tie", (double)ref_route_dispute(&routing, logits, tied, 0), 1, 0);
    expect("a near tie", (double)ref_route_dispute(&routing, logits, tied, 1e-6), -1, 0);
    expect("a wrong order", (double)ref_route_dispute(&routing, logits, wrong, 1e-6), 2, 0);
}

/* ---- Finite differences ---------------------------------------------------------------------- */

static moe_tensor random_tensor(int64_t a, int64_t b, int64_t c)
{
    static double phase;
    const ref_matrix m = ref_zeros(a * b, c);
    for (int64_t i = 0; i < a * b * c; i++) {
        phase++;
        m.value[i] = sin(phase * phase);
    }
    return moe_tensor_3d(m.value, MOE_F64, a, b, c);
}

static ref_matrix random_matrix(int64_t rows, int64_t columns)
{
    return ref_load(ref_select(random_tensor(1, rows, columns), 0));
}

static ref_projection random_projection(int64_t experts, int64_t out, int64_t in)
{
    const moe_tensor weight = random_tensor(experts, out, in);
    return (ref_projection){.weight = weight,
                            .bias = ref_select(random_tensor(1, experts, out), 0)};
}

static double inner(ref_matrix a, ref_matrix b)
{
    const int64_t count = a.rows * a.columns;
    return ref_row_dots(ref_reshape(a, 1, count), ref_reshape(b, 1, count)).value[0];
}

/* A scalar function of some operands, which it reads afresh each time. */
typedef struct objective {
    double (*value)(const void *args);
    const void *args;
} objective;

static void expect_slope(objective f, const char *what, double *variable, ref_matrix gradient)
{
    const double step = 1e-6;
    if (!variable)
        return;
    if (inner(gradient, gradient) < 1e-6)
        expect(what, 0, 1, 0); /* a gradient of zeros would show nothing */
    for (int64_t i = 0; i < gradient.rows * gradient.columns; i++) {
        const int64_t mark = ref_mark();
        const double original = variable[i];
        variable[i] = original + step;
        const double above = f.value(f.args);
        variable[i] = original - step;
        const double below = f.value(f.args);
        variable[i] = original;
        expect(what, gradient.value[i], (above - below) / (2 * step), 1e-6);
        ref_release(mark);
    }
}

static void expect_projection(objective f, ref_projection p, ref_projection_grads grads)
{
    expect_slope(f, "d_weight", p.weight.memory, grads.d_weight);
    expect_slope(f, "d_bias", p.bias.memory, grads.d_bias);
}

static ref_matrix some_ids(void)
{
    return matrix_of(T, K, VALUES(0, 1, 3, 0, -1, 2, 1, 1, 2, 3));
}

static double layer_value(const void *data)
{
    const ref_layer_args *args = data;
    const ref_layer_result result = ref_layer(args);
    return inner(result.y, args->routed.d_y) + inner(result.logits, args->d_logits);
}

static ref_mlp random_mlp(int64_t experts, moe_activation activation)
{
    ref_mlp mlp = {.activation = activation};
    mlp.part[REF_GATE] = random_projection(experts, I, H);
    if (activation.gating != MOE_GATE_NONE)
        mlp.part[REF_UP] = random_projection(experts, I, H);
    mlp.part[REF_DOWN] = random_projection(experts, H, I);
    return mlp;
}

/* The layer's gradients pass through those of routing, the activation and the experts. */
static void test_layer(moe_routing routing, moe_activation activation, bool weight_on_input)
{
    subject = "the layer";
    const ref_plan plan = ref_plan_build(&(ref_plan_args){.ids = some_ids(), .experts = E});
    const ref_mlp experts = random_mlp(E, activation);
    const ref_mlp shared = random_mlp(1, activation);
    ref_layer_args args = {.routed = {&plan, &experts, MOE_F64, weight_on_input, REF_EVERYTHING},
                           .routing = &routing,
                           .shared = &shared,
                           .ids = some_ids()};
    args.routed.x = random_matrix(T, H);
    args.routed.d_y = random_matrix(T, H);
    args.router = random_projection(1, E, H);
    args.shared_gate = random_projection(1, 1, H);
    args.d_logits = random_matrix(T, E);
    for (int e = 0; routing.score == MOE_SCORE_IDENTITY && e < E; e++)
        ref_set(&args.router.bias, e, 4); /* a caller's own scores are positive */
    const ref_layer_result result = ref_layer(&args);
    const objective f = {layer_value, &args};
    expect_slope(f, "d_x", args.routed.x.value, result.d_x);
    expect_projection(f, args.router, result.router);
    expect_projection(f, args.shared_gate, result.shared_gate);
    for (int part = 0; part < REF_PARTS; part++) {
        expect_projection(f, experts.part[part], result.experts[part]);
        expect_projection(f, shared.part[part], result.shared[part]);
    }
}

static double gemm_value(const void *data)
{
    const ref_gemm_args *args = data;
    return inner(ref_gemm(args).out, args->d_out);
}

static void test_gemm(moe_place in_at, moe_place out_at)
{
    subject = "the GEMM";
    const ref_plan plan = ref_plan_build(&(ref_plan_args){.ids = some_ids(), .experts = E});
    ref_gemm_args args = {&plan, random_projection(E, I, H), in_at, out_at};
    args.projection.lora_a = random_tensor(E, 2, H);
    args.projection.lora_b = random_tensor(E, I, 2);
    args.in = random_matrix(in_at == MOE_AT_TOKEN ? T : T * K, H);
    args.weights = random_matrix(T, K);
    args.d_out = random_matrix((int64_t)T * K, I);
    const ref_gemm_result result = ref_gemm(&args);
    const objective f = {gemm_value, &args};
    expect_slope(f, "d_in", args.in.value, result.d_in);
    expect_slope(f, "d_weights", args.weights.value, result.d_weights);
    expect_projection(f, args.projection, result.grads);
    ref_adapter_grads adapter = {0};
    ref_adapter_add(&adapter, args.projection.lora_a, args.projection.lora_b,
                    result.grads.d_weight);
    expect_slope(f, "d_lora_a", args.projection.lora_a.memory, adapter.d_lora_a);
    expect_slope(f, "d_lora_b", args.projection.lora_b.memory, adapter.d_lora_b);
}

typedef struct combine_args {
    ref_matrix rows, weights, d_y;
} combine_args;

static double combine_value(const void *data)
{
    const combine_args *args = data;
    return inner(ref_combine(args->rows, some_ids(), args->weights), args->d_y);
}

static void test_combine(void)
{
    subject = "combine";
    const combine_args args = {random_matrix(E, H), random_matrix(T, K), random_matrix(T, H)};
    args.weights.value[1] = 0;
    const ref_combine_grads grads =
        ref_combine_backward(args.rows, some_ids(), args.weights, args.d_y);
    const objective f = {combine_value, &args};
    expect_slope(f, "d_rows", args.rows.value, grads.d_rows);
    expect_slope(f, "d_weights", args.weights.value, grads.d_weights);
}

typedef struct losses_args {
    moe_score score;
    ref_matrix logits, counts;
} losses_args;

static double losses_value(const void *data)
{
    const losses_args *args = data;
    return 3 * ref_balance_loss(args->score, K, args->logits, args->counts, 0).loss.value[0] +
           2 * ref_z_loss(args->logits, 0).loss.value[0];
}

static void test_losses(moe_score score)
{
    subject = "the losses";
    const losses_args args = {score, random_matrix(T, E), matrix_of(1, E, VALUES(1, 5, 0, 4))};
    ref_add(args.logits, ref_constant(T, E, 1));
    const ref_matrix gradient = ref_balance_loss(score, K, args.logits, args.counts, 3).d_logits;
    ref_add(gradient, ref_z_loss(args.logits, 2).d_logits);
    expect_slope((objective){losses_value, &args}, "d_logits", args.logits.value, gradient);
    const ref_matrix even = ref_constant(1, E, (double)T * K / E);
    expect("an even load", ref_balance_loss(score, K, args.logits, even, 0).loss.value[0], 1,
           1e-12);
}

int main(void)
{
    const moe_activation activations[] = {
        {.function = MOE_SILU},
        {.function = MOE_SILU, .alpha = 1.702, .limit = 0.9, .up_offset = 1},
        {.function = MOE_GELU},
        {.function = MOE_GELU_TANH, .limit = 1.1},
        {.function = MOE_RELU},
        {.function = MOE_RELU_SQUARED, .gating = MOE_GATE_NONE},
        {.function = MOE_GELU, .gating = MOE_GATE_NONE},
        {.function = MOE_SILU, .gating = MOE_GATE_NONE}};
    test_rounding();
    test_worked_example();
    for (int i = 0; i < 16; i++)
        test_layer((moe_routing){.score = i % 4, .weighting = i / 4 % 2, .scale = 1.5},
                   activations[i % 8], i / 8);
    test_gemm(MOE_AT_TOKEN, MOE_AT_ROW);
    test_gemm(MOE_AT_ROW, MOE_AT_SLOT);
    test_combine();
    for (moe_score score = MOE_SCORE_SOFTMAX; score <= MOE_SCORE_IDENTITY; score++)
        test_losses(score);
    ref_release(0);
    printf("%d failures\n", failures);
    return failures ? EXIT_FAILURE : EXIT_SUCCESS;
}
