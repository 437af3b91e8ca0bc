/* The row GEMM for an expert with few rows, as in decoding. Its time is that of reading the
 * weights, so they are read once, where they lie, STREAMS lines at a time: as dot products where a
 * line runs along the depth, and as scaled additions where it runs along the outputs. */
#ifndef MOE_CPU_KERNELS_FEW_ROWS_H
#define MOE_CPU_KERNELS_FEW_ROWS_H

#include "backends/cpu/kernels/epilogue.h"
#include "backends/cpu/kernels/mxfp4_dots.h"

enum { FEW_ROWS = 4, FEW_COLUMNS = 4096, FEW_DEPTH = 4096, RUN_LINES = 128, STREAMS = 4 };

/* A stream prefetches its next line into the second-level cache, unless its tier would rather look
 * this many bytes ahead, into the first. */
#ifndef TIER_NEAR_PREFETCH
#define TIER_NEAR_PREFETCH 0
#endif

typedef struct few_state {
    _Alignas(CACHE_LINE) moe_real in[FEW_ROWS][FEW_DEPTH + 2 * LANES]; /* zeros follow each row */
    moe_real sums[FEW_ROWS][FEW_COLUMNS + LANES];
    moe_real run_sums[FEW_ROWS][FEW_COLUMNS + LANES];
    moe_real decoded[FEW_DEPTH]; /* a line of FP8 weights */
    mxfp4_tables tables;
} few_state;

/* `lines` runs of `length` weights. */
typedef struct weight_lines {
    const char *first;
    int64_t step; /* in bytes */
    int64_t lines;
    int64_t length;
    int64_t ahead; /* how far a stream prefetches, in bytes */
} weight_lines;

/* Streams take lines a quarter of the block apart, so that each reads on through memory. Past the
 * end they repeat the last line. */
INLINE int64_t stream_line(const weight_lines *from, int64_t turn, int stream)
{
    return host_min(stream * host_divide_up(from->lines, STREAMS) + turn, from->lines - 1);
}

INLINE void load_streams(vec to[STREAMS], const char *const line[STREAMS], const weight_lines *from,
                         int64_t first, moe_dtype dtype, int is_whole)
{
    UNROLL
    for (int s = 0; s < STREAMS; s++)
        if (is_whole) {
            __builtin_prefetch(line[s] + from->ahead + first * host_bytes(dtype), 0,
                               TIER_NEAR_PREFETCH ? 3 : 2);
            to[s] = vec_load_as(line[s], first, dtype);
        } else {
            moe_real lanes[LANES] = {0};
            widen(lanes, line[s] + first * host_bytes(dtype), dtype, 1, from->length - first);
            to[s] = vec_load(lanes);
        }
}

INLINE void add_dots(int rows, vec dots[FEW_ROWS][STREAMS], const few_state *state, int64_t k,
                     const vec weights[STREAMS])
{
    UNROLL
    for (int i = 0; i < rows; i++) {
        UNROLL
        for (int s = 0; s < STREAMS; s++)
            dots[i][s] = vec_fma(vec_load(state->in[i] + k), weights[s], dots[i][s]);
    }
}

INLINE void dot_lines(int rows, moe_dtype dtype, few_state *state, const weight_lines *from)
{
    for (int64_t turn = 0; turn * STREAMS < from->lines; turn++) {
        const char *line[STREAMS];
        for (int s = 0; s < STREAMS; s++)
            line[s] = from->first + stream_line(from, turn, s) * from->step;
        vec dots[FEW_ROWS][STREAMS] = {{{0}}};
        vec weights[STREAMS];
        int64_t k = 0;
        for (; k + LANES <= from->length; k += LANES) {
            load_streams(weights, line, from, k, dtype, 1);
            add_dots(rows, dots, state, k, weights);
        }
        if (k < from->length) {
            load_streams(weights, line, from, k, dtype, 0);
            add_dots(rows, dots, state, k, weights);
        }
        UNROLL
        for (int i = 0; i < rows; i++) {
            UNROLL
            for (int s = 0; s < STREAMS; s++)
                state->run_sums[i][stream_line(from, turn, s)] = vec_sum(dots[i][s]);
        }
    }
}

