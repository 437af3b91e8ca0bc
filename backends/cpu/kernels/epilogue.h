/* The row GEMM's epilogues, from a task's sums to its outputs, a row at a time. */
#ifndef MOE_CPU_KERNELS_EPILOGUE_H
#define MOE_CPU_KERNELS_EPILOGUE_H

#include "backends/cpu/kernels/activation.h"
#include "backends/cpu/kernels/row_task.h"

/* Rounds a part's sums to the storage type, which writes them to z if that is wanted. */
static void round_to_z(const moe_row_gemm_desc *desc, const part *of, int64_t row, moe_real *sums)
{
    const moe_dtype storage = desc->in.dtype;
    if (desc->z.dtype)
        span_store(&desc->z, row, of->joined_first, sums, of->count);
    for (int64_t first = 0; storage != REAL && first < of->count; first += SPAN) {
        const int64_t count = host_min(SPAN, of->count - first);
        uint16_t rounded[SPAN];
        narrow((char *)rounded, storage, 1, sums + first, count);
        widen(sums + first, (const char *)rounded, storage, 1, count);
    }
}

static void finish_activation(const moe_row_gemm_desc *desc, const row_task *task, int64_t row,
                              moe_real *sums)
{
    for (const part *of = task->part; of < task->part + task->parts; of++)
        round_to_z(desc, of, row, sums + of->column);
    const int64_t sums_per_output = desc->act.gating == MOE_GATE_INTERLEAVED ? 2 : 1;
    const int64_t outputs = task->part[0].count / sums_per_output;
    for (int64_t first = 0; first < outputs; first += SPAN) {
        const int64_t count = host_min(SPAN, outputs - first);
        gate_span z;
        moe_real a[SPAN];
        if (desc->act.gating == MOE_GATE_INTERLEAVED)
            unzip_pairs(&z, sums + 2 * first, count);
        else
            widen(z.gate, (const char *)(sums + first), REAL, 1, count);
        if (task->parts == 2)
            widen(z.up, (const char *)(sums + task->part[1].column + first), REAL, 1, count);
        activate(&desc->act, &z, a, count);
        span_store(&desc->out, row, task->part[0].joined_first / sums_per_output + first, a, count);
    }
}

static inline int64_t count_units(const moe_row_gemm_desc *desc)
{
    return moe_divide_up(desc->weight.shape[1], OUTPUT_UNIT);
}

static void finish_gradient(const row_job *job, const part *of, entry at, const moe_real *sums)
{
    const moe_activation_grad_desc *gradient = &job->gradient;
    const moe_real weight = (moe_real)host_slot_weight(&job->desc->scale, at.slot);
    const moe_real a_weight = has_extra(job->desc, MOE_EXTRA_NORMALIZED)
                                  ? (moe_real)host_slot_weight(&job->desc->a_scale, at.slot)
                                  : weight;
    for (int64_t first = 0; first < of->count; first += OUTPUT_UNIT) {
        const moe_real dot =
            activate_grad(gradient, at.row, weight, a_weight, sums + first, of->first + first,
                          host_min(OUTPUT_UNIT, of->count - first));
        if (gradient->d_scale.dtype)
            job->dots[at.row * count_units(job->desc) + (of->first + first) / OUTPUT_UNIT] = dot;
    }
}

static void finish_rows(const row_job *job, const row_task *task, moe_real *sums, int64_t stride)
{
    const moe_row_gemm_desc *desc = job->desc;
    for (int64_t i = 0; i < task->band.rows; i++, sums += stride) {
        const entry at = entry_of(job, task->band.first + i);
        for (const part *of = task->part; of < task->part + task->parts; of++) {
            if (of->bias->dtype)
                span_add(sums + of->column, 1, of->bias, task->band.expert, of->first, of->count);
            if (desc->addend.dtype)
                span_add(sums + of->column, 1, &desc->addend, at.row, of->joined_first, of->count);
        }
        if (has_extra(desc, MOE_EXTRA_ACTIVATION)) {
            finish_activation(desc, task, at.row, sums);
        } else if (has_extra(desc, MOE_EXTRA_GRADIENT)) {
            finish_gradient(job, task->part, at, sums);
        } else {
            if (desc->scale.dtype)
                span_scale(sums, (moe_real)host_slot_weight(&desc->scale, at.slot),
                           task->part->count);
            span_store(&desc->out, host_map_place(&desc->map, desc->out_at, at.row, at.slot),
                       task->part->joined_first, sums, task->part->count);
        }
    }
}

static void foresee_span(prefetch_queue *queue, const moe_tensor *vectors, int64_t line,
                         int64_t first, int64_t count)
{
    if (vectors->dtype)
        prefetch_later(queue, host_at(vectors, line, first),
                       count * moe_dtype_bytes(vectors->dtype));
}

/* The part of z, or of its gradient, behind a span of the activation's outputs. */
static void foresee_gates(prefetch_queue *queue, moe_gating gating, const moe_tensor *z,
                          int64_t row, int64_t first, int64_t count)
{
    const int64_t together = gating == MOE_GATE_INTERLEAVED ? 2 : 1;
    foresee_span(queue, z, row, together * first, together * count);
    if (gating == MOE_GATE_HALVES)
        foresee_span(queue, z, row, z->shape[1] / 2 + first, count);
}

/* Queues the rows that finish_rows will write, and those of z that it will read. */
static void foresee_rows(const row_job *job, const row_task *task, prefetch_queue *queue)
{
    const moe_row_gemm_desc *desc = job->desc;
    const int64_t sums_per_output = pairing(desc) == MOE_GATE_INTERLEAVED ? 2 : 1;
    const int64_t first = task->part->joined_first / sums_per_output;
    const int64_t count = task->part->count / sums_per_output;
    for (int64_t i = 0; i < task->band.rows; i++) {
        const entry at = entry_of(job, task->band.first + i);
        const int64_t place = host_map_place(&desc->map, desc->out_at, at.row, at.slot);
        foresee_gates(queue, desc->act.gating, &desc->z, at.row, first, count);
        foresee_gates(queue, has_extra(desc, MOE_EXTRA_GRADIENT) ? desc->act.gating : MOE_GATE_NONE,
                      &desc->out, place, first, count);
        foresee_span(queue, &desc->scaled_a, at.row, first, count);
    }
}

/* Adds up d_scale for the rows of some bands, once their tasks are done. */
static void finish_dots(const row_job *job, int64_t bands)
{
    const int64_t units = count_units(job->desc);
    for (const band *rows = job->bands; rows < job->bands + bands; rows++)
        for (int64_t i = 0; i < rows->rows; i++) {
            const entry at = entry_of(job, rows->first + i);
            moe_real dot = 0;
            for (int64_t unit = 0; unit < units; unit++)
                dot += job->dots[at.row * units + unit];
            host_set_slot(&job->desc->d_scale, at.slot, dot);
        }
}

#endif
