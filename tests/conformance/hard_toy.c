/* Hard inputs to a toy whose answers need no oracle: one grouped GEMM with W[e] = (e+1) * identity,
 * then the combine. Every vector is one value throughout, and d_y is ones. */
#include "cases.h"

#include <math.h>

enum { WIDTH = 8 };

typedef struct toy_case {
    case_head head;
    routing_shape shape;
    const double *ids;   /* or else */
    const double *sizes; /* runs of each expert; with neither, every token takes every expert */
    double weights[2];   /* of even and odd choices */
    const double *x;     /* default ones */
    const double *y;     /* or else `every_y`; with `sizes`, one for each run */
    double every_y;
    const double *d_x;      /* optional */
    const double *d_weight; /* optional: every entry of each expert's */
    double accumulate_onto;
} toy_case;

#define ABSENT_SLOTS(name, id)                                                                     \
    {                                                                                              \
        {name, ALL, SMALL}, {3, 3, 2}, VALUES(2, id, id, id, 0, 2),                                \
            .weights = {.5, .5}, .x = VALUES(1, 2, 3), .y = VALUES(1.5, 0, 6),                     \
            .d_x = VALUES(1.5, 0, 2)                                                               \
    }

/* clang-format off */
static const toy_case cases[] = {
    {{"repeated-expert", ALL, SMALL}, {3, 3, 2}, VALUES(1, 1, 1, 1, 1, 2), .weights = {.25, .75},
     .x = VALUES(1, 2, 3), .y = VALUES(2, 4, 8.25), .d_weight = VALUES(0, 3.75, 2.25)},
    ABSENT_SLOTS("absent-minus-1", -1),
    ABSENT_SLOTS("absent-e", 3),
    ABSENT_SLOTS("absent-int32-min", INT32_MIN),
    ABSENT_SLOTS("absent-past-int32", 0x1p32 + 1),
    {{"empty-experts", ALL, SMALL}, {3, 5, 1}, .sizes = VALUES(0, 2, 0, 1, 0), .weights = {1},
     .y = VALUES(0, 2, 0, 4, 0), .d_weight = VALUES(0, 2, 0, 1, 0)},
    {{"empty-experts-accumulate", ALL, SMALL}, {3, 5, 1}, .sizes = VALUES(0, 2, 0, 1, 0), .weights = {1},
     .y = VALUES(0, 2, 0, 4, 0), .d_weight = VALUES(5, 7, 5, 6, 5), .accumulate_onto = 5},
    {{"boundary-in-a-tile", ALL, SMALL}, {259, 5, 1}, .sizes = VALUES(1, 0, 127, 2, 129), .weights = {1},
     .y = VALUES(1, 0, 3, 4, 5), .d_weight = VALUES(1, 0, 127, 2, 129)},
    {{"nan-neighbour", ALL, SMALL}, {3, 3, 1}, VALUES(0, 1, 2), .weights = {1}, .x = VALUES(1, NAN, 3),
     .y = VALUES(1, NAN, 9), .d_x = VALUES(1, 2, 3), .d_weight = VALUES(1, NAN, 3)},
    {{"grid-8192", COMMON, NORMAL}, {8192, 8, 8}, .weights = {.125, .125}, .every_y = 4.5,
     .d_weight = VALUES(1024, 1024, 1024, 1024, 1024, 1024, 1024, 1024)},
    {{"grid-65537", BF16, NORMAL}, {65537, 8, 8}, .weights = {.125, .125}, .every_y = 4.5},
};
/* clang-format on */

static void expect_each(check *c, operand got, const double *values)
{
    ref_matrix want = ref_load(got.host);
    for (int64_t i = 0; values && i < want.rows * want.columns; i++)
        want.value[i] = values[i / want.columns];
    if (values)
        expect_exact(c, got, want, 0);
}

static operand vectors_of(check *c, const char *name, int64_t count, const double *values)
{
    const operand made = input(c, name, c->dtype, dims2(count, WIDTH), ROWS);
    for (int64_t i = 0; i < count; i++)
        fill_with(ref_select(made.host, i), values ? values[i] : 1);
    return made;
}

