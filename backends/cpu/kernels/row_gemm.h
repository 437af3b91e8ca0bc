/* The row GEMM. Bands of many rows go through the packed pipeline, with the gathered input on the
 * left and the weights on the right. Bands of few rows stream the weights in place. */
#ifndef MOE_CPU_KERNELS_ROW_GEMM_H
#define MOE_CPU_KERNELS_ROW_GEMM_H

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

/* Bands of many rows fill an array from its start, and bands of few from its end. */
typedef struct band_lists {
    band *many_end;
    band *gemv_begin;
    int64_t gemv_rows;
} band_lists;

static int64_t most_bands(const moe_row_gemm_desc *desc)
{
    return desc->map.rows / BLOCK_ROWS + host_min(desc->map.experts, desc->map.rows) + 1;
}

static void add_bands(band_lists *lists, int64_t expert, int64_t first, int64_t rows)
{
    if (rows > 0 && rows <= lists->gemv_rows) {
        *--lists->gemv_begin = (band){(int32_t)expert, (int32_t)first, (int32_t)rows};
        return;
    }
    for (int64_t bands = moe_divide_up(rows, BLOCK_ROWS); bands > 0; bands--) {
        const int64_t height = rows / bands;
        *lists->many_end++ = (band){(int32_t)expert, (int32_t)first, (int32_t)height};
        first += height;
        rows -= height;
    }
}

static void list_planned(band_lists *lists, const moe_row_map *map)
{
    int64_t done = 0; /* keeps bands apart, whatever the offsets hold */
    for (int64_t expert = 0; expert < (map->offsets.dtype ? map->experts : 1); expert++) {
        const host_range rows = host_map_rows(map, expert, expert + 1);
        const int64_t first = rows.begin > done ? rows.begin : done;
        if (rows.end > first) {
            add_bands(lists, expert, first, rows.end - first);
            done = rows.end;
        }
    }
}

/* Sorts the slots as a plan would, so that both give the same bits. */
static void list_by_ids(band_lists *lists, const moe_row_map *map, int32_t slots[MOE_MAX_IDS])
{
    int32_t experts[MOE_MAX_IDS];
    int64_t count = 0;
    for (int32_t slot = 0; slot < map->rows; slot++) {
        const int64_t top_k = map->ids.shape[1];
        const int64_t expert = host_get_index(&map->ids, slot / top_k, slot % top_k, map->experts);
        if (expert < 0 || host_map_row(map, slot) < 0)
            continue;
        int64_t place = count++;
        for (; place > 0 && experts[place - 1] > expert; place--) {
            experts[place] = experts[place - 1];
            slots[place] = slots[place - 1];
        }
        experts[place] = (int32_t)expert;
        slots[place] = slot;
    }
    for (int64_t first = 0, end = 1; end <= count; end++)
        if (end == count || experts[end] != experts[first]) {
            add_bands(lists, experts[first], first, end - first);
            first = end;
        }
}

static int has_lines(const moe_tensor *weight)
{
    return !weight->dtype || weight->stride[1] == 1 || weight->stride[2] == 1;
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
    return run_sums_bytes(desc) + dots_bytes(desc) + most_bands(desc) * (int64_t)sizeof(band);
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
    band *const end = begin + most_bands(desc);
    /* Streaming sums in another order, so it would make a token's bits depend on its company. */
    const int may_stream = !(desc->head.flags & MOE_BATCH_INVARIANT) && has_lines(&desc->weight) &&
                           has_lines(&desc->weight2) && !desc->scaling.is_transposed;
    band_lists lists = {begin, end, may_stream ? GEMV_ROWS : 0};
    row_job job = {.desc = desc,
                   .dots = (moe_real *)dots,
                   .outputs = count_outputs(desc),
                   .gradient = {.act = desc->act,
                                .z = desc->z,
                                .d_z = desc->out,
                                .scaled_a = desc->scaled_a,
                                .d_scale = desc->d_scale}};
    int32_t slots[MOE_MAX_IDS];
    if (has_extra(desc, MOE_EXTRA_IDS)) {
        list_by_ids(&lists, &desc->map, slots);
        job.slots = slots;
    } else {
        list_planned(&lists, &desc->map);
    }
    for (int64_t slot = 0; desc->d_scale.dtype && slot < desc->map.rows; slot++)
        host_set_slot(&desc->d_scale, slot, 0);
    moe_status status = run_bands(launch, job, begin, lists.many_end, 0);
    if (status == MOE_OK)
        status = sum_runs(launch, &job, lists.gemv_begin, end);
    return status != MOE_OK ? status : run_bands(launch, job, lists.gemv_begin, end, 1);
}

#endif
