/* Combine, a token at a time, and its backward. */
#ifndef MOE_CPU_KERNELS_COMBINE_H
#define MOE_CPU_KERNELS_COMBINE_H

#include "backends/cpu/kernels/long_sum.h"

static void combine_span(const moe_combine_desc *desc, int64_t token, moe_real *sum, int64_t first,
                         int64_t count)
{
    const int64_t top_k = desc->index.shape[1];
    for (int64_t choice = 0; choice < top_k; choice++) {
        const int64_t row = host_get_index(&desc->index, token, choice, desc->limit);
        if (row < 0)
            continue;
        const moe_real weight =
            desc->weights.dtype ? (moe_real)host_get(&desc->weights, token, choice) : 1;
        if (weight != 0)
            span_add(sum, weight, &desc->rows, desc->by_slot ? token * top_k + choice : row, first,
                     count);
    }
    if (desc->addend.dtype)
        span_add(sum, 1, &desc->addend, token, first, count);
}

static void combine_tokens(const void *argument, int64_t begin, int64_t end)
{
    enum { LONG_SPAN = 4 * SPAN }; /* longer runs of each row suit the hardware's prefetcher */
    const moe_combine_desc *desc = argument;
    const int64_t live = host_live_tokens(&desc->live_tokens, desc->y.shape[0]);
    for (int64_t token = begin; token < end; token++)
        for (int64_t first = 0; first < desc->y.shape[1]; first += LONG_SPAN) {
            const int64_t count = host_min(LONG_SPAN, desc->y.shape[1] - first);
            moe_real sum[LONG_SPAN];
            span_zero(sum, count);
            if (token < live)
                combine_span(desc, token, sum, first, count);
            span_store(&desc->y, token, first, sum, count);
        }
}

static moe_status combine(const moe_launch *launch, const void *argument)
{
    const moe_combine_desc *desc = argument;
    moe_cpu_loop(launch, desc->y.shape[0], cpu_grain(desc->y.shape[1] * (desc->index.shape[1] + 1)),
                 combine_tokens, desc);
    return MOE_OK;
}

/* The slots that name each row, as lists in slot order that end in -1. */
typedef struct combine_grad_job {
    const moe_combine_grad_desc *desc;
    int32_t *first_slot; /* [R] */
    int32_t *next_slot;  /* [T*k] */
} combine_grad_job;

static int64_t combine_grad_scratch(const void *argument)
{
    const moe_combine_grad_desc *desc = argument;
    const int64_t links = desc->d_rows.shape[0] + desc->index.shape[0] * desc->index.shape[1];
    return desc->d_rows.dtype ? links * (int64_t)sizeof(int32_t) : 0;
}

static void link_slots(const combine_grad_job *job)
{
    const moe_combine_grad_desc *desc = job->desc;
    const int64_t rows = desc->d_rows.shape[0];
    const int64_t top_k = desc->index.shape[1];
    memset(job->first_slot, -1, (size_t)rows * sizeof *job->first_slot);
    for (int64_t slot = desc->index.shape[0] * top_k - 1; slot >= 0; slot--) {
        const int64_t row = host_get_index(&desc->index, slot / top_k, slot % top_k, rows);
        if (row >= 0 && host_slot_weight(&desc->weights, slot) != 0) {
            job->next_slot[slot] = job->first_slot[row];
            job->first_slot[row] = (int32_t)slot;
        }
    }
}

static void combine_grad_rows(const void *argument, int64_t begin, int64_t end)
{
    const combine_grad_job *job = argument;
    const moe_combine_grad_desc *desc = job->desc;
    for (int64_t row = begin; row < end; row++)
        for (int64_t first = 0; first < desc->d_y.shape[1]; first += SPAN) {
            const int64_t count = host_min(SPAN, desc->d_y.shape[1] - first);
            long_sum sum;
            long_sum_begin(&sum, count);
            for (int32_t slot = job->first_slot[row]; slot >= 0; slot = job->next_slot[slot]) {
                span_add(sum.run, (moe_real)host_slot_weight(&desc->weights, slot), &desc->d_y,
                         slot / desc->index.shape[1], first, count);
                long_sum_count(&sum);
            }
            span_store(&desc->d_rows, row, first, long_sum_end(&sum), count);
        }
}

static void write_product(const moe_combine_grad_desc *desc, int64_t token, int64_t choice,
                          int64_t row)
{
    for (int64_t first = 0; first < desc->d_y.shape[1]; first += SPAN) {
        const int64_t count = host_min(SPAN, desc->d_y.shape[1] - first);
        moe_real product[SPAN];
        moe_real d_y[SPAN];
        if (row < 0) {
            span_zero(product, count);
        } else {
            span_load(product, &desc->rows, row, first, count);
            span_load(d_y, &desc->d_y, token, first, count);
            for (int64_t i = 0; i < count; i++)
                product[i] *= d_y[i];
        }
        narrow(host_at3(&desc->product, token, choice, first), desc->product.dtype, 1, product,
               count);
    }
}

static void combine_grad_tokens(const void *argument, int64_t begin, int64_t end)
{
    const moe_combine_grad_desc *desc = argument;
    for (int64_t token = begin; token < end; token++)
        for (int64_t choice = 0; choice < desc->index.shape[1]; choice++) {
            const int64_t row = host_get_index(&desc->index, token, choice, desc->rows.shape[0]);
            if (desc->d_weights.dtype)
                host_set(&desc->d_weights, token, choice,
                         row < 0 ? 0 : line_dot(&desc->d_y, token, &desc->rows, row));
            if (desc->product.dtype)
                write_product(desc, token, choice, row);
        }
}

static moe_status combine_grad(const moe_launch *launch, const void *argument)
{
    const moe_combine_grad_desc *desc = argument;
    const int64_t width = desc->d_y.shape[1];
    if (desc->d_rows.dtype) {
        int32_t *links = cpu_scratch(launch);
        const combine_grad_job job = {desc, links, links + desc->d_rows.shape[0]};
        link_slots(&job);
        moe_cpu_loop(launch, desc->d_rows.shape[0], cpu_grain(width), combine_grad_rows, &job);
    }
    if (desc->d_weights.dtype || desc->product.dtype)
        moe_cpu_loop(launch, desc->index.shape[0], cpu_grain(width * desc->index.shape[1]),
                     combine_grad_tokens, desc);
    return MOE_OK;
}

#endif
