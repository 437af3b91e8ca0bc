#include "core/ops/mlp.h"

#include "core/gemm/fusion.h"
#include "core/ops/activation.h"
#include "core/ops/fp8_arithmetic.h"
#include "core/ops/input_weight.h"
#include "core/runtime/kernels.h"

#include <inttypes.h>

moe_mlp_checked moe_check_mlp(moe_call *call, const char *name, const moe_mlp *given,
                              const moe_tensor *x, int64_t experts)
{
    moe_mlp own;
    moe_mlp_checked mlp = {.is_stacked = experts != MOE_UNSTACKED};
    const int64_t hidden = x->shape[1];
    moe_check_struct(call, name, MOE_IN, &own, sizeof own, given);
    call->scope.outer = name;
    mlp.act = moe_check_activation(call, own.activation);
    if (own.up && mlp.act.gating != MOE_GATE_HALVES)
        moe_refuse(call, MOE_ERROR_INVALID, "up", "a separate one needs the gating to be halves");

    mlp.gate_up = moe_check_projection(call, "gate_up", own.gate_up, MOE_IN, x->dtype,
                                       moe_stack(experts, MOE_POSITIVE, hidden));
    const moe_tensor *first = &mlp.gate_up.weight;
    moe_check_expert_count(call, "gate_up.weight", first->shape[0]);
    mlp.experts = (int32_t)first->shape[0];
    experts = mlp.is_stacked ? mlp.experts : MOE_UNSTACKED;
    mlp.z_width = first->shape[1] * (own.up ? 2 : 1);
    mlp.width = mlp.z_width / moe_act_inputs(&mlp.act);
    if (mlp.z_width % moe_act_inputs(&mlp.act) != 0 || mlp.z_width > INT32_MAX)
        moe_refuse(call, MOE_ERROR_INVALID, "gate_up.weight",
                   "expected an even number of outputs for a gate, under 2^31, got %" PRId64,
                   mlp.z_width);

    mlp.up = moe_check_projection(call, "up", own.up, MOE_OPTIONAL, x->dtype,
                                  moe_stack(experts, mlp.width, hidden));
    if (own.up && mlp.up.weight.dtype != first->dtype && !(mlp.up.format && mlp.gate_up.format))
        moe_refuse(call, MOE_ERROR_INVALID, "up.weight", "expected the type of gate_up.weight");
    mlp.down = moe_check_projection(call, "down", own.down, MOE_IN, x->dtype,
                                    moe_stack(experts, hidden, mlp.width));
    call->scope.outer = NULL;
    return mlp;
}

moe_mlp_grads_checked moe_check_mlp_grads(moe_call *call, const char *name,
                                          const moe_mlp_grads *given, const moe_mlp_checked *mlp)
{
    moe_mlp_grads own;
    moe_mlp_grads_checked grads;
    const bool stacked = mlp->is_stacked;
    moe_check_struct(call, name, MOE_OPTIONAL, &own, sizeof own, given);
    call->scope.outer = name;
    grads.gate_up =
        moe_check_projection_grads(call, "gate_up", own.gate_up, &mlp->gate_up, stacked);
    grads.up = moe_check_projection_grads(call, "up", own.up, &mlp->up, stacked);
    grads.down = moe_check_projection_grads(call, "down", own.down, &mlp->down, stacked);
    call->scope.outer = NULL;
    return grads;
}

moe_tensor moe_take_z(moe_call *call, const moe_mlp_checked *mlp, moe_dtype dtype, int64_t rows)
{
    return call->saving ? moe_take_saved(call, dtype, rows, mlp->z_width) : MOE_ABSENT;
}

/* x itself at its tokens, or a scaled copy at the rows. */
static moe_tensor take_input(moe_call *call, const moe_mlp_pass *pass, moe_place *at)
{
    const bool is_scaled = moe_present(&pass->in_scale);
    *at = is_scaled ? MOE_AT_ROW : MOE_AT_TOKEN;
    return is_scaled ? moe_gather_rows(call, &pass->map, pass->x, MOE_AT_TOKEN, pass->in_scale)
                     : pass->x;
}

/* These two lack their projections. */
static moe_row_gemm_desc gate_up_gemm(const moe_mlp_pass *pass, moe_tensor ids, moe_tensor a)
{
    moe_row_gemm_desc desc = {.head.extras = MOE_EXTRA_ACTIVATION,
                              .map = pass->map,
                              .in_at = MOE_AT_TOKEN,
                              .in = pass->x,
                              .out = a,
                              .act = pass->mlp->act,
                              .z = pass->z};
    desc.map.ids = ids;
    return desc;
}

