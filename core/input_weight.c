#include "core/input_weight.h"

#include "core/activation.h"
#include "core/kernels.h"

/* The hidden units go in shares, each of which then takes no more workspace than the 16-bit steps
 * of backward do. A share is a whole number of the 8 elements that matrix tiers load together. */
enum { SHARES = 4, PACK = 8 };

static int64_t units_in_share(const moe_mlp_checked *mlp)
{
    const int64_t step = mlp->down.block_in ? mlp->down.block_in : PACK;
    const int64_t block = mlp->gate_up.block_out;
    if (block && (step % block != 0 || mlp->width % block != 0))
        return mlp->width; /* a share would start inside a block of scales */
    return moe_divide_up(mlp->width, SHARES * step) * step;
}

/* The columns of z that belong to some units lie in one run, or in two of the same length. */
typedef struct runs {
    int count;
    int64_t length;
    int64_t start[2];
    moe_projection maker[2]; /* of those columns, without its bias */
} runs;

static runs runs_of(const moe_mlp_checked *mlp, int64_t first, int64_t units)
{
    const bool is_apart = moe_present(&mlp->up.weight);
    const bool has_two = is_apart || (mlp->act.gating == MOE_GATE_HALVES && units < mlp->width);
    const int64_t each = has_two ? 1 : moe_act_inputs(&mlp->act);
    runs r = {.count = has_two ? 2 : 1, .length = each * units};
    for (int i = 0; i < r.count; i++) {
        r.start[i] = each * first + i * mlp->width;
        r.maker[i] = moe_projection_outputs(i && is_apart ? mlp->up : mlp->gate_up,
                                            is_apart ? first : r.start[i], r.length);
        r.maker[i].bias = MOE_ABSENT;
    }
    return r;
}

/* out = addend + the terms of these units. */
static void add_share(moe_call *call, const moe_mlp_pass *pass, moe_tensor d_y, int64_t first,
                      int64_t units, moe_tensor addend, moe_tensor out)
{
    const int64_t mark = call->top;
    const moe_row_map map = pass->map;
    const moe_dtype real = moe_real_dtype(d_y.dtype);
    const runs r = runs_of(pass->mlp, first, units);
    const moe_projection down = moe_projection_inputs(pass->mlp->down, first, units);
    const moe_tensor d_a = moe_take(call, real, map.rows, units);
    const moe_tensor z = moe_take(call, real, map.rows, r.count * r.length);
    const moe_tensor d_z = moe_take(call, real, map.rows, r.count * r.length);

    moe_project_back(call, "d_weights down",
                     (moe_row_gemm_desc){.map = map, .in_at = MOE_AT_TOKEN, .in = d_y, .out = d_a},
                     &down, NULL);
    for (int i = 0; i < r.count; i++)
        moe_gather(call, (moe_gather_desc){.map = map,
                                           .in = moe_columns(pass->z, r.start[i], r.length),
                                           .out = moe_columns(z, i * r.length, r.length)});
    moe_activate_grad(call, (moe_activation_grad_desc){
                                .map = map, .act = pass->mlp->act, .z = z, .d_a = d_a, .d_z = d_z});

    const moe_tensor product = z; /* W1 x takes its room */
    for (int i = 0; i < r.count; i++)
        moe_project(call, "d_weights gate_up",
                    (moe_row_gemm_desc){.map = map,
                                        .in_at = MOE_AT_TOKEN,
                                        .in = pass->x,
                                        .out = moe_columns(product, i * r.length, r.length)},
                    &r.maker[i], NULL);
    moe_row_dot(call, (moe_row_dot_desc){
                          .map = map, .left = d_z, .right = product, .addend = addend, .out = out});
    call->top = mark;
}

void moe_input_weight_grad(moe_call *call, const moe_mlp_pass *pass, moe_tensor d_y,
                           moe_tensor d_scale)
{
    const int64_t mark = call->top;
    const int64_t width = pass->mlp->width;
    const int64_t share = units_in_share(pass->mlp);
    moe_tensor sum = MOE_ABSENT;
    int64_t first = 0;
    for (; first + share < width; first += share) {
        const moe_tensor next =
            moe_take(call, moe_real_dtype(d_y.dtype), d_scale.shape[0], d_scale.shape[1]);
        add_share(call, pass, d_y, first, share, sum, next);
        sum = next;
    }
    add_share(call, pass, d_y, first, width - first, sum, d_scale);
    call->top = mark;
}
