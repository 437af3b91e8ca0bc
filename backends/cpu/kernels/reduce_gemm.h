/* The reduction GEMM. A task owns one block of one expert's output and walks all that expert's
 * rows in order, so it needs no atomics and no zeroing. */
#ifndef MOE_CPU_KERNELS_REDUCE_GEMM_H
#define MOE_CPU_KERNELS_REDUCE_GEMM_H

#include "backends/cpu/kernels/pipeline.h"

typedef struct reduce_job {
    moe_reduce_gemm_desc desc; /* with the output's shorter stride last */
    int64_t height;
    int64_t width;
    int64_t down;
    int64_t across;
} reduce_job;

typedef struct reduce_task {
    int64_t expert;
    int64_t top;
    int64_t height;
    int64_t first;
    int64_t width;
} reduce_task;

static reduce_task reduce_task_of(const reduce_job *job, int64_t task)
{
    const int64_t *shape = job->desc.out.shape;
    const int64_t top = task / job->across % job->down * job->height;
    const int64_t first = task % job->across * job->width;
    return (reduce_task){task / job->across / job->down, top, host_min(job->height, shape[1] - top),
                         first, host_min(job->width, shape[2] - first)};
}

static void describe_vectors(source *to, const moe_row_map *map, host_range rows,
                             const moe_tensor *vectors, moe_place place, int64_t first,
                             int64_t count)
{
    to->lines = rows.end - rows.begin;
    to->length = count;
    to->stride = 1;
    to->first_column = 0;
    to->dtype = vectors->dtype;
    to->along_depth = 0;
    for (int64_t row = rows.begin; row < rows.end; row++)
        to->line[row - rows.begin] =
            host_at(vectors, host_map_place(map, place, row, host_map_slot(map, row)), first);
}

static void reduce_describe(const void *argument, step *next)
{
    const reduce_job *job = argument;
    const moe_reduce_gemm_desc *desc = &job->desc;
    const reduce_task task = reduce_task_of(job, next->task);
    const host_range all = host_map_rows(&desc->map, task.expert, task.expert + 1);
    /* Steps are about equal, as a short one would leave no time for its prefetches. */
    const int64_t steps = moe_divide_up(all.end - all.begin, BLOCK_DEPTH);
    const int64_t depth =
        steps ? host_round_up(moe_divide_up(all.end - all.begin, steps), PACK_LINES) : 0;
    const int64_t begin = all.begin + next->index * depth;
    const host_range rows = {begin, host_min(begin + depth, all.end)};
    next->rows = task.height;
    next->columns = task.width;
    next->depth = rows.end - rows.begin;
    next->is_last = rows.end == all.end;
    describe_vectors(&next->sources[0], &desc->map, rows, &desc->left, desc->left_at, task.top,
                     task.height);
    describe_vectors(&next->sources[1], &desc->map, rows, &desc->right, desc->right_at, task.first,
                     task.width);
    next->sources[2].lines = 0;
}

static void reduce_foresee(const void *argument, int64_t index, host_range rows,
                           prefetch_queue *queue)
{
    const reduce_job *job = argument;
    const moe_tensor *out = &job->desc.out;
    const reduce_task task = reduce_task_of(job, index);
    for (int64_t i = rows.begin; i < rows.end && out->stride[2] == 1; i++)
        prefetch_later(queue, host_at3(out, task.expert, task.top + i, task.first),
                       task.width * moe_dtype_bytes(out->dtype));
}

static void reduce_finish(const void *argument, int64_t index, host_range rows, moe_real *sum)
{
    const reduce_job *job = argument;
    const moe_tensor *out = &job->desc.out;
    const reduce_task task = reduce_task_of(job, index);
    for (int64_t i = rows.begin; i < rows.end; i++, sum += SUMS_STRIDE) {
        char *line = host_at3(out, task.expert, task.top + i, task.first);
        if (job->desc.factors.dtype)
            span_scale(sum, ((const float *)host_data(&job->desc.factors))[task.expert],
                       task.width);
        if (job->desc.accumulate)
            widen_add(sum, 1, line, out->dtype, out->stride[2], task.width);
        narrow(line, out->dtype, out->stride[2], sum, task.width);
    }
}

static void reduce_work(const void *job, const cpu_worker *worker)
{
    static const pipeline_stages stages = {reduce_describe, reduce_foresee, reduce_finish};
    run_pipeline(&stages, job, worker);
}

static moe_status reduce_gemm(const moe_launch *launch, const void *argument)
{
    const moe_reduce_gemm_desc *desc = argument;
    reduce_job job = {.desc = *desc};
    if (desc->out.stride[1] < desc->out.stride[2]) {
        job.desc.out = moe_tensor_transpose(desc->out);
        job.desc.left = desc->right;
        job.desc.left_at = desc->right_at;
        job.desc.right = desc->left;
        job.desc.right_at = desc->left_at;
    }
    const int64_t *shape = job.desc.out.shape;
    job.height = host_round_up(moe_divide_up(shape[1], moe_divide_up(shape[1], BLOCK_ROWS)), LANES);
    job.down = moe_divide_up(shape[1], job.height);
    job.width = share_columns(launch, shape[0] * job.down, shape[2], BLOCK_COLUMNS, PANEL_COLUMNS);
    job.across = moe_divide_up(shape[2], job.width);
    return moe_cpu_run(launch, shape[0] * job.down * job.across, reduce_work, &job);
}

#endif
