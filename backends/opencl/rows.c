/* The kernels that move, sum and activate vectors. */
#include "backends/opencl/slots.h"

void gather(job *j, const moe_gather_desc *desc)
{
    LAUNCH(j, in_real("move", desc->in.dtype), "gather",
           segments(desc->map.rows, desc->out.shape[1]), MAP(desc->map), TENSOR(desc->in),
           TENSOR(desc->bias), TENSOR(desc->addend), TENSOR(desc->scale), TENSOR(desc->out),
           INT(desc->in_at), INT(desc->out_at));
}

void dispatch(job *j, const moe_dispatch_desc *desc)
{
    LAUNCH(j, in_real("move", MOE_F32), "dispatch",
           segments(desc->rows.shape[0], desc->rows.shape[1]), TENSOR(desc->row_to_slot),
           TENSOR(desc->x), TENSOR(desc->rows), LONG(desc->x.shape[0] * desc->top_k),
           INT(desc->top_k));
}

void fill(job *j, const moe_fill_desc *desc)
{
    const moe_tensor out = desc->out.rank == 2 ? moe_unsqueeze(desc->out) : desc->out;
    LAUNCH(j, in_real("move", MOE_F32), "fill", segments(out.shape[0] * out.shape[1], out.shape[2]),
           MAP(desc->map), TENSOR(out), INT(out.shape[1]), INT(desc->at), INT(desc->value));
}

void combine(job *j, const moe_combine_desc *desc)
{
    const int64_t tokens = desc->y.shape[0];
    LAUNCH(j, ((variant){.source = "combine", .storage = desc->y.dtype}), "combine",
           segments(tokens, desc->y.shape[1]), TENSOR(desc->rows), TENSOR(desc->index),
           TENSOR(desc->weights), TENSOR(desc->addend), TENSOR(desc->live_tokens), TENSOR(desc->y),
           INT(tokens), LONG(desc->limit), INT(desc->by_slot));
}

void combine_grad(job *j, const moe_combine_grad_desc *desc)
{
    const variant program = {.source = "combine", .storage = desc->d_y.dtype};
    const int64_t rows = (desc->d_rows.dtype ? desc->d_rows : desc->rows).shape[0];
    const moe_tensor distinct_rows = desc->distinct ? desc->d_rows : MOE_ABSENT;
    if (distinct_rows.dtype) {
        fill(j, &(moe_fill_desc){.out = distinct_rows});
    } else if (desc->d_rows.dtype) {
        const moe_row_map by_row = sorted_slots(j, desc->index, (int32_t)lesser(rows, INT32_MAX));
        LAUNCH(j, program, "row_grads", segments(rows, desc->d_y.shape[1]), MAP(by_row),
               TENSOR(desc->weights), TENSOR(desc->d_y), TENSOR(desc->d_rows));
    }
    if (distinct_rows.dtype || desc->d_weights.dtype || desc->product.dtype)
        LAUNCH(j, program, "slot_grads", desc->index.shape[0] * desc->index.shape[1],
               TENSOR(desc->rows), TENSOR(desc->index), TENSOR(desc->weights), TENSOR(desc->d_y),
               TENSOR(distinct_rows), TENSOR(desc->d_weights), TENSOR(desc->product), LONG(rows));
}

void row_dot(job *j, const moe_row_dot_desc *desc)
{
    LAUNCH(j, in_real("sums", desc->left.dtype), "row_dot", desc->map.rows, MAP(desc->map),
           TENSOR(desc->left), TENSOR(desc->right), TENSOR(desc->addend), TENSOR(desc->out),
           INT(desc->left_at), INT(desc->right_at));
}

void column_sum(job *j, const moe_column_sum_desc *desc)
{
    const variant program = job_fit(j, in_real("sums", desc->in.dtype), "column_sum");
    LAUNCH(j, program, "column_sum",
           desc->out.shape[0] * moe_divide_up(desc->out.shape[1], SUM_COLUMNS), MAP(desc->map),
           TENSOR(desc->in), TENSOR(desc->scale), TENSOR(desc->out), INT(desc->in_at),
           INT(desc->accumulate));
}

void normalize(job *j, const moe_normalize_desc *desc)
{
    LAUNCH(j, in_real("normalize", MOE_F32), "normalize_scales", desc->map.experts, MAP(desc->map),
           TENSOR(desc->scale), TENSOR(desc->normalized), TENSOR(desc->factors));
}

#define ACT(act)                                                                                   \
    INT((act).function), INT((act).gating), REAL((act).alpha), REAL((act).limit),                  \
        REAL((act).up_offset)

void activation(job *j, const moe_activation_desc *desc)
{
    LAUNCH(j, in_real("activation", desc->z.dtype), "activation",
           segments(desc->map.rows, desc->a.shape[1]), MAP(desc->map), TENSOR(desc->z),
           TENSOR(desc->a), ACT(desc->act));
}

void activation_grad(job *j, const moe_activation_grad_desc *desc)
{
    LAUNCH(j, in_real("activation", desc->z.dtype), "activation_grad", desc->map.rows,
           MAP(desc->map), TENSOR(desc->z), TENSOR(desc->d_a), TENSOR(desc->scale),
           TENSOR(desc->d_z), TENSOR(desc->scaled_a), TENSOR(desc->d_scale), ACT(desc->act));
}
