/* The experts, one at a time, forward and backward. */
#include "reference.h"

static ref_matrix stored_projection(const ref_experts_args *args, int part, int64_t expert,
                                    ref_matrix in)
{
    const ref_projection *projection = &args->mlp->part[part];
    if (!projection->weight.dtype)
        return (ref_matrix){0};
    return ref_rounded(ref_project(projection, expert, in, args->storage), args->storage);
}

static void add_expert(const ref_experts_args *args, int64_t e, const ref_experts_result *result)
{
    const ref_projection *part = args->mlp->part;
    const bool on_input = args->weight_on_input;
    const int64_t slots = args->plan->row_to_slot.columns;
    const int64_t count = (int64_t)args->plan->counts.value[e];
    const int64_t *token = ref_plan_places(args->plan, e, MOE_AT_TOKEN);
    const int64_t *slot = ref_plan_places(args->plan, e, MOE_AT_SLOT);
    const ref_matrix x = ref_take_rows(args->x, token, count);
    const ref_matrix d_y = ref_take_rows(args->d_y, token, count);
    const ref_matrix w = ref_take_rows(ref_reshape(args->weights, slots, 1), slot, count);

    const ref_matrix in = on_input ? ref_rounded(ref_times(x, w), args->storage) : x;
    const ref_matrix gate = stored_projection(args, REF_GATE, e, in);
    const ref_matrix up = stored_projection(args, REF_UP, e, in);
    const ref_activated act = ref_activate(&args->mlp->activation, gate, up);
    const ref_matrix d_out = on_input ? d_y : ref_times(d_y, w);
    const ref_matrix back = ref_project_back(&part[REF_DOWN], e, d_y, args->storage);
    const ref_matrix d_a = on_input ? back : ref_times(back, w);
    const ref_matrix d_gate = ref_times(d_a, act.by_gate);
    const ref_matrix d_up = ref_times(d_a, act.by_up);

    if (args->wanted & REF_BY_TOKEN) {
        /* These take a and d_z, which a driver rounds and the oracle does not: rounding their
         * adapters' products would only add errors of its own. */
        const ref_matrix out = ref_project(&part[REF_DOWN], e, act.a, MOE_F64);
        const ref_matrix d_in = ref_project_back(&part[REF_GATE], e, d_gate, MOE_F64);
        if (up.value)
            ref_add(d_in, ref_project_back(&part[REF_UP], e, d_up, MOE_F64));
        ref_add_rows(result->y, token, on_input ? out : ref_times(out, w));
        ref_add_rows(result->d_x, token, on_input ? ref_times(d_in, w) : d_in);
        ref_add_rows(ref_reshape(result->d_weights, slots, 1), slot,
                     on_input ? ref_row_dots(d_in, x)
                              : ref_output_dots(&part[REF_DOWN], e, act.a, d_y, back));
    }
    if (args->wanted & REF_BY_EXPERT) {
        ref_projection_add(&result->grads[REF_DOWN], e, act.a, d_out);
        ref_projection_add(&result->grads[REF_GATE], e, in, d_gate);
        if (up.value)
            ref_projection_add(&result->grads[REF_UP], e, in, d_up);
    }
}

ref_experts_result ref_experts(const ref_experts_args *args)
{
    ref_experts_result result = {0};
    if (args->wanted & REF_BY_TOKEN) {
        result.y = ref_zeros(args->x.rows, args->x.columns);
        result.d_x = ref_zeros(args->x.rows, args->x.columns);
        result.d_weights = ref_zeros(args->x.rows, args->plan->top_k);
    }
    for (int part = 0; args->wanted & REF_BY_EXPERT && part < REF_PARTS; part++)
        result.grads[part] = ref_projection_zeros(&args->mlp->part[part]);
    for (int64_t e = 0; e < args->plan->experts; e++) {
        const int64_t mark = ref_mark();
        if (args->plan->counts.value[e] > 0)
            add_expert(args, e, &result);
        ref_release(mark);
    }
    return result;
}