INLINE void add_scaled(int rows, few_state *state, int64_t column, vec factors[FEW_ROWS][STREAMS],
                       const vec weights[STREAMS])
{
    UNROLL
    for (int i = 0; i < rows; i++) {
        vec sum = vec_load(state->run_sums[i] + column);
        UNROLL
        for (int s = 0; s < STREAMS; s++)
            sum = vec_fma(factors[i][s], weights[s], sum);
        vec_store(state->run_sums[i] + column, sum);
    }
}

INLINE void add_lines(int rows, moe_dtype dtype, few_state *state, const weight_lines *from)
{
    static const moe_real zeros[FEW_COLUMNS];
    const int64_t turns = host_divide_up(from->lines, STREAMS);
    for (int i = 0; i < rows; i++)
        span_zero(state->run_sums[i], host_round_up(from->length, LANES));
    for (int64_t turn = 0; turn < turns; turn++) {
        const char *line[STREAMS];
        vec factors[FEW_ROWS][STREAMS];
        UNROLL
        for (int s = 0; s < STREAMS; s++) {
            const int64_t k = s * turns + turn;
            line[s] = k < from->lines ? from->first + k * from->step : (const char *)zeros;
            for (int i = 0; i < rows; i++)
                factors[i][s] = vec_splat(state->in[i][k]);
        }
        vec weights[STREAMS];
        int64_t column = 0;
        for (; column + LANES <= from->length; column += LANES) {
            load_streams(weights, line, from, column, dtype, 1);
            add_scaled(rows, state, column, factors, weights);
        }
        if (column < from->length) {
            load_streams(weights, line, from, column, dtype, 0);
            add_scaled(rows, state, column, factors, weights);
        }
    }
}

INLINE void stream_lines(int rows, moe_dtype dtype, int along_depth, few_state *state,
                         const weight_lines *from)
{
    UNROLL
    for (int fixed = 1; fixed <= FEW_ROWS; fixed++) /* one copy of each kernel for each height */
        if (fixed == rows && along_depth)
            dot_lines(fixed, dtype, state, from);
        else if (fixed == rows)
            add_lines(fixed, dtype, state, from);
}

INLINE void dot_coded_lines(int rows, few_state *state, const coded_lines *from, int64_t lines,
                            int64_t length)
{
    const moe_tensor *scales = &from->scaling->scales;
    const int64_t first = first_scale(from, 0);
    for (int64_t line = 0; line < lines; line++) {
        if (from->dtype == MOE_E2M1) {
            vec dots[FEW_ROWS] = {{0}};
            mxfp4_dots(rows, dots, state->in[0], sizeof *state->in / sizeof **state->in,
                       from->codes + line * from->step,
                       (const uint8_t *)host_data(scales) + first + line * scales->stride[1],
                       scales->stride[2], length, &state->tables);
            for (int i = 0; i < rows; i++)
                state->run_sums[i][line] = vec_sum(dots[i]);
        } else {
            decode_line(state->decoded, from, line, length);
            for (int i = 0; i < rows; i++)
                state->run_sums[i][line] = span_dot(state->in[i], state->decoded, length);
        }
    }
}

static void stream_coded(few_state *state, const band *rows, const moe_row_gemm_desc *desc,
                         const part *of, const depth_run *run)
{
    const coded_lines from = coded_lines_of(of->weight, scaling_of(desc, of->weight), rows->expert,
                                            of->first, run->first);
    UNROLL
    for (int fixed = 1; fixed <= FEW_ROWS; fixed++)
        if (fixed == rows->rows)
            dot_coded_lines(fixed, state, &from, of->count, run->count);
}