static operand identities(check *c, int64_t experts)
{
    const operand made = input(c, "weight", c->dtype, dims3(experts, WIDTH, WIDTH), ROWS);
    const ref_matrix values = ref_zeros(experts, (int64_t)WIDTH * WIDTH);
    for (int64_t e = 0; e < experts; e++)
        for (int64_t i = 0; i < WIDTH; i++)
            ref_put(values, e, i * WIDTH + i, (double)e + 1);
    ref_store(made.host, values);
    return made;
}

static void run(check *c, const void *data)
{
    const toy_case *row = data;
    const routing_shape s = row->shape;
    const int64_t slots = s.tokens * s.top_k;
    double *id = ref_allocate(slots * (int64_t)sizeof(double));
    double *w = ref_allocate(slots * (int64_t)sizeof(double));
    double *want_y = ref_allocate(s.tokens * (int64_t)sizeof(double));
    bool needs_int64 = false;
    for (int64_t slot = 0; slot < slots; slot++) {
        id[slot] = row->ids ? row->ids[slot] : (double)(slot % s.top_k);
        w[slot] = row->weights[slot % s.top_k % 2];
        want_y[slot / s.top_k] = row->y && !row->sizes ? row->y[slot / s.top_k] : row->every_y;
        needs_int64 |= id[slot] > INT32_MAX;
    }
    for (int64_t e = 0, t = 0; row->sizes && row->y && e < s.experts; e++)
        for (int64_t i = 0; i < (int64_t)row->sizes[e]; i++, t++) {
            id[t] = (double)e;
            want_y[t] = row->y[e];
        }
    const extent choices = dims2(s.tokens, s.top_k);
    const operand ids = input_of(c, "ids", needs_int64 ? MOE_I64 : MOE_I32, choices, ROWS, id);
    const operand weights = input_of(c, "weights", check_real(c), choices, ROWS, w);
    const built_plan plan = plan_both_sides(c, ids, s.experts, (plan_options){0});

    const moe_projection matrices = {sizeof matrices, identities(c, s.experts).device};
    const moe_gemm_args gemm = {.size = sizeof gemm,
                                .plan = &plan.device,
                                .projection = &matrices,
                                .in_at = MOE_AT_TOKEN,
                                .in = vectors_of(c, "x", s.tokens, row->x).device,
                                .out =
                                    output(c, "rows", c->dtype, dims2(slots, WIDTH), ROWS).device};
    RUN(c, moe_gemm_forward(&c->context, &gemm));
    const operand y = output(c, "y", c->dtype, dims2(s.tokens, WIDTH), ROWS);
    const moe_combine_args combine = {sizeof combine,          true,           0,       gemm.out,
                                      plan.device.slot_to_row, weights.device, y.device};
    RUN(c, moe_combine_forward(&c->context, &combine));
    expect_each(c, y, want_y);
    if (!row->d_x && !row->d_weight)
        return;

    const operand d_rows = output(c, "d_rows", c->dtype, dims2(slots, WIDTH), ROWS);
    const moe_combine_grads spread = {sizeof spread, vectors_of(c, "d_y", s.tokens, NULL).device,
                                      d_rows.device};
    RUN(c, moe_combine_backward(&c->context, &combine, &spread));
    const operand d_x = output(c, "d_x", c->dtype, dims2(s.tokens, WIDTH), ROWS);
    const operand d_weight = output(c, "d_weight", c->dtype, dims3(s.experts, WIDTH, WIDTH), ROWS);
    const moe_projection_grads parameters = {sizeof parameters, row->accumulate_onto != 0, 0,
                                             d_weight.device};
    const moe_gemm_grads grads = {sizeof grads, &parameters, d_rows.device, d_x.device};
    if (parameters.accumulate)
        fill_with(d_weight.host, row->accumulate_onto);
    RUN(c, moe_gemm_backward(&c->context, &gemm, &grads));
    expect_each(c, d_x, row->d_x);
    expect_each(c, d_weight, row->d_weight);
}

const case_table hard_toy_cases = CASE_TABLE("hard-toy", run, cases);