static moe_row_gemm_desc down_gemm(const moe_mlp_pass *pass, moe_tensor ids, moe_tensor a,
                                   moe_tensor out)
{
    moe_row_gemm_desc desc = {
        .head.flags = MOE_SETTLED, .map = pass->map, .in = a, .scale = pass->out_scale, .out = out};
    desc.map.ids = ids;
    return desc;
}

bool moe_mlp_takes_ids(moe_call *call, const moe_mlp_pass *pass, moe_tensor ids)
{
    const moe_mlp_checked *mlp = pass->mlp;
    const int64_t rows = pass->map.rows;
    if (rows == 0 || rows > MOE_MAX_IDS || moe_mlp_has_adapters(mlp))
        return false;
    const moe_tensor a = moe_tensor_2d(NULL, pass->x.dtype, rows, mlp->width);
    const moe_tensor out = moe_tensor_2d(NULL, pass->x.dtype, rows, pass->x.shape[1]);
    if (moe_takes_fp8_arithmetic(call, mlp, gate_up_gemm(pass, MOE_ABSENT, a),
                                 down_gemm(pass, MOE_ABSENT, a, out)))
        return false;
    moe_row_gemm_desc first = gate_up_gemm(pass, ids, a);
    if (moe_present(&pass->in_scale)) {
        first.in = out; /* the scaled input has the output's shape */
        first.in_at = MOE_AT_ROW;
    }
    return moe_row_gemm_is_taken(call, moe_projection_gemm(first, &mlp->gate_up, &mlp->up)) &&
           moe_row_gemm_is_taken(
               call, moe_projection_gemm(down_gemm(pass, ids, a, out), &mlp->down, NULL));
}

moe_tensor moe_mlp_forward(moe_call *call, const moe_mlp_pass *pass, moe_tensor ids)
{
    const moe_mlp_checked *mlp = pass->mlp;
    const int64_t rows = pass->map.rows, hidden = pass->x.shape[1];
    const moe_tensor a = moe_take(call, pass->x.dtype, rows, mlp->width);
    const int64_t mark = call->top;
    moe_row_gemm_desc first = gate_up_gemm(pass, ids, a);
    moe_row_gemm_desc second = down_gemm(pass, ids, a, moe_tensor_2d(NULL, a.dtype, rows, hidden));
    first.in = take_input(call, pass, &first.in_at);
    moe_try_fp8_arithmetic(call, mlp, &first, &second);
    moe_project(call, "gate_up", first, &mlp->gate_up, &mlp->up);
    call->top = mark;

    second.out = moe_take(call, pass->x.dtype, rows, hidden);
    moe_project(call, "down", second, &mlp->down, NULL);
    return second.out;
}

/* Everything behind the activation: d_z if it is present, out_scale's gradient, and down's. */
static void lower_down_grads(moe_call *call, const moe_mlp_pass *pass,
                             const moe_projection_grads *grads, moe_tensor d_y, moe_tensor d_z,
                             moe_tensor d_scale)
{
    static const char *const steps[] = {"down d_weight", "down d_bias"};
    const moe_mlp_checked *mlp = pass->mlp;
    const moe_row_map *map = &pass->map;
    const int64_t mark = call->top;
    moe_projection_pass down = {
        .map = *map, .d_out_at = MOE_AT_TOKEN, .d_out = d_y, .scale = pass->out_scale};
    moe_tensor a_scale = MOE_ABSENT;
    if (moe_projection_needs_in(grads)) {
        down.scaled_in = moe_take(call, d_y.dtype, map->rows, mlp->width);
        a_scale = moe_projection_in_scale(call, &down);
    }

    if (moe_present(&d_z)) {
        const bool adds_bias = moe_present(&d_scale) && moe_present(&mlp->down.bias);
        const moe_tensor partial =
            adds_bias ? moe_take(call, moe_real_dtype(d_y.dtype), d_y.shape[0], map->top_k)
                      : d_scale;
        down.d_low = moe_projection_d_low(call, &mlp->down, &down);
        moe_project_back(
            call, "d_z",
            (moe_row_gemm_desc){.head.extras = MOE_EXTRA_GRADIENT,
                                .map = *map,
                                .in_at = MOE_AT_TOKEN,
                                .in = d_y,
                                .scale = pass->out_scale,
                                .out = d_z,
                                .act = mlp->act,
                                .z = pass->z,
                                .scaled_a = down.scaled_in,
                                .d_scale = partial,
                                .a_scale = moe_present(&down.factors) ? a_scale : MOE_ABSENT},
            &mlp->down, NULL, &down.d_low);
        if (adds_bias)
            moe_projection_add_bias_dot(call, &down, mlp->down.bias, partial, d_scale);
    } else if (moe_present(&down.scaled_in)) {
        const bool is_scaled = moe_present(&pass->out_scale);
        const moe_tensor a =
            is_scaled ? moe_take(call, d_y.dtype, map->rows, mlp->width) : down.scaled_in;
        moe_activate(call,
                     (moe_activation_desc){.map = *map, .act = mlp->act, .z = pass->z, .a = a});
        if (is_scaled)
            moe_gather(call, (moe_gather_desc){
                                 .map = *map, .in = a, .scale = a_scale, .out = down.scaled_in});
    }
    moe_projection_backward(call, steps, &mlp->down, &down, grads);
    call->top = mark;
}

