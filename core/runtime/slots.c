#include "core/runtime/slots.h"

bool moe_op_filled(const moe_driver *driver, moe_op op)
{
    const bool filled[MOE_OP_COUNT] = {
        [MOE_OP_ROW_GEMM] = driver->row_gemm,
        [MOE_OP_REDUCE_GEMM] = driver->reduce_gemm,
        [MOE_OP_ROUTE] = driver->route,
        [MOE_OP_ROUTE_GRAD] = driver->route_grad,
        [MOE_OP_LOSSES] = driver->losses,
        [MOE_OP_LOSSES_GRAD] = driver->losses_grad,
        [MOE_OP_BIAS] = driver->bias,
        [MOE_OP_PLAN] = driver->plan,
        [MOE_OP_TILES] = driver->tiles,
        [MOE_OP_BLOCKS] = driver->blocks,
        [MOE_OP_GATHER] = driver->gather,
        [MOE_OP_DISPATCH] = driver->dispatch,
        [MOE_OP_COMBINE] = driver->combine,
        [MOE_OP_COMBINE_GRAD] = driver->combine_grad,
        [MOE_OP_ROW_DOT] = driver->row_dot,
        [MOE_OP_COLUMN_SUM] = driver->column_sum,
        [MOE_OP_ACTIVATION] = driver->activation,
        [MOE_OP_ACTIVATION_GRAD] = driver->activation_grad,
        [MOE_OP_FILL] = driver->fill,
        [MOE_OP_WIDEN] = driver->widen,
        [MOE_OP_HOMES] = driver->homes,
    };
    return filled[op];
}

moe_status moe_op_run(const moe_driver *driver, moe_op op, moe_launch *launch, const void *desc)
{
    switch (op) {
    case MOE_OP_ROW_GEMM:
        return driver->row_gemm(launch, desc);
    case MOE_OP_REDUCE_GEMM:
        return driver->reduce_gemm(launch, desc);
    case MOE_OP_ROUTE:
        return driver->route(launch, desc);
    case MOE_OP_ROUTE_GRAD:
        return driver->route_grad(launch, desc);
    case MOE_OP_LOSSES:
        return driver->losses(launch, desc);
    case MOE_OP_LOSSES_GRAD:
        return driver->losses_grad(launch, desc);
    case MOE_OP_BIAS:
        return driver->bias(launch, desc);
    case MOE_OP_PLAN:
        return driver->plan(launch, desc);
    case MOE_OP_TILES:
        return driver->tiles(launch, desc);
    case MOE_OP_BLOCKS:
        return driver->blocks(launch, desc);
    case MOE_OP_GATHER:
        return driver->gather(launch, desc);
    case MOE_OP_DISPATCH:
        return driver->dispatch(launch, desc);
    case MOE_OP_COMBINE:
        return driver->combine(launch, desc);
    case MOE_OP_COMBINE_GRAD:
        return driver->combine_grad(launch, desc);
    case MOE_OP_ROW_DOT:
        return driver->row_dot(launch, desc);
    case MOE_OP_COLUMN_SUM:
        return driver->column_sum(launch, desc);
    case MOE_OP_ACTIVATION:
        return driver->activation(launch, desc);
    case MOE_OP_ACTIVATION_GRAD:
        return driver->activation_grad(launch, desc);
    case MOE_OP_WIDEN:
        return driver->widen(launch, desc);
    case MOE_OP_HOMES:
        return driver->homes(launch, desc);
    default:
        return driver->fill(launch, desc);
    }
}
