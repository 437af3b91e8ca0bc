/* Routing inputs that are known to trip kernels up, with answers worked out without the oracle. */
#include "cases.h"

#include <math.h>

typedef struct choice_case {
    case_head head;
    routing_shape shape;
    moe_routing routing;
    const double *logits; /* or else from `logit` */
    double (*logit)(int64_t expert, int64_t experts);
    const double *bias;
    const double *ids; /* or else from `id` */
    double (*id)(int64_t choice, int64_t experts);
    const double *weights; /* optional */
    bool finite;           /* the weights and the logits' gradient must be */
} choice_case;

static double zero(int64_t expert, int64_t experts)
{
    return 0. * (double)(expert + experts);
}

static double far_below(int64_t expert, int64_t experts)
{
    return zero(expert, experts) - 200;
}

static double rising(int64_t expert, int64_t experts)
{
    return -2 - (double)(experts - 1 - expert) / 8;
}

static double non_finite(int64_t expert, int64_t experts)
{
    return expert == 40 || expert == 9 ? NAN : expert == 3 ? INFINITY : rising(expert, experts);
}

static double masked(int64_t expert, int64_t experts)
{
    return expert == experts - 1 ? 0 : -INFINITY;
}

static double scattered(int64_t expert, int64_t experts)
{
    return (double)(37 * expert % experts);
}

static double from_first(int64_t choice, int64_t experts)
{
    return (double)(choice % experts);
}

static double from_last(int64_t choice, int64_t experts)
{
    return (double)(experts - 1 - choice);
}

static double unscattered(int64_t choice, int64_t experts)
{
    return (double)(38 * (choice + 1) % experts);
}

/* clang-format off */
static const choice_case cases[] = {
    {{"non-finite-logits", ALL, SMALL}, {5, 4, 2},
     .logits = VALUES(0, 1, 2, 3, NAN, NAN, NAN, NAN, -INFINITY, -INFINITY, -INFINITY, -INFINITY,
                      INFINITY, 0, INFINITY, 0, NAN, 1, NAN, 2),
     .ids = VALUES(3, 2, 0, 1, 0, 1, 0, 2, 0, 2),
     .weights = VALUES(.7310586, .2689414, NAN, NAN, NAN, NAN, NAN, NAN, NAN, NAN)},
    {{"non-finite-wide", ALL, SMALL}, {1, 601, 4}, .logit = non_finite, .ids = VALUES(9, 40, 3, 600)},
    {{"non-finite-wider", ALL, SMALL}, {1, 5000, 4}, .logit = non_finite, .ids = VALUES(9, 40, 3, 4999)},
    {{"masked-wide", ALL, SMALL}, {1, 601, 3}, .logit = masked, .ids = VALUES(600, 0, 1), .weights = VALUES(1, 0, 0)},
    {{"non-finite-bias", ALL, SMALL}, {1, 4, 3}, {SIGMOID}, .logit = zero,
     .bias = VALUES(-INFINITY, 0, -INFINITY, -INFINITY), .ids = VALUES(1, 0, 2), .finite = true},
    {{"ties", ALL, SMALL}, {1, 6, 2}, .logits = VALUES(1, 5, 5, 5, 0, 5), .ids = VALUES(1, 2)},
    {{"all-tied", ALL, SMALL}, {2, 384, 8}, .logit = zero, .id = from_first},
    {{"last-bit", F32 | F64, SMALL}, {2, 4, 2}, .ids = VALUES(3, 1, 0, 3),
     .logits = VALUES(1, 1 + 0x1p-23, 0, 1 + 0x1p-22, 5, -1 - 0x1p-23, -2, -1)},
    {{"signed-zeros", ALL, SMALL}, {1, 2, 1}, .logits = VALUES(-0., 0.), .ids = VALUES(0)},
    {{"negative-groups", ALL, SMALL}, {1, 8, 2}, {SIGMOID, .groups = 2, .keep_groups = 1}, .logit = zero,
     .bias = VALUES(-1, -1.1, -1.2, -1.3, -2, -2.1, -2.2, -2.3), .ids = VALUES(0, 1)},
    {{"underflow-sigmoid", ALL, SMALL}, {2, 8, 2}, {SIGMOID}, .logit = far_below, .id = from_first, .finite = true},
    {{"underflow-softplus", ALL, SMALL}, {2, 8, 2}, {.score = MOE_SCORE_SQRT_SOFTPLUS}, .logit = far_below, .id = from_first, .finite = true},
    {{"experts-3", ALL, SMALL}, {1, 3, 2}, .logit = rising, .id = from_last, .finite = true},
    {{"experts-60", ALL, SMALL}, {1, 60, 2}, .logit = rising, .id = from_last, .finite = true},
    {{"experts-257", ALL, SMALL}, {1, 257, 2}, .logit = rising, .id = from_last, .finite = true},
    {{"experts-384", ALL, SMALL}, {1, 384, 2}, .logit = rising, .id = from_last, .finite = true},
    {{"experts-1025", ALL, SMALL}, {1, 1025, 2}, .logit = rising, .id = from_last, .finite = true},
    {{"experts-4097", ALL, SMALL}, {1, 4097, 2}, .logit = rising, .id = from_last, .finite = true},
    {{"k-6", ALL, SMALL}, {1, 67, 6}, .logit = scattered, .id = unscattered},
    {{"k-33", ALL, SMALL}, {1, 67, 33}, .logit = scattered, .id = unscattered},
    {{"k-67", ALL, SMALL}, {1, 67, 67}, .logit = scattered, .id = unscattered, .finite = true},
    {{"worked", ALL, SMALL}, {4, 4, 2}, {.order = MOE_ORDER_ID},
     .logits = VALUES(0, 1, -1, 2, 1, 1, 0, 1, .5, 2, -2, 0, -1, 0, -3, 3),
     .ids = VALUES(1, 3, 0, 1, 0, 1, 1, 3),
     .weights = VALUES(.2689414, .7310586, .5, .5, .1824255, .8175745, .0474259, .9525741)},
};
/* clang-format on */

