/* The tables that other stacks' kernels read, derived from a plan. */
#include "core/ops/plan.h"
#include "core/runtime/kernels.h"

#include <moe/compat.h>

#include <inttypes.h>

/* block_pid_map keeps a tile's number in the 15 bits above the expert's. */
enum { MOST_TILES = 32768, LARGEST_BLOCK = 1 << 20, MOST_BLOCK_SIZES = 10 };

static moe_row_map check_map(moe_call *call, const moe_plan *given)
{
    const moe_plan plan = moe_check_plan(call, given, MOE_NEEDS_OFFSETS | MOE_NEEDS_ROW_TO_SLOT);
    return (moe_row_map){.rows = plan.row_to_slot.shape[0],
                         .experts = (int32_t)(plan.offsets.shape[0] - 1),
                         .top_k = 1,
                         .offsets = plan.offsets,
                         .row_to_slot = plan.row_to_slot};
}

static void check_table(moe_call *call, const char *name, moe_tensor *table, moe_shape shape)
{
    moe_check_tensor(call, name, table, MOE_OUT | MOE_DENSE, MOE_INT32, shape);
}

moe_status moe_tiles_build(const moe_context *context, const moe_tiles_args *args)
{
    moe_call call;
    moe_tiles_args own;
    moe_call_begin(&call, context);
    moe_check_struct(&call, "args", MOE_IN, &own, sizeof own, args);
    const moe_row_map map = check_map(&call, own.plan);
    moe_check_range(&call, "block", own.block, 16, LARGEST_BLOCK);
    if (call.status != MOE_OK)
        return call.status;
    if (own.block & (own.block - 1))
        moe_refuse(&call, MOE_ERROR_INVALID, "block", "expected a power of two, got %" PRId64,
                   own.block);
    if (map.rows > MOST_TILES * own.block)
        moe_refuse(&call, MOE_ERROR_INVALID, "block",
                   "%" PRId64 " slots could give an expert more than %d tiles of %" PRId64,
                   map.rows, MOST_TILES, own.block);
    check_table(&call, "token_offs_pad", &own.token_offs_pad,
                moe_matrix(MOE_POSITIVE, map.experts + 1));
    const int64_t sizes = own.token_offs_pad.shape[0];
    if (sizes > MOST_BLOCK_SIZES)
        moe_refuse(&call, MOE_ERROR_INVALID, "token_offs_pad",
                   "expected at most %d block sizes, got %" PRId64, MOST_BLOCK_SIZES, sizes);
    check_table(&call, "block_pid_map", &own.block_pid_map,
                moe_matrix(sizes, moe_tiles_length(map.rows, map.experts)));

    moe_tiles_desc desc = {.map = map,
                           .block = own.block,
                           .token_offs_pad = own.token_offs_pad,
                           .block_pid_map = own.block_pid_map};
    while (moe_call_pass(&call)) {
        if (map.rows > 0)
            moe_call_launch(&call, "tile tables", MOE_OP_TILES, &desc.head);
        else
            moe_fill(&call, desc.token_offs_pad, 0);
    }
    return call.status;
}

moe_status moe_blocks_build(const moe_context *context, const moe_blocks_args *args)
{
    moe_call call;
    moe_blocks_args own;
    moe_call_begin(&call, context);
    moe_check_struct(&call, "args", MOE_IN, &own, sizeof own, args);
    const moe_row_map map = check_map(&call, own.plan);
    moe_check_range(&call, "block", own.block, 1, LARGEST_BLOCK);
    if (call.status != MOE_OK)
        return call.status;
    const int64_t length = map.rows + map.experts * (own.block - 1);
    check_table(&call, "sorted_token_ids", &own.sorted_token_ids, moe_list(length));
    check_table(&call, "expert_ids", &own.expert_ids, moe_list(moe_divide_up(length, own.block)));
    check_table(&call, "num_tokens_post_padded", &own.num_tokens_post_padded, moe_list(1));

    moe_blocks_desc desc = {.map = map,
                            .block = own.block,
                            .sorted_token_ids = own.sorted_token_ids,
                            .expert_ids = own.expert_ids,
                            .num_tokens_post_padded = own.num_tokens_post_padded};
    while (moe_call_pass(&call)) {
        if (map.rows > 0) {
            moe_call_launch(&call, "block tables", MOE_OP_BLOCKS, &desc.head);
        } else {
            moe_fill(&call, desc.sorted_token_ids, 0);
            moe_fill(&call, desc.expert_ids, -1);
            moe_fill(&call, desc.num_tokens_post_padded, 0);
        }
    }
    return call.status;
}
