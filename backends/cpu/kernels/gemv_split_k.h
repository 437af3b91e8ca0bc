/* Streaming [E,in,out] weights for a few experts. Sharing out their outputs would cut every line
 * into pieces too short to read at full speed, so threads take runs of whole lines instead. They
 * leave each run's sums in the scratch, where stream_tasks adds them in its usual order. */
#ifndef MOE_CPU_KERNELS_GEMV_SPLIT_K_H
#define MOE_CPU_KERNELS_GEMV_SPLIT_K_H

#include "backends/cpu/kernels/gemv.h"

enum { MOST_RUN_BYTES = 8 << 20 };

static int64_t run_bytes_for_a_row(const moe_row_gemm_desc *desc)
{
    return count_runs(desc) * count_sums(desc) * (int64_t)sizeof(moe_real);
}

static int64_t run_sums_bytes(const moe_row_gemm_desc *desc)
{
    const int64_t bytes = run_bytes_for_a_row(desc);
    if (!lines_cross_depth(desc) || bytes > MOST_RUN_BYTES)
        return 0;
    return host_min(desc->map.rows * GEMV_ROWS * bytes, MOST_RUN_BYTES);
}

/* The pieces of one run: each weight's outputs, in equal shares of at most GEMV_COLUMNS. */
static int64_t count_pieces(const moe_row_gemm_desc *desc)
{
    return moe_divide_up(desc->weight.shape[1], GEMV_COLUMNS) *
           (has_extra(desc, MOE_EXTRA_JOIN_OUT) ? 2 : 1);
}

static void gemv_split_k_work(const void *argument, const cpu_worker *worker)
{
    const row_job *job = argument;
    const moe_row_gemm_desc *desc = job->desc;
    const int64_t outputs = desc->weight.shape[1];
    const int64_t in_weight = moe_divide_up(outputs, GEMV_COLUMNS);
    gemv_state *state = begin_streaming(job, worker);
    for (int64_t task; cpu_claim(worker, &task);) {
        const int64_t piece = task % count_pieces(desc);
        const int64_t index = task / count_pieces(desc) % count_runs(desc);
        const int64_t band_index = task / count_pieces(desc) / count_runs(desc);
        const band *rows = &job->bands[band_index];
        const depth_run run = depth_run_of(desc, index, RUN_LINES);
        part of = {.first = outputs * (piece % in_weight) / in_weight};
        of.count = outputs * (piece % in_weight + 1) / in_weight - of.first;
        of.weight = run.in_second || piece >= in_weight ? &desc->weight2 : &desc->weight;
        of.joined_first = of.first + piece / in_weight * outputs;
        load_run_inputs(state, job, rows, &run);
        stream_part(state, rows, of.weight, &of, &run);
        for (int i = 0; i < rows->rows; i++)
            memcpy(kept_run(job, band_index, i, index) + of.joined_first, state->run_sums[i],
                   (size_t)of.count * sizeof(moe_real));
    }
}

/* Does nothing if the sums do not fit: there are then bands enough for each task to be wide. */
static moe_status sum_runs(const moe_launch *launch, row_job *job, const band *begin,
                           const band *end)
{
    const moe_row_gemm_desc *desc = job->desc;
    for (const band *rows = begin; rows < end; rows++)
        job->tallest = rows->rows > job->tallest ? rows->rows : job->tallest;
    if ((end - begin) * job->tallest > run_sums_bytes(desc) / run_bytes_for_a_row(desc))
        return MOE_OK;
    job->bands = begin;
    job->run_sums = cpu_scratch(launch);
    return moe_cpu_run(launch, (end - begin) * count_runs(desc) * count_pieces(desc),
                       gemv_split_k_work, job);
}

#endif
