#include "core/runtime/kernels.h"

moe_place moe_simplest_place(const moe_row_map *map, moe_place at)
{
    const bool permuted = moe_present(&map->row_to_slot) || moe_present(&map->slot_to_row);
    const bool is_slot = at == MOE_AT_SLOT || (at == MOE_AT_TOKEN && map->top_k == 1);
    return is_slot && !permuted ? MOE_AT_ROW : at;
}

void moe_fill(moe_call *call, moe_tensor out, int32_t value)
{
    if (moe_elements(&out) == 0)
        return;
    while (out.rank < 3)
        out = moe_unsqueeze(out);
    moe_fill_desc desc = {.value = value, .out = out};
    moe_call_launch(call, "fill", MOE_OP_FILL, &desc.head);
}

void moe_fill_absent(moe_call *call, const moe_row_map *map, moe_place at, moe_tensor out)
{
    moe_fill_desc desc = {.map = *map, .at = moe_simplest_place(map, at), .out = out};
    if (map->rows > 0 && moe_present(&map->offsets))
        moe_call_launch(call, "fill", MOE_OP_FILL, &desc.head);
}

void moe_gather(moe_call *call, moe_gather_desc desc)
{
    if (desc.map.rows > 0)
        moe_call_launch(call, "gather", MOE_OP_GATHER, &desc.head);
}

moe_tensor moe_gather_rows(moe_call *call, const moe_row_map *map, moe_tensor in, moe_place at,
                           moe_tensor scale)
{
    if (moe_simplest_place(map, at) == MOE_AT_ROW && !moe_present(&scale))
        return in;
    const moe_tensor rows = moe_take(call, in.dtype, map->rows, in.shape[1]);
    moe_gather(call,
               (moe_gather_desc){.map = *map, .in_at = at, .in = in, .scale = scale, .out = rows});
    return rows;
}

void moe_dispatch(moe_call *call, moe_dispatch_desc desc)
{
    if (moe_elements(&desc.x) > 0 && moe_elements(&desc.rows) > 0)
        moe_call_launch(call, "dispatch", MOE_OP_DISPATCH, &desc.head);
    else
        moe_fill(call, desc.rows, 0);
}

void moe_combine(moe_call *call, moe_combine_desc desc)
{
    if (moe_elements(&desc.y) > 0 && moe_elements(&desc.rows) > 0)
        moe_call_launch(call, "combine", MOE_OP_COMBINE, &desc.head);
    else
        moe_fill(call, desc.y, 0);
}

void moe_row_dot(moe_call *call, moe_row_dot_desc desc)
{
    if (desc.map.rows > 0)
        moe_call_launch(call, "row dot", MOE_OP_ROW_DOT, &desc.head);
}

void moe_column_sum(moe_call *call, const char *step, moe_column_sum_desc desc)
{
    if (desc.map.rows > 0)
        moe_call_launch(call, step, MOE_OP_COLUMN_SUM, &desc.head);
    else if (!desc.accumulate)
        moe_fill(call, desc.out, 0);
}

void moe_activate(moe_call *call, moe_activation_desc desc)
{
    if (desc.map.rows > 0)
        moe_call_launch(call, "activation", MOE_OP_ACTIVATION, &desc.head);
}

void moe_activate_grad(moe_call *call, moe_activation_grad_desc desc)
{
    if (desc.map.rows > 0)
        moe_call_launch(call, "activation gradient", MOE_OP_ACTIVATION_GRAD, &desc.head);
}
