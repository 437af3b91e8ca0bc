/* moe_tiles_build and moe_blocks_build, each at the end of its stack's own sequence of calls. */
#include "cases.h"

#include <moe/compat.h>

#define AFTER                                                                                      \
    {                                                                                              \
        .order = MOE_ORDER_ID                                                                      \
    }
#define BEFORE                                                                                     \
    {                                                                                              \
        .order = MOE_ORDER_ID, .weighting = MOE_WEIGHTS_AS_SCORED                                  \
    }
#define GIVEN .given_ids = true, .int64_ids = true

/* triton_kernels' routing, with the softmax before or after the choice. Shapes are T, E, k. */
/* clang-format off */
static const route_case tiles_rows[] = {
    {{"few-slots", F32, SMALL}, {3, 16, 2}, AFTER},
    {{"small", COMMON, SMALL}, {150, 5, 2}, BEFORE, .live = 131},
    {{"small-given", F32, SMALL, ODD}, {40, 70, 3}, AFTER, GIVEN},
    {{"255-128", F16, NORMAL, PACKED}, {255, 128, 32}, AFTER},
    {{"256-128", F32, NORMAL, PACKED}, {256, 128, 32}, BEFORE},
    {{"371-128", F32, NORMAL, PACKED}, {371, 128, 32}, AFTER, GIVEN},
    {{"1023-128", F32, NORMAL, PACKED}, {1023, 128, 32}, BEFORE, GIVEN},
    {{"1024-128", BF16, NORMAL, PACKED}, {1024, 128, 32}, AFTER},
    {{"4096-128", F32, NORMAL, PACKED}, {4096, 128, 32}, AFTER},
    {{"911-128", F32, NORMAL, PACKED}, {1152, 128, 32}, BEFORE, .live = 911},
    {{"911-128-given", F32, NORMAL, PACKED}, {1152, 128, 32}, AFTER, GIVEN, .live = 911},
    {{"255-1500", F32, NORMAL, PACKED}, {255, 1500, 8}, BEFORE},
    {{"256-1500", F16, NORMAL, PACKED}, {256, 1500, 8}, AFTER, GIVEN},
    {{"371-1500", F32, NORMAL, PACKED}, {371, 1500, 8}, AFTER},
    {{"911-1500", F32, NORMAL, PACKED}, {1152, 1500, 8}, AFTER, .live = 911},
    {{"911-1500-given", F32, LARGE, PACKED}, {1152, 1500, 8}, BEFORE, GIVEN, .live = 911},
    {{"1023-1500", F32, LARGE, PACKED}, {1023, 1500, 8}, AFTER, GIVEN},
    {{"1024-1500", F32, LARGE, PACKED}, {1024, 1500, 8}, BEFORE},
    {{"4096-1500", F32, LARGE, PACKED}, {4096, 1500, 8}, AFTER},
    {{"4096-1500-given", F32, LARGE, PACKED}, {4096, 1500, 8}, BEFORE, GIVEN},
    {{"8192-128", F16, LARGE, PACKED}, {8192, 128, 4}, AFTER},
};
/* clang-format on */

static void run_tiles(check *c, const void *data)
{
    enum { BLOCK = 16, SIZES = 5 };
    const route_case *row = data;
    const routing_shape s = row->shape;
    const chosen_ids choice = route_both_ways(c, row);
    const built_plan plan =
        plan_both_sides(c, choice.ids, s.experts, (plan_options){.live = choice.live});
    const ref_tiles want = ref_tiles_build(&plan.want, BLOCK, SIZES);
    const int64_t length = moe_tiles_length(s.tokens * s.top_k, s.experts);
    if (length != want.block_pid_map.columns)
        check_fail(c, "moe_tiles_length is %lld, not %lld", (long long)length,
                   (long long)want.block_pid_map.columns);
    const operand offsets =
        output(c, "token_offs_pad", MOE_I32, dims2(SIZES, s.experts + 1), DENSE);
    const operand map = output(c, "block_pid_map", MOE_I32, dims2(SIZES, length), DENSE);
    const moe_tiles_args args = {sizeof args, &plan.device, BLOCK, offsets.device, map.device};
    RUN(c, moe_tiles_build(&c->context, &args));
    expect_exact(c, offsets, want.token_offs_pad, 0);
    expect_exact(c, map, want.block_pid_map, 0);
}

const case_table tiles_cases = CASE_TABLE("tiles", run_tiles, tiles_rows);

typedef struct blocks_case {
    case_head head;
    routing_shape shape;
    id_pattern ids;
    int64_t block;
    bool expert_map;
} blocks_case;

static const blocks_case blocks_rows[] = {
    {{"ragged", F32, SMALL}, {150, 6, 2}, RAGGED, 128},
    {{"odd-block", F32, SMALL, ODD}, {45, 5, 3}, WILD, 7},
    {{"block-1", F32, SMALL}, {45, 5, 3}, WILD, 1},
    {{"expert-map", F32, SMALL}, {45, 8, 4}, UNIFORM, 16, true},
    {{"all-absent", F32, SMALL}, {5, 4, 2}, ABSENT, 16},
    {{"no-tokens", F32, SMALL}, {0, 4, 2}, UNIFORM, 16},
    {{"vllm-1", F32, NORMAL, PACKED}, {1, 256, 8}, UNIFORM, 16},
    {{"vllm-32", F32, NORMAL, PACKED}, {32, 128, 8}, UNIFORM, 64, true},
    {{"long", F32, NORMAL, PACKED}, {4096, 1500, 8}, HOT, 32},
};

static void run_blocks(check *c, const void *data)
{
    const blocks_case *row = data;
    const routing_shape s = row->shape;
    const operand ids = input(c, "ids", MOE_I32, dims2(s.tokens, s.top_k), ROWS);
    plan_options options = {0};
    draw_ids(c, ids.host, row->expert_map ? 2 * s.experts : s.experts, row->ids);
    if (row->expert_map)
        options.expert_map = expert_map_new(c, s.experts);
    const built_plan plan = plan_both_sides(c, ids, s.experts, options);
    const ref_blocks want = ref_blocks_build(&plan.want, row->block);
    const operand sorted =
        output(c, "sorted_token_ids", MOE_I32, dims1(want.sorted_token_ids.columns), DENSE);
    const operand owners = output(c, "expert_ids", MOE_I32, dims1(want.expert_ids.columns), DENSE);
    const operand total = output(c, "num_tokens_post_padded", MOE_I32, dims1(1), DENSE);
    const moe_blocks_args args = {sizeof args,   &plan.device,  row->block,
                                  sorted.device, owners.device, total.device};
    RUN(c, moe_blocks_build(&c->context, &args));
    expect_exact(c, sorted, want.sorted_token_ids, 0);
    expect_exact(c, owners, want.expert_ids, 0);
    expect_exact(c, total, want.num_tokens_post_padded, 0);
}

const case_table blocks_cases = CASE_TABLE("blocks", run_blocks, blocks_rows);
