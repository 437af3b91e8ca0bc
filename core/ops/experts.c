#include "core/ops/experts.h"

#include "core/ops/plan.h"
#include "core/runtime/kernels.h"

/* Lays out the plan and z, as both directions do. The API promises that z comes last in `saved`. */
static moe_mlp_pass take_pass(moe_call *call, const moe_routed *routed)
{
    const moe_tensor *ids = &routed->plan.ids;
    moe_mlp_pass pass = {.mlp = &routed->mlp, .x = routed->x, .d_z = routed->d_z};
    pass.map = moe_take_plan(call, ids->shape[0], (int32_t)ids->shape[1], routed->mlp.experts);
    if (!routed->resumes)
        pass.z = moe_take_z(call, &routed->mlp, routed->x.dtype, pass.map.rows);
    if (routed->weight_on_input)
        pass.in_scale = routed->plan.weights;
    return pass;
}

/* The sum of each token's rows, through the plan. */
static moe_combine_desc sum_of(const moe_routed *routed, const moe_row_map *map, moe_tensor rows,
                               bool is_weighted)
{
    return (moe_combine_desc){.limit = map->rows,
                              .rows = rows,
                              .index =
                                  moe_reshape(map->slot_to_row, routed->x.shape[0], map->top_k),
                              .weights = is_weighted ? routed->plan.weights : MOE_ABSENT,
                              .live_tokens = routed->plan.live_tokens};
}

/* A few tokens run straight from their ids. Whether they do never depends on who wants the plan, so
 * that saving for backward leaves y's bits alone. */
void moe_routed_forward(moe_call *call, const moe_routed *routed, moe_tensor addend, moe_tensor y)
{
    const moe_plan_desc *plan = &routed->plan;
    moe_mlp_pass pass = take_pass(call, routed);
    const bool ids_say_all =
        plan->capacity == 0 && !moe_present(&plan->expert_map) && !moe_present(&plan->live_tokens);
    const bool by_ids = ids_say_all && moe_mlp_takes_ids(call, &pass, plan->ids);
    const bool skips_plan = by_ids && !call->saving && !moe_present(&plan->demand);
    if (skips_plan)
        pass.map.offsets = pass.map.row_to_slot = pass.map.slot_to_row = MOE_ABSENT;
    else
        moe_plan_into(call, *plan, &pass.map);

    const moe_tensor rows = moe_mlp_forward(call, &pass, by_ids ? plan->ids : MOE_ABSENT);
    moe_combine_desc sum = sum_of(routed, &pass.map, rows, !routed->weight_on_input);
    if (skips_plan) {
        sum.by_slot = true;
        sum.index = plan->ids;
        sum.limit = routed->mlp.experts;
    }
    sum.addend = addend;
    sum.y = y;
    moe_combine(call, sum);
}

moe_combine_desc moe_routed_backward(moe_call *call, const moe_routed *routed,
                                     const moe_mlp_grads_checked *grads, moe_tensor d_y,
                                     moe_tensor d_weights, bool wants_d_x)
{
    moe_mlp_pass pass = take_pass(call, routed);
    if (!routed->weight_on_input)
        pass.out_scale = routed->plan.weights; /* forward applied it in the combine */
    const moe_tensor rows = moe_mlp_backward(call, &pass, grads, d_y, d_weights, wants_d_x);
    return sum_of(routed, &pass.map, rows, routed->weight_on_input);
}

void moe_check_x(moe_call *call, moe_tensor *x)
{
    moe_check_tensor(call, "x", x, MOE_VECTORS, MOE_FLOATS, moe_matrix(MOE_ANY, MOE_POSITIVE));
}

void moe_check_like_x(moe_call *call, const char *name, moe_tensor *tensor, unsigned use,
                      const moe_tensor *x)
{
    moe_check_tensor(call, name, tensor, use | MOE_VECTORS, moe_only(x->dtype),
                     moe_matrix(x->shape[0], x->shape[1]));
}

