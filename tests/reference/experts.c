/* The experts, one at a time, forward and backward. */
#include "reference.h"

#include <math.h>

/* z, moved by `shift` times the root of its terms' squares, and then rounded. */
static ref_matrix stored(ref_matrix z, double shift, moe_dtype storage)
{
    if (!z.value)
        return z;
    const ref_matrix moved = ref_zeros(z.rows, z.columns);
    for (int64_t i = 0; i < z.rows * z.columns; i++)
        moved.value[i] = z.value[i] + shift * sqrt(z.square[i]);
    return ref_rounded(moved, storage);
}

/* A step, where z crosses a kink, counts twice: it is either taken whole or not at all, so counted
 * once it would leave no room for any other error. A smooth change has no such second difference.
 */
static void add_change(ref_matrix to, ref_matrix low, ref_matrix high, double bound)
{
    for (int64_t i = 0; i < to.rows * to.columns; i++) {
        const double down = low.value[i] - to.value[i], up = high.value[i] - to.value[i];
        const double change = (fmax(fabs(down), fabs(up)) + fabs(down + up)) / bound;
        to.square[i] += change * change;
    }
}

static ref_activated activate(const ref_experts_args *args, int64_t expert, ref_matrix in)
{
    const ref_mlp *mlp = args->mlp;
    const bool gated = mlp->part[REF_UP].weight.dtype;
    const ref_matrix z[] = {ref_project(&mlp->part[REF_GATE], expert, in),
                            gated ? ref_project(&mlp->part[REF_UP], expert, in) : (ref_matrix){0}};
    const ref_activated act = ref_activate(&mlp->activation, stored(z[0], 0, args->storage),
                                           stored(z[1], 0, args->storage));
    for (int part = 0; mlp->slack > 0 && part <= gated; part++) {
        ref_activated ends[2];
        for (int end = 0; end < 2; end++) {
            const double shift = end ? mlp->slack : -mlp->slack;
            ends[end] =
                ref_activate(&mlp->activation, stored(z[0], part ? 0 : shift, args->storage),
                             stored(z[1], part ? shift : 0, args->storage));
        }
        add_change(act.a, ends[0].a, ends[1].a, mlp->bound);
        add_change(act.by_gate, ends[0].by_gate, ends[1].by_gate, mlp->bound);
        add_change(act.by_up, ends[0].by_up, ends[1].by_up, mlp->bound);
    }
    return act;
}

/* d_a times a slope. What a change of z does to the product follows d_a's value, and not the size
 * of its terms, which may be several times more or less. */
static ref_matrix times_slope(ref_matrix d_a, ref_matrix slope)
{
    const ref_matrix out = ref_times(d_a, slope);
    for (int64_t i = 0; i < out.rows * out.columns; i++) {
        const double own = slope.value[i] * slope.value[i], change = slope.square[i] - own;
        out.square[i] = d_a.square[i] * own + d_a.value[i] * d_a.value[i] * change;
    }
    return out;
}

/* In runs of 128, each scaled so that its largest magnitude is E4M3's. */
static ref_matrix through_fp8(ref_matrix m)
{
    enum { RUN = 128 };
    const ref_matrix out = ref_zeros(m.rows, m.columns);
    for (int64_t row = 0; row < m.rows; row++) {
        for (int64_t first = 0; first < m.columns; first += RUN) {
            const int64_t end = first + RUN < m.columns ? first + RUN : m.columns;
            float largest = 0x1p-100F;
            for (int64_t i = first; i < end; i++)
                largest = fmaxf(largest, fabsf((float)ref_at(m, row, i)));
            for (int64_t i = first; i < end; i++) {
                const float scaled = (float)ref_at(m, row, i) * (448 / largest);
                ref_put(out, row, i, ref_round(MOE_E4M3, scaled) * largest / 448);
            }
        }
    }
    return out;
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
    const bool gated = part[REF_UP].weight.dtype;
    const ref_activated act = activate(args, e, args->in_fp8 ? through_fp8(in) : in);
    const ref_matrix d_out = on_input ? d_y : ref_times(d_y, w);
    const ref_matrix back = ref_project_back(&part[REF_DOWN], e, d_y);
    const ref_matrix d_a = on_input ? back : ref_times(back, w);
    const ref_matrix d_gate = times_slope(d_a, act.by_gate);
    const ref_matrix d_up = times_slope(d_a, act.by_up);

    if (args->wanted & REF_BY_TOKEN) {
        const ref_matrix out =
            ref_project(&part[REF_DOWN], e, args->in_fp8 ? through_fp8(act.a) : act.a);
        const ref_matrix d_in = ref_project_back(&part[REF_GATE], e, d_gate);
        if (gated)
            ref_add(d_in, ref_project_back(&part[REF_UP], e, d_up));
        ref_add_rows(result->y, token, on_input ? out : ref_times(out, w));
        ref_add_rows(result->d_x, token, on_input ? ref_times(d_in, w) : d_in);
        ref_add_rows(ref_reshape(result->d_weights, slots, 1), slot,
                     on_input ? ref_row_dots(d_in, x)
                              : ref_output_dots(&part[REF_DOWN], e, act.a, d_y, back));
    }
    if (args->wanted & REF_BY_EXPERT) {
        ref_projection_add(&result->grads[REF_DOWN], e, act.a, d_out);
        ref_projection_add(&result->grads[REF_GATE], e, in, d_gate);
        if (gated)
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
