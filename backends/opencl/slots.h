/* The job behind each kernel slot of moe_driver. */
#ifndef MOE_OPENCL_SLOTS_H
#define MOE_OPENCL_SLOTS_H

#include "backends/opencl/job.h"

/* X(slot, its op, its descriptor) */
#define EACH_SLOT(X)                                                                               \
    X(row_gemm, MOE_OP_ROW_GEMM, moe_row_gemm_desc)                                                \
    X(reduce_gemm, MOE_OP_REDUCE_GEMM, moe_reduce_gemm_desc)                                       \
    X(route, MOE_OP_ROUTE, moe_route_desc)                                                         \
    X(route_grad, MOE_OP_ROUTE_GRAD, moe_route_desc)                                               \
    X(losses, MOE_OP_LOSSES, moe_losses_desc)                                                      \
    X(losses_grad, MOE_OP_LOSSES_GRAD, moe_losses_desc)                                            \
    X(bias, MOE_OP_BIAS, moe_bias_desc)                                                            \
    X(plan, MOE_OP_PLAN, moe_plan_desc)                                                            \
    X(tiles, MOE_OP_TILES, moe_tiles_desc)                                                         \
    X(blocks, MOE_OP_BLOCKS, moe_blocks_desc)                                                      \
    X(homes, MOE_OP_HOMES, moe_homes_desc)                                                         \
    X(gather, MOE_OP_GATHER, moe_gather_desc)                                                      \
    X(dispatch, MOE_OP_DISPATCH, moe_dispatch_desc)                                                \
    X(combine, MOE_OP_COMBINE, moe_combine_desc)                                                   \
    X(combine_grad, MOE_OP_COMBINE_GRAD, moe_combine_grad_desc)                                    \
    X(row_dot, MOE_OP_ROW_DOT, moe_row_dot_desc)                                                   \
    X(column_sum, MOE_OP_COLUMN_SUM, moe_column_sum_desc)                                          \
    X(activation, MOE_OP_ACTIVATION, moe_activation_desc)                                          \
    X(activation_grad, MOE_OP_ACTIVATION_GRAD, moe_activation_grad_desc)                           \
    X(widen, MOE_OP_WIDEN, moe_widen_desc)                                                         \
    X(fill, MOE_OP_FILL, moe_fill_desc)

#define DECLARE(slot, op, descriptor) void slot(job *j, const descriptor *desc);
EACH_SLOT(DECLARE)
#undef DECLARE

/* The slots sorted by their id, with none dropped, in the scratch. */
moe_row_map sorted_slots(job *j, moe_tensor ids, int32_t experts);

#endif
