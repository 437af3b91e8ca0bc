/* moe_plan_build, and dispatch along the plan that it built. */
#include "cases.h"

#include <math.h>

#define FIRST_CHOICES MOE_KEEP_FIRST_CHOICES
#define LARGEST MOE_KEEP_LARGEST_WEIGHT
#define LOWEST MOE_KEEP_LOWEST_SLOT

/* Shapes are T, E, k. */
/* clang-format off */
static const plan_case cases[] = {
    {{"uniform", ALL, SMALL}, {37, 8, 2}, UNIFORM, 72},
    {{"ragged", F32, SMALL}, {300, 7, 3}, RAGGED},
    {{"wild", ALL, SMALL, ODD}, {45, 5, 3}, WILD, 33, .slot_layout = COLUMNS},
    {{"wild-int64", F32, SMALL}, {700, 60, 4}, WILD, .int64_ids = true, .slot_layout = SPREAD},
    {{"one-slot", ALL, SMALL, ODD}, {1, 1, 1}, UNIFORM, 1},
    {{"no-tokens", F32, SMALL}, {0, 4, 2}, UNIFORM, 8},
    {{"no-tokens-padded", F32, SMALL}, {0, 4, 2}, UNIFORM, 8, {3, LOWEST, true}},
    {{"all-absent", F32, SMALL}, {9, 4, 2}, ABSENT, 8},
    {{"live", COMMON, SMALL}, {37, 8, 2}, UNIFORM, 16, .live = 20},
    {{"none-live", F32, SMALL}, {9, 8, 2}, UNIFORM, .live = -5},
    {{"expert-map", F32, SMALL}, {150, 6, 4}, WILD, .expert_map = true, .int64_ids = true},
    {{"many-experts", F32, SMALL}, {90, 1025, 3}, WILD},
    {{"lowest", F32, SMALL}, {150, 5, 3}, HOT, 0, {70, LOWEST}},
    {{"first-choices", F32, SMALL}, {150, 5, 3}, WILD, 0, {60, FIRST_CHOICES}, .live = 140},
    {{"largest", ALL, SMALL}, {150, 5, 3}, HOT, 0, {70, LARGEST}, .slot_layout = COLUMNS},
    {{"padded-lowest", ALL, SMALL}, {45, 5, 2}, HOT, 24, {12, LOWEST, true}},
    {{"padded-first-choices", ALL, SMALL}, {45, 5, 2}, WILD, 24, {12, FIRST_CHOICES, true}},
    {{"padded-largest", ALL, SMALL}, {45, 5, 2}, HOT, 24, {12, LARGEST, true}},
    {{"padded-roomy", F32, SMALL}, {9, 5, 2}, WILD, 8, {40, LARGEST, true}, .expert_map = true},

    {{"qwen3", BF16, NORMAL, PACKED}, {8192, 128, 8}, UNIFORM},
    {{"hot", F32, NORMAL}, {9001, 16, 3}, HOT, .int64_ids = true, .live = 8500},
    {{"one-expert", F32, NORMAL}, {70001, 1, 1}, UNIFORM, 4},
    {{"more-experts", F32, NORMAL}, {3000, 4097, 8}, WILD},
    {{"most-experts", F32, NORMAL}, {3000, 65535, 8}, WILD, 0, {1, FIRST_CHOICES}},
    {{"large-k", F32, NORMAL}, {21, 9, 1100}, WILD, 8, {1500, FIRST_CHOICES}},
    {{"long-lowest", F32, NORMAL}, {5000, 16, 4}, HOT, 0, {1000, LOWEST, true}},
    {{"long-first-choices", F32, NORMAL}, {5000, 16, 4}, WILD, 0, {900, FIRST_CHOICES}},
    {{"long-largest", COMMON, NORMAL}, {5000, 16, 4}, HOT, 0, {1000, LARGEST}},
    {{"long-padded-largest", F32, NORMAL}, {5000, 16, 4}, HOT, 0, {1000, LARGEST, true}},
    {{"wide-rows", ALL, NORMAL}, {70, 4, 3}, WILD, 4104},
    {{"million", F32, LARGE}, {131073, 256, 8}, HOT},
};
/* clang-format on */

