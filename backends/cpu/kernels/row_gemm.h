/* The row GEMM. Bands of many rows go through the packed pipeline, with the gathered input on the
 * left and the weights on the right. Bands of few rows stream the weights in place. */
#ifndef MOE_CPU_KERNELS_ROW_GEMM_H
#define MOE_CPU_KERNELS_ROW_GEMM_H

#include "backends/cpu/kernels/bands.h"
#include "backends/cpu/kernels/gemv_split_k.h"
#include "backends/cpu/kernels/pipeline.h"

static void describe_weights(source *to, const moe_row_gemm_desc *desc, int64_t expert,
                             const part *of, const depth_run *run)
{
    const moe_tensor *weight = run->in_second ? &desc->weight2 : of->weight;
    const int quant = moe_is_quantised(weight);
    to->along_depth = quant ? !desc->scaling.is_transposed : weight->stride[2] <= weight->stride[1];
    to->lines = to->along_depth ? of->count : run->count;
    to->length = to->along_depth ? run->count : of->count;
    to->stride = weight->stride[to->along_depth ? 2 : 1];
    to->first_column = of->column;
    to->dtype = weight->dtype;
    if (quant)
        to->quant = quant_part(desc, weight, expert, of->first, run->first);
    const char *first =
        quant ? (const char *)to->quant.codes : host_at3(weight, expert, of->first, run->first);
    const int64_t bytes =
        quant ? to->quant.step
              : weight->stride[to->along_depth ? 1 : 2] * moe_dtype_bytes(weight->dtype);
    for (int64_t line = 0; line < to->lines; line++)
        to->line[line] = first + line * bytes;
}

static void row_describe(const void *argument, step *next)
{
    const row_job *job = argument;
    const moe_row_gemm_desc *desc = job->desc;
    const row_task task = row_tasks_of(job, next->task, 1);
    const depth_run run = depth_run_of(desc, next->index, BLOCK_DEPTH);
    next->rows = task.band.rows;
    next->columns = task.part[task.parts - 1].column + task.part[task.parts - 1].count;
    next->depth = run.count;
    next->is_last = run.is_last;
    source *in = &next->sources[0];
    in->lines = task.band.rows;
    in->length = run.count;
    in->stride = 1;
    in->dtype = desc->in.dtype;
    in->along_depth = 1;
    for (int64_t i = 0; i < in->lines; i++)
        in->line[i] = input_of(job, task.band.first + i, run.joined_first);
    next->sources[2].lines = 0;
    for (int i = 0; i < task.parts; i++)
        describe_weights(&next->sources[1 + i], desc, task.band.expert, &task.part[i], &run);
}

static row_task strip_task(const row_job *job, int64_t index, host_range rows)
{
    row_task task = row_tasks_of(job, index, 1);
    task.band.first += (int32_t)rows.begin;
    task.band.rows = (int32_t)(rows.end - rows.begin);
    return task;
}

static void row_foresee(const void *job, int64_t index, host_range rows, prefetch_queue *queue)
{
    const row_task task = strip_task(job, index, rows);
    foresee_rows(job, &task, queue);
}

static void row_finish(const void *job, int64_t index, host_range rows, moe_real *sums)
{
    const row_task task = strip_task(job, index, rows);
    finish_rows(job, &task, sums, SUMS_STRIDE);
}

static void many_rows_work(const void *job, const cpu_worker *worker)
{
    static const pipeline_stages stages = {row_describe, row_foresee, row_finish};
    run_pipeline(&stages, job, worker);
}

static int64_t dots_bytes(const moe_row_gemm_desc *desc)
{
    return desc->d_scale.dtype ? desc->map.rows * count_units(desc) * (int64_t)sizeof(moe_real) : 0;
}

static int64_t row_gemm_scratch(const void *argument)
{
    const moe_row_gemm_desc *desc = argument;
    if (has_extra(desc, MOE_EXTRA_JOIN_OUT) &&
        (pairing(desc) == MOE_GATE_INTERLEAVED || has_extra(desc, MOE_EXTRA_GRADIENT)))
        return CPU_DECLINED;
    return run_sums_bytes(desc) + dots_bytes(desc) +
           most_bands(&desc->map, BLOCK_ROWS) * (int64_t)sizeof(band);
}

static moe_status run_bands(const moe_launch *launch, row_job job, const band *begin,
                            const band *end, int is_few)
{
    const int64_t bands = end - begin;
    if (bands == 0)
        return MOE_OK;
    const int64_t weights = separate_weights(job.desc);
    job.bands = begin;
    if (is_few)
        job.width = job.desc->d_scale.dtype || job.run_sums ? OUTPUT_UNIT : GEMV_OUTPUTS;
    else
        job.width = share_columns(launch, bands * weights, job.outputs,
                                  widest_task(job.desc, BLOCK_COLUMNS), OUTPUT_UNIT);
    job.across = weights * moe_divide_up(job.outputs, job.width);
    const moe_status status =
        moe_cpu_run(launch, bands * job.across, is_few ? gemv_work : many_rows_work, &job);
    if (status == MOE_OK && job.desc->d_scale.dtype)
        finish_dots(&job, bands);
    return status;
}

static moe_status row_gemm(const moe_launch *launch, const void *argument)
{
    const moe_row_gemm_desc *desc = argument;
    char *const dots = (char *)cpu_scratch(launch) + run_sums_bytes(desc);
    band *const begin = (band *)(dots + dots_bytes(desc));
    band *const end = begin + most_bands(&desc->map, BLOCK_ROWS);
    band_lists lists = {begin, end, streamed_rows(desc), BLOCK_ROWS};
    row_job job = {.desc = desc,
                   .dots = (moe_real *)dots,
                   .outputs = count_outputs(desc),
                   .gradient = {.act = desc->act,
                                .z = desc->z,
                                .d_z = desc->out,
                                .scaled_a = desc->scaled_a,
                                .d_scale = desc->d_scale}};
    int32_t slots[MOE_MAX_IDS];
    job.slots = list_bands(&lists, desc, slots);
    for (int64_t slot = 0; desc->d_scale.dtype && slot < desc->map.rows; slot++)
        host_set_slot(&desc->d_scale, slot, 0);
    moe_status status = run_bands(launch, job, begin, lists.many_end, 0);
    if (status == MOE_OK)
        status = sum_runs(launch, &job, lists.gemv_begin, end);
    return status != MOE_OK ? status : run_bands(launch, job, lists.gemv_begin, end, 1);
}

#endif
