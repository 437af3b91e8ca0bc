/* One expert's projection with its gradients, and the grouped GEMM. */
#include "reference.h"

static ref_matrix apply(moe_tensor matrices, int64_t expert, ref_matrix in)
{
    return ref_product(in, ref_load(ref_select(matrices, expert)));
}

ref_matrix ref_project(const ref_projection *projection, int64_t expert, ref_matrix in)
{
    const ref_matrix out = apply(projection->weight, expert, in);
    const ref_matrix bias = ref_load(ref_select(projection->bias, expert));
    for (int64_t i = 0; bias.value && i < out.rows * out.columns; i++)
        ref_add_term(out, i, 1, bias, i % out.columns);
    if (projection->lora_a.dtype)
        ref_add(out, apply(projection->lora_b, expert, apply(projection->lora_a, expert, in)));
    return out;
}

ref_matrix ref_project_back(const ref_projection *projection, int64_t expert, ref_matrix d_out)
{
    ref_projection back = {.weight = moe_tensor_transpose(projection->weight)};
    if (projection->lora_a.dtype) {
        back.lora_a = moe_tensor_transpose(projection->lora_b);
        back.lora_b = moe_tensor_transpose(projection->lora_a);
    }
    return ref_project(&back, expert, d_out);
}

ref_matrix ref_output_dots(const ref_projection *projection, int64_t expert, ref_matrix in,
                           ref_matrix d_out, ref_matrix back)
{
    const ref_matrix dots = ref_row_dots(back, in);
    if (projection->bias.dtype)
        ref_add(dots, apply(projection->bias, expert, d_out));
    return dots;
}

ref_projection_grads ref_projection_zeros(const ref_projection *projection)
{
    const int64_t *shape = projection->weight.shape;
    return (ref_projection_grads){ref_zeros(shape[0], shape[1] * shape[2]),
                                  ref_zeros(shape[0], shape[1])};
}

void ref_projection_add(const ref_projection_grads *grads, int64_t expert, ref_matrix in,
                        ref_matrix d_out)
{
    const ref_matrix by_output = ref_transpose(d_out);
    const ref_matrix d_weight = ref_product(by_output, ref_transpose(in));
    ref_add_rows(grads->d_weight, &expert, ref_reshape(d_weight, 1, grads->d_weight.columns));
    ref_add_rows(grads->d_bias, &expert, ref_product(ref_constant(1, in.rows, 1), by_output));
}

ref_gemm_result ref_gemm(const ref_gemm_args *args)
{
    const ref_plan *plan = args->plan;
    const int64_t slots = plan->row_to_slot.columns;
    const ref_matrix weights =
        args->weights.value ? ref_reshape(args->weights, slots, 1) : ref_constant(slots, 1, 1);
    const ref_gemm_result result = {
        ref_zeros(slots, args->d_out.columns), ref_zeros(args->in.rows, args->in.columns),
        ref_zeros(slots / plan->top_k, plan->top_k), ref_projection_zeros(&args->projection)};
    for (int64_t e = 0; e < plan->experts; e++) {
        const int64_t mark = ref_mark();
        const int64_t count = (int64_t)plan->counts.value[e];
        const int64_t *in_at = ref_plan_places(plan, e, args->in_at);
        const int64_t *out_at = ref_plan_places(plan, e, args->out_at);
        const int64_t *slot = ref_plan_places(plan, e, MOE_AT_SLOT);
        const ref_matrix in = ref_take_rows(args->in, in_at, count);
        const ref_matrix d_out = ref_take_rows(args->d_out, out_at, count);
        const ref_matrix w = ref_take_rows(weights, slot, count);
        const ref_matrix v = ref_project(&args->projection, e, in);
        const ref_matrix back = ref_project_back(&args->projection, e, d_out);
        ref_add_rows(result.out, out_at, ref_times(v, w));
        ref_add_rows(result.d_in, in_at, ref_times(back, w));
        ref_add_rows(ref_reshape(result.d_weights, slots, 1), slot,
                     ref_output_dots(&args->projection, e, in, d_out, back));
        ref_projection_add(&result.grads, e, in, ref_times(d_out, w));
        ref_release(mark);
    }
    return result;
}
