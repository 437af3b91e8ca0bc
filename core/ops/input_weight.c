#include "core/ops/input_weight.h"

#include "core/gemm/projection.h"
#include "core/ops/activation.h"
#include "core/runtime/kernels.h"

enum { MOST_SHARES = 16, PACK = 8, TILE = 256 };

/* The fewest inputs that are whole blocks of both projections, or else all of them. */
static int64_t common_block(const moe_projection *first, const moe_projection *second)
{
    int64_t block = first->block_in;
    while (second->block_in && block % second->block_in != 0 && block < first->weight.shape[2])
        block += first->block_in;
    return block;
}

/* How many of two projections' inputs make a share, if there is room for `room` of them. Shares are
 * whole blocks of scales, or else what matrix tiers load and multiply best. */
static int64_t share_of(const moe_projection *first, const moe_projection *second, int64_t room)
{
    const int64_t inputs = first->weight.shape[2];
    const int64_t step = first->block_in ? common_block(first, second) : room >= TILE ? TILE : PACK;
    const int64_t least = moe_divide_up(inputs, MOST_SHARES * step);
    return (room / step > least ? room / step : least) * step;
}

/* Copies some units' columns between z's layout in `whole` and the same layout in `share`. */
static void copy_units(moe_call *call, const moe_mlp_pass *pass, moe_tensor whole, int64_t first,
                       moe_tensor share, bool to_share)
{
    const int64_t runs = pass->mlp->act.gating == MOE_GATE_HALVES ? 2 : 1;
    const int64_t start = first * moe_act_inputs(&pass->mlp->act) / runs;
    const int64_t length = share.shape[1] / runs;
    for (int64_t i = 0; i < runs; i++) {
        const moe_tensor in_whole = moe_columns(whole, start + i * pass->mlp->width, length);
        const moe_tensor in_share = moe_columns(share, i * length, length);
        moe_gather(call, (moe_gather_desc){.map = pass->map,
                                           .in = to_share ? in_whole : in_share,
                                           .out = to_share ? in_share : in_whole});
    }
}

void moe_input_weight_d_z(moe_call *call, const moe_mlp_pass *pass, moe_tensor d_y, moe_tensor d_z)
{
    const moe_mlp_checked *mlp = pass->mlp;
    const moe_row_map map = pass->map;
    const int64_t mark = call->top;
    /* A unit takes five fp32 values, and beside d_z a row may have H + I 16-bit ones. */
    const int64_t share = share_of(&mlp->down, &mlp->down, (d_y.shape[1] + mlp->width) / 10);
    for (int64_t first = 0; first < mlp->width; first += share) {
        const int64_t units = first + share < mlp->width ? share : mlp->width - first;
        const moe_projection down = moe_projection_inputs(mlp->down, first, units);
        moe_activation_grad_desc wide = {.map = map, .act = mlp->act};
        wide.d_a = moe_take(call, MOE_F32, map.rows, units);
        moe_project_back(
            call, "d_z",
            (moe_row_gemm_desc){.map = map, .in_at = MOE_AT_TOKEN, .in = d_y, .out = wide.d_a},
            &down, NULL, NULL);
        wide.z = moe_take(call, MOE_F32, map.rows, units * moe_act_inputs(&mlp->act));
        wide.d_z = moe_take(call, MOE_F32, map.rows, wide.z.shape[1]);
        copy_units(call, pass, pass->z, first, wide.z, true);
        moe_activate_grad(call, wide);
        copy_units(call, pass, d_z, first, wide.d_z, false);
        call->top = mark;
    }
}

void moe_input_weight_grad(moe_call *call, const moe_mlp_pass *pass, moe_tensor d_z,
                           moe_tensor d_rows, moe_tensor d_scale)
{
    const moe_mlp_checked *mlp = pass->mlp;
    const moe_row_map map = pass->map;
    const int64_t hidden = pass->x.shape[1];
    const int64_t mark = call->top;
    const moe_tensor sums[] = {moe_take(call, MOE_F32, d_scale.shape[0], d_scale.shape[1]),
                               moe_take(call, MOE_F32, d_scale.shape[0], d_scale.shape[1])};
    const int64_t share_mark = call->top;
    /* A column takes two fp32 values, and beside d_z and d_rows a row may have I 16-bit ones. */
    const int64_t share = share_of(&mlp->gate_up, &mlp->up, mlp->width / 4);
    for (int64_t first = 0, turn = 0; first < hidden; first += share, turn ^= 1) {
        const bool is_last = first + share >= hidden;
        const int64_t columns = is_last ? hidden - first : share;
        const moe_projection gate = moe_projection_inputs(mlp->gate_up, first, columns);
        const moe_projection up = moe_projection_inputs(mlp->up, first, columns);
        const moe_tensor product = moe_take(call, MOE_F32, map.rows, columns);
        moe_project_back(call, "d_x", (moe_row_gemm_desc){.map = map, .in = d_z, .out = product},
                         &gate, &up, NULL);
        if (moe_present(&d_rows))
            moe_gather(call, (moe_gather_desc){.map = map,
                                               .in = product,
                                               .out = moe_columns(d_rows, first, columns)});
        const moe_tensor x = moe_take(call, MOE_F32, map.rows, columns);
        moe_gather(call, (moe_gather_desc){.map = map,
                                           .in_at = MOE_AT_TOKEN,
                                           .in = moe_columns(pass->x, first, columns),
                                           .out = x});
        moe_row_dot(call, (moe_row_dot_desc){.map = map,
                                             .left = product,
                                             .right = x,
                                             .addend = first ? sums[turn ^ 1] : MOE_ABSENT,
                                             .out = is_last ? d_scale : sums[turn]});
        call->top = share_mark;
    }
    call->top = mark;
}