static void stream_part(few_state *state, const band *rows, const moe_tensor *weight,
                        const part *of, const depth_run *run)
{
    const int along_depth = weight->stride[2] == 1;
    weight_lines from = {host_at3(weight, rows->expert, of->first, run->first),
                         weight->stride[along_depth ? 1 : 2] * host_bytes(weight->dtype),
                         along_depth ? of->count : run->count, along_depth ? run->count : of->count,
                         0};
    const int has_gaps = from.step != from.length * host_bytes(weight->dtype);
    from.ahead = !has_gaps && TIER_NEAR_PREFETCH > 0 ? TIER_NEAR_PREFETCH : from.step;
    if (weight->dtype == MOE_BF16)
        stream_lines(rows->rows, MOE_BF16, along_depth, state, &from);
    else if (weight->dtype == MOE_F16)
        stream_lines(rows->rows, MOE_F16, along_depth, state, &from);
    else
        stream_lines(rows->rows, REAL, along_depth, state, &from);
}

/* Whether each line of the weights is one step of depth. */
static int lines_cross_depth(const moe_row_gemm_desc *desc)
{
    return !has_extra(desc, MOE_EXTRA_QUANTISED) && desc->weight.stride[2] != 1 &&
           (!desc->weight2.dtype || desc->weight2.stride[2] != 1);
}

static int64_t run_length(const moe_row_gemm_desc *desc)
{
    return lines_cross_depth(desc) ? RUN_LINES : FEW_DEPTH;
}

static int64_t count_runs(const moe_row_gemm_desc *desc)
{
    return host_divide_up(desc->weight.shape[2], run_length(desc)) *
           (has_extra(desc, MOE_EXTRA_JOIN_IN) ? 2 : 1);
}

static int64_t count_sums(const moe_row_gemm_desc *desc)
{
    return desc->weight.shape[1] * (has_extra(desc, MOE_EXTRA_JOIN_OUT) ? 2 : 1);
}

/* job->run_sums is [bands,tallest,runs,sums]. */
static moe_real *kept_run(const row_job *job, int64_t band_index, int64_t row, int64_t run)
{
    return job->run_sums + ((band_index * job->tallest + row) * count_runs(job->desc) + run) *
                               count_sums(job->desc);
}

static void load_run_inputs(few_state *state, const row_job *job, const band *rows,
                            const depth_run *run)
{
    const moe_row_gemm_desc *desc = job->desc;
    for (int i = 0; i < rows->rows; i++) {
        widen(state->in[i], input_of(job, rows->first + i, run->joined_first), desc->in.dtype, 1,
              run->count);
        span_zero(state->in[i] + run->count, 2 * (int64_t)LANES);
        if (desc->weight.dtype == MOE_E2M1)
            shuffle_inputs(state->in[i], run->count);
    }
}

static void stream_task(const row_job *job, int64_t task_index, few_state *state)
{
    const moe_row_gemm_desc *desc = job->desc;
    const row_task task = row_task_of(job, task_index);
    const part *last = &task.part[task.parts - 1];
    for (int i = 0; i < task.band.rows; i++)
        span_zero(state->sums[i], last->column + last->count);
    for (int64_t index = 0; index < count_runs(desc); index++) {
        const depth_run run = depth_run_of(desc, index, run_length(desc));
        if (!job->run_sums)
            load_run_inputs(state, job, &task.band, &run);
        for (const part *of = task.part; of <= last; of++) {
            if (has_extra(desc, MOE_EXTRA_QUANTISED))
                stream_coded(state, &task.band, desc, of, &run);
            else if (!job->run_sums)
                stream_part(state, &task.band, run.in_second ? &desc->weight2 : of->weight, of,
                            &run);
            for (int i = 0; i < task.band.rows; i++) {
                const moe_real *sums =
                    job->run_sums
                        ? kept_run(job, task_index / job->across, i, index) + of->joined_first
                        : state->run_sums[i];
                widen_add(state->sums[i] + of->column, 1, (const char *)sums, REAL, 1, of->count);
            }
        }
    }
    finish_rows(job, &task, state->sums[0], FEW_COLUMNS + LANES);
}

static void few_rows_work(const void *job, const cpu_worker *worker)
{
    few_state *state = worker->buffer;
    if (((const row_job *)job)->desc->weight.dtype == MOE_E2M1)
        mxfp4_tables_fill(&state->tables);
    for (int64_t index; cpu_claim(worker, &index);)
        stream_task(job, index, state);
}

#endif
