/* The kernel slots of moe_driver, listed once for core and for every driver. */
#ifndef MOE_COMMON_SLOTS_H
#define MOE_COMMON_SLOTS_H

#include <moe/driver.h>

/* X(its op, its member of moe_driver, what drivers call its kernel, its descriptor) */
#define MOE_EACH_SLOT(X)                                                                           \
    X(MOE_OP_ROW_GEMM, row_gemm, row_gemm, moe_row_gemm_desc)                                      \
    X(MOE_OP_REDUCE_GEMM, reduce_gemm, reduce_gemm, moe_reduce_gemm_desc)                          \
    X(MOE_OP_ROUTE, route, route, moe_route_desc)                                                  \
    X(MOE_OP_ROUTE_GRAD, route_grad, route_grad, moe_route_desc)                                   \
    X(MOE_OP_LOSSES, losses, losses, moe_losses_desc)                                              \
    X(MOE_OP_LOSSES_GRAD, losses_grad, losses_grad, moe_losses_desc)                               \
    X(MOE_OP_BIAS, bias, update_bias, moe_bias_desc)                                               \
    X(MOE_OP_PLAN, plan, plan, moe_plan_desc)                                                      \
    X(MOE_OP_TILES, tiles, tiles, moe_tiles_desc)                                                  \
    X(MOE_OP_BLOCKS, blocks, blocks, moe_blocks_desc)                                              \
    X(MOE_OP_GATHER, gather, gather, moe_gather_desc)                                              \
    X(MOE_OP_DISPATCH, dispatch, dispatch, moe_dispatch_desc)                                      \
    X(MOE_OP_COMBINE, combine, combine, moe_combine_desc)                                          \
    X(MOE_OP_COMBINE_GRAD, combine_grad, combine_grad, moe_combine_grad_desc)                      \
    X(MOE_OP_ROW_DOT, row_dot, row_dot, moe_row_dot_desc)                                          \
    X(MOE_OP_COLUMN_SUM, column_sum, column_sum, moe_column_sum_desc)                              \
    X(MOE_OP_ACTIVATION, activation, activation, moe_activation_desc)                              \
    X(MOE_OP_ACTIVATION_GRAD, activation_grad, activation_grad, moe_activation_grad_desc)          \
    X(MOE_OP_FILL, fill, fill, moe_fill_desc)                                                      \
    X(MOE_OP_WIDEN, widen, dequantise, moe_widen_desc)                                             \
    X(MOE_OP_HOMES, homes, homes, moe_homes_desc)                                                  \
    X(MOE_OP_NORMALIZE, normalize, normalize, moe_normalize_desc)

#define MOE_COUNT_SLOT(op, slot, kernel, descriptor) +1 /* NOLINT(bugprone-macro-parentheses) */
enum { MOE_OP_COUNT = MOE_EACH_SLOT(MOE_COUNT_SLOT) };

#endif