/* If `d_lows` is given, it gets each projection's d_low, which stays on the workspace. */
static void lower_gate_up_grads(moe_call *call, const moe_mlp_pass *pass,
                                const moe_mlp_grads_checked *grads, moe_tensor d_z,
                                moe_tensor *d_lows)
{
    static const char *const steps[] = {"gate_up d_weight", "gate_up d_bias"};
    const moe_projection *const parts[] = {&pass->mlp->gate_up, &pass->mlp->up};
    const int64_t outputs = parts[0]->weight.shape[1];
    moe_projection_pass own = {.map = pass->map};
    for (int i = 0; d_lows && i < 2; i++) {
        own.d_out = moe_columns(d_z, i * outputs, outputs);
        d_lows[i] = moe_projection_d_low(call, parts[i], &own);
    }
    const int64_t mark = call->top;
    if (moe_projection_needs_in(&grads->gate_up) || moe_projection_needs_in(&grads->up))
        own.scaled_in = take_input(call, pass, &own.in_at);
    for (int i = 0; i < 2; i++) {
        own.d_out = moe_columns(d_z, i * outputs, outputs);
        own.d_low = d_lows ? d_lows[i] : MOE_ABSENT;
        moe_projection_backward(call, steps, parts[i], &own, i ? &grads->up : &grads->gate_up);
    }
    call->top = mark;
}

moe_tensor moe_mlp_backward(moe_call *call, const moe_mlp_pass *pass,
                            const moe_mlp_grads_checked *grads, moe_tensor d_y, moe_tensor d_scale,
                            bool wants_d_x)
{
    const moe_mlp_checked *mlp = pass->mlp;
    const bool scales_input = moe_present(&pass->in_scale) && moe_present(&d_scale);
    const bool needs_d_z = wants_d_x || moe_present(&d_scale) ||
                           moe_projection_learns(&grads->gate_up) ||
                           moe_projection_learns(&grads->up);
    const moe_dtype dtype = pass->x.dtype;
    const moe_tensor d_z = needs_d_z && !moe_present(&pass->d_z)
                               ? moe_take(call, dtype, pass->map.rows, mlp->z_width)
                               : pass->d_z;
    const bool rounds_less = scales_input && dtype != moe_real_dtype(dtype);
    if (rounds_less)
        moe_input_weight_d_z(call, pass, d_y, d_z);
    if (moe_present(&d_y))
        lower_down_grads(call, pass, &grads->down, d_y, rounds_less ? MOE_ABSENT : d_z,
                         scales_input ? MOE_ABSENT : d_scale);
    const bool needs_d_rows = wants_d_x || scales_input;
    moe_tensor d_lows[2];
    lower_gate_up_grads(call, pass, grads, d_z, needs_d_rows && !rounds_less ? d_lows : NULL);
    if (!needs_d_rows)
        return MOE_ABSENT;

    const moe_tensor d_rows = moe_take(call, dtype, pass->map.rows, pass->x.shape[1]);
    if (rounds_less) {
        moe_input_weight_grad(call, pass, d_z, wants_d_x ? d_rows : MOE_ABSENT, d_scale);
        return wants_d_x ? d_rows : MOE_ABSENT;
    }
    moe_project_back(call, "d_x", (moe_row_gemm_desc){.map = pass->map, .in = d_z, .out = d_rows},
                     &mlp->gate_up, &mlp->up, d_lows);
    if (scales_input)
        moe_row_dot(call, (moe_row_dot_desc){.map = pass->map,
                                             .right_at = MOE_AT_TOKEN,
                                             .left = d_rows,
                                             .right = pass->x,
                                             .out = d_scale});
    return wants_d_x ? d_rows : MOE_ABSENT;
}