static void expect_finite(check *c, operand got)
{
    const ref_matrix m = ref_load(got.host);
    for (int64_t i = 0; i < m.rows * m.columns; i++)
        if (!isfinite(m.value[i])) {
            check_fail(c, "%s element %lld is %g", got.name, (long long)i, m.value[i]);
            return;
        }
}

static const double *tabulate(double (*formula)(int64_t, int64_t), extent shape, int64_t experts)
{
    const ref_matrix m = ref_zeros(shape.size[0], shape.size[1]);
    for (int64_t i = 0; i < m.rows * m.columns; i++)
        m.value[i] = formula(i % m.columns, experts);
    return m.value;
}

static void run(check *c, const void *data)
{
    const choice_case *row = data;
    const int64_t experts = row->shape.experts;
    const extent scores = dims2(row->shape.tokens, experts);
    const extent slots = dims2(row->shape.tokens, row->shape.top_k);
    moe_routing routing = row->routing;
    routing.size = sizeof routing;
    routing.top_k = row->shape.top_k;
    if (row->bias)
        routing.bias = input_of(c, "bias", MOE_F32, dims1(experts), DENSE, row->bias).device;
    const operand logits =
        input_of(c, "logits", c->dtype, scores, ROWS,
                 row->logits ? row->logits : tabulate(row->logit, scores, experts));
    const operand ids = output(c, "ids", MOE_I32, slots, ROWS);
    const operand weights = output(c, "weights", check_real(c), slots, ROWS);
    const moe_route_args args = {.size = sizeof args,
                                 .routing = &routing,
                                 .logits = logits.device,
                                 .ids = ids.device,
                                 .weights = weights.device};
    RUN(c, moe_route_forward(&c->context, &args));
    expect_values(c, ids, row->ids ? row->ids : tabulate(row->id, slots, experts), 0);
    if (row->weights)
        expect_values(c, weights, row->weights, 1e-6);
    if (!row->finite)
        return;
    const operand d_weights = random_input(c, "d_weights", check_real(c), slots, ROWS, 2);
    const operand d_logits = output(c, "d_logits", c->dtype, scores, ROWS);
    const moe_route_grads grads = {sizeof grads, d_weights.device, d_logits.device};
    RUN(c, moe_route_backward(&c->context, &args, &grads));
    expect_finite(c, weights);
    expect_finite(c, d_logits);
}

const case_table hard_routing_cases = CASE_TABLE("hard-route", run, cases);