void moe_check_backward_start(moe_call *call, moe_routed *routed, moe_tensor *d_y, moe_tensor d_z,
                              int64_t rows)
{
    routed->resumes = moe_present(&d_z) && !moe_present(d_y);
    moe_check_like_x(call, "d_y", d_y, routed->resumes ? MOE_OPTIONAL : MOE_IN, &routed->x);
    moe_check_tensor(call, "d_z", &d_z,
                     (routed->resumes ? MOE_IN : MOE_OUT | MOE_OPTIONAL) | MOE_VECTORS,
                     moe_only(routed->x.dtype), moe_matrix(rows, routed->mlp.z_width));
    routed->d_z = d_z;
}

void moe_check_needs_d_y(moe_call *call, const moe_routed *routed, const char *name, bool is_wanted)
{
    if (routed->resumes && is_wanted)
        moe_refuse(call, MOE_ERROR_INVALID, name, "needs d_y, which is missing");
}

static void check_experts(moe_call *call, const moe_experts_args *given, bool is_forward,
                          moe_experts_args *args, moe_routed *routed)
{
    moe_check_struct(call, "args", MOE_IN, args, sizeof *args, given);
    moe_check_range(call, "reserved", args->reserved, 0, 0);
    moe_check_x(call, &args->x);
    moe_check_slots(call, "ids", &args->ids, MOE_IN, MOE_INTEGERS, args->x.shape[0]);
    moe_check_tensor(call, "weights", &args->weights, MOE_IN, moe_any_float(args->x.dtype),
                     moe_matrix(args->ids.shape[0], args->ids.shape[1]));
    moe_check_expert_map(call, &args->expert_map);
    moe_check_live_tokens(call, &args->live_tokens);
    *routed = (moe_routed){0};
    routed->mlp = moe_check_mlp(call, "experts", args->experts, &args->x, MOE_POSITIVE);
    routed->x = args->x;
    routed->weight_on_input = args->weight_on_input;
    routed->plan = (moe_plan_desc){.ids = args->ids,
                                   .weights = args->weights,
                                   .expert_map = args->expert_map,
                                   .live_tokens = args->live_tokens};
    moe_check_capacity(call, args->capacity, is_forward, &routed->plan);
    moe_call_use_saved(call, args->saved, is_forward);
}

moe_status moe_experts_forward(const moe_context *context, const moe_experts_args *args)
{
    moe_call call;
    moe_experts_args own;
    moe_routed routed;
    moe_call_begin(&call, context);
    check_experts(&call, args, true, &own, &routed);
    moe_check_like_x(&call, "y", &own.y, MOE_OUT, &own.x);
    while (moe_call_pass(&call))
        moe_routed_forward(&call, &routed, MOE_ABSENT, own.y);
    return call.status;
}

moe_status moe_experts_backward(const moe_context *context, const moe_experts_args *args,
                                const moe_experts_grads *grads)
{
    moe_call call;
    moe_experts_args forward;
    moe_experts_grads own;
    moe_routed routed;
    moe_call_begin(&call, context);
    check_experts(&call, args, false, &forward, &routed);
    moe_check_struct(&call, "grads", MOE_IN, &own, sizeof own, grads);
    moe_check_backward_start(&call, &routed, &own.d_y, own.d_z, moe_elements(&forward.ids));
    moe_check_like_x(&call, "d_x", &own.d_x, MOE_OUT | MOE_OPTIONAL, &routed.x);
    moe_check_tensor(&call, "d_weights", &own.d_weights, MOE_OUT | MOE_OPTIONAL,
                     moe_any_float(routed.x.dtype),
                     moe_matrix(forward.ids.shape[0], forward.ids.shape[1]));
    const moe_mlp_grads_checked parameters =
        moe_check_mlp_grads(&call, "experts", own.experts, &routed.mlp);
    moe_check_needs_d_y(&call, &routed, "d_weights", moe_present(&own.d_weights));
    moe_check_needs_d_y(&call, &routed, "experts.down", moe_projection_learns(&parameters.down));
    while (moe_call_pass(&call)) {
        moe_combine_desc sum = moe_routed_backward(&call, &routed, &parameters, own.d_y,
                                                   own.d_weights, moe_present(&own.d_x));
        sum.y = own.d_x;
        moe_combine(&call, sum);
    }
    return call.status;
}