built_plan plan_both_sides(check *c, operand ids, int64_t experts, plan_options options)
{
    const int64_t tokens = ids.host.shape[0];
    const int64_t top_k = ids.host.shape[1];
    const int64_t live = options.live.name ? (int64_t)ref_get(&options.live.host, 0) : 0;
    const ref_matrix wanted_ids = ref_load(ids.host);
    for (int64_t s = live_count(live, tokens) * top_k; s < tokens * top_k; s++)
        wanted_ids.value[s] = -1;
    const ref_plan want = ref_plan_build(&(ref_plan_args){
        wanted_ids, experts, ref_load(options.expert_map.host), ref_load(options.weights.host),
        options.capacity, options.keep, options.padded});

    const operand counts = output(c, "counts", MOE_I32, dims1(experts), DENSE);
    const operand offsets = output(c, "offsets", MOE_I32, dims1(experts + 1), DENSE);
    const operand rows = output(c, "row_to_slot", MOE_I32, dims1(want.row_to_slot.columns), DENSE);
    const operand slots = output(c, "slot_to_row", MOE_I32, dims2(tokens, top_k), DENSE);
    const operand dropped =
        options.capacity ? output(c, "dropped", MOE_I32, dims1(1), DENSE) : (operand){0};
    const moe_plan plan = {sizeof plan,    options.padded, 0,           counts.device,
                           offsets.device, rows.device,    slots.device};
    const moe_capacity capacity = {sizeof capacity, options.capacity, options.keep, dropped.device};
    const moe_plan_args args = {.size = sizeof args,
                                .plan = &plan,
                                .capacity = options.capacity ? &capacity : NULL,
                                .ids = ids.device,
                                .weights = options.weights.device,
                                .expert_map = options.expert_map.device,
                                .live_tokens = options.live.device};
    RUN(c, moe_plan_build(&c->context, &args));
    expect_exact(c, counts, want.counts, 0);
    expect_exact(c, offsets, want.offsets, 0);
    expect_exact(c, rows, want.row_to_slot, 0);
    expect_exact(c, slots, want.slot_to_row, 0);
    if (dropped.name)
        expect_exact(c, dropped, want.dropped, 0);
    return (built_plan){plan, want};
}

static void dispatch_both_ways(check *c, const built_plan *plan, int64_t hidden)
{
    const ref_matrix slot_of_row = plan->want.row_to_slot;
    const extent tokens = dims2(plan->want.slot_to_row.rows, hidden);
    const operand x = random_input(c, "x", c->dtype, tokens, ROWS, 2);
    const operand rows = output(c, "rows", c->dtype, dims2(slot_of_row.columns, hidden), ROWS);
    const moe_dispatch_args args = {sizeof args, &plan->device, x.device, rows.device};
    RUN(c, moe_dispatch_forward(&c->context, &args));
    expect_exact(c, rows, ref_dispatch(&plan->want, ref_load(x.host)), 0);

    const operand d_rows =
        random_input(c, "d_rows", c->dtype, dims2(slot_of_row.columns, hidden), ROWS, 2);
    const operand d_x = output(c, "d_x", c->dtype, tokens, ROWS);
    const moe_dispatch_grads grads = {sizeof grads, d_rows.device, d_x.device};
    for (int64_t r = 0; r < slot_of_row.columns; r++)
        if (slot_of_row.value[r] < 0)
            fill_with(ref_select(d_rows.host, r), NAN);
    RUN(c, moe_dispatch_backward(&c->context, &args, &grads));
    expect_close(c, d_x.name, d_x.host,
                 ref_combine(ref_load(d_rows.host), plan->want.slot_to_row, (ref_matrix){0}),
                 BY_TOKEN);
}

void plan_run(check *c, const void *data)
{
    const plan_case *row = data;
    const routing_shape s = row->shape;
    const extent slots = dims2(s.tokens, s.top_k);
    const operand ids =
        input(c, "ids", row->int64_ids ? MOE_I64 : MOE_I32, slots, row->slot_layout);
    plan_options options = row->options;
    draw_ids(c, ids.host, row->expert_map ? 2 * s.experts : s.experts, row->ids);
    options.live = live_input(c, row->live);
    if (row->expert_map)
        options.expert_map = expert_map_new(c, s.experts);
    if (options.keep == MOE_KEEP_LARGEST_WEIGHT) {
        /* Coarse, so that there are ties and zeros of both signs; and one NaN, which ranks first.
         */
        options.weights = input(c, "weights", c->dtype, slots, row->slot_layout);
        draw_between(c, options.weights.host, -1, 1, 1. / 16);
        fill_rows_from(options.weights.host, s.tokens - 1, NAN);
    }
    c->zeros_allowed = s.tokens == 0 || row->ids == ABSENT;
    const built_plan plan = plan_both_sides(c, ids, s.experts, options);
    if (row->hidden)
        dispatch_both_ways(c, &plan, row->hidden);
}

const case_table plan_cases = CASE_TABLE("plan", plan_run, cases);
