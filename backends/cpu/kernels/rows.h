/* The kernels that take one row at a time: gather, row dot, column sum and the activation. */
#ifndef MOE_CPU_KERNELS_ROWS_H
#define MOE_CPU_KERNELS_ROWS_H

#include "backends/cpu/kernels/activation.h"
#include "backends/cpu/kernels/long_sum.h"

static void gather_rows(const void *argument, int64_t begin, int64_t end)
{
    const moe_gather_desc *desc = argument;
    const moe_row_map *map = &desc->map;
    const int64_t width = desc->out.shape[1];
    for (int64_t row = begin; row < end; row++) {
        if (!host_map_has_row(map, row))
            continue;
        const int64_t slot = host_map_slot(map, row);
        for (int64_t first = 0; first < width; first += SPAN) {
            const int64_t count = host_min(SPAN, width - first);
            moe_real span[SPAN];
            span_load(span, &desc->in, host_map_place(map, desc->in_at, row, slot), first, count);
            if (desc->bias.dtype)
                span_add(span, 1, &desc->bias, host_map_expert(map, row), first, count);
            if (desc->addend.dtype)
                span_add(span, 1, &desc->addend, row, first, count);
            if (desc->scale.dtype)
                span_scale(span, (moe_real)host_slot_weight(&desc->scale, slot), count);
            span_store(&desc->out, host_map_place(map, desc->out_at, row, slot), first, span,
                       count);
        }
    }
}

static moe_status gather(const moe_launch *launch, const void *argument)
{
    const moe_gather_desc *desc = argument;
    moe_cpu_loop(launch, desc->map.rows, cpu_grain(desc->out.shape[1]), gather_rows, desc);
    return MOE_OK;
}

static void dot_slots(const void *argument, int64_t begin, int64_t end)
{
    const moe_row_dot_desc *desc = argument;
    const moe_row_map *map = &desc->map;
    for (int64_t slot = begin; slot < end; slot++) {
        const int64_t row = host_map_row(map, slot);
        moe_real dot = 0;
        if (row >= 0) {
            const int64_t right = desc->right_at == MOE_AT_EXPERT
                                      ? host_map_expert(map, row)
                                      : host_map_place(map, desc->right_at, row, slot);
            dot = line_dot(&desc->left, host_map_place(map, desc->left_at, row, slot), &desc->right,
                           right);
            if (desc->addend.dtype)
                dot += (moe_real)host_slot_weight(&desc->addend, slot);
        }
        host_set_slot(&desc->out, slot, dot);
    }
}

static moe_status row_dot(const moe_launch *launch, const void *argument)
{
    const moe_row_dot_desc *desc = argument;
    moe_cpu_loop(launch, desc->map.rows, cpu_grain(desc->left.shape[1]), dot_slots, desc);
    return MOE_OK;
}

enum { SUM_COLUMNS = 256 };
_Static_assert((int)SUM_COLUMNS <= SPAN, "an item's columns are one span");

/* An item is SUM_COLUMNS columns of one expert. */
static void sum_columns(const void *argument, int64_t begin, int64_t end)
{
    const moe_column_sum_desc *desc = argument;
    const moe_row_map *map = &desc->map;
    const int64_t spans = moe_divide_up(desc->out.shape[1], SUM_COLUMNS);
    for (int64_t item = begin; item < end; item++) {
        const int64_t expert = item / spans;
        const int64_t first = item % spans * SUM_COLUMNS;
        const int64_t count = host_min(SUM_COLUMNS, desc->out.shape[1] - first);
        const host_range rows = host_map_rows(map, expert, expert + 1);
        long_sum sum;
        long_sum_begin(&sum, count);
        for (int64_t row = rows.begin; row < rows.end; row++) {
            const int64_t slot = host_map_slot(map, row);
            span_add(sum.run, (moe_real)host_slot_weight(&desc->scale, slot), &desc->in,
                     host_map_place(map, desc->in_at, row, slot), first, count);
            long_sum_count(&sum);
        }
        moe_real *total = long_sum_end(&sum);
        if (desc->accumulate)
            span_add(total, 1, &desc->out, expert, first, count);
        span_store(&desc->out, expert, first, total, count);
    }
}

static moe_status column_sum(const moe_launch *launch, const void *argument)
{
    const moe_column_sum_desc *desc = argument;
    const int64_t experts = desc->out.shape[0];
    moe_cpu_loop(launch, experts * moe_divide_up(desc->out.shape[1], SUM_COLUMNS),
                 cpu_grain((desc->map.rows / experts + 1) * SUM_COLUMNS), sum_columns, desc);
    return MOE_OK;
}

static void activate_rows(const void *argument, int64_t begin, int64_t end)
{
    const moe_activation_desc *desc = argument;
    const int64_t width = desc->a.shape[1];
    for (int64_t row = begin; row < end; row++) {
        if (!host_map_has_row(&desc->map, row))
            continue;
        for (int64_t first = 0; first < width; first += SPAN) {
            const int64_t count = host_min(SPAN, width - first);
            gate_span z;
            moe_real a[SPAN];
            gates_load(&z, desc->act.gating, &desc->z, row, first, count);
            activate(&desc->act, &z, a, count);
            span_store(&desc->a, row, first, a, count);
        }
    }
}

static moe_status activation(const moe_launch *launch, const void *argument)
{
    const moe_activation_desc *desc = argument;
    moe_cpu_loop(launch, desc->map.rows, cpu_grain(desc->z.shape[1]), activate_rows, desc);
    return MOE_OK;
}

static void activate_grad_rows(const void *argument, int64_t begin, int64_t end)
{
    const moe_activation_grad_desc *desc = argument;
    const int64_t width = desc->d_a.shape[1];
    for (int64_t row = begin; row < end; row++) {
        if (!host_map_has_row(&desc->map, row))
            continue;
        const int64_t slot = host_map_slot(&desc->map, row);
        const moe_real weight = (moe_real)host_slot_weight(&desc->scale, slot);
        moe_real dot = 0;
        for (int64_t first = 0; first < width; first += SPAN) {
            const int64_t count = host_min(SPAN, width - first);
            moe_real d_a[SPAN];
            span_load(d_a, &desc->d_a, row, first, count);
            dot += activate_grad(desc, row, weight, weight, d_a, first, count);
        }
        if (desc->d_scale.dtype)
            host_set_slot(&desc->d_scale, slot, dot);
    }
}

static moe_status activation_grad(const moe_launch *launch, const void *argument)
{
    const moe_activation_grad_desc *desc = argument;
    for (int64_t slot = 0; desc->d_scale.dtype && slot < desc->map.rows; slot++)
        host_set_slot(&desc->d_scale, slot, 0);
    moe_cpu_loop(launch, desc->map.rows, cpu_grain(desc->z.shape[1]), activate_grad_rows, desc);
    return MOE_OK;
}

#endif
