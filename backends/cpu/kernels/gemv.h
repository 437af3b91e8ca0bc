/* The row GEMM for an expert with few rows, as in decoding. Its time is that of reading the
 * weights, so they are read once, where they lie. */
#ifndef MOE_CPU_KERNELS_GEMV_H
#define MOE_CPU_KERNELS_GEMV_H

#include "backends/cpu/kernels/epilogue.h"
#include "backends/cpu/kernels/pieces.h"
#include "backends/cpu/kernels/quant/choice.h"
#include "backends/cpu/kernels/quant/fp8_dots.h"
#include "backends/cpu/kernels/quant/mxfp4_dots.h"
#ifdef TIER_LOOKS_UP
#include "backends/cpu/kernels/quant/nibble_dots.h"
#endif
#ifdef TIER_TILES
#include "backends/cpu/kernels/quant/fp8_tiles.h"
#endif

enum { RUN_LINES = 128, GEMV_OUTPUTS = 32 /* in a task */ };

/* The most rows for which pieces.h is used and not packing: their inputs must stay in the
 * second-level cache. The bf16 instructions make each further row of a packed band cheap. */
enum { PIECED_ROWS = PACKED_DEPTH > 1 ? GEMV_ROWS : LANES == 8 ? 32 : 16 };

enum { STREAMED_ROWS = (int)FP8_ROWS > PIECED_ROWS ? FP8_ROWS : PIECED_ROWS };

_Static_assert((int)MXFP4_ROWS <= STREAMED_ROWS && (int)NIBBLE_ROWS <= STREAMED_ROWS,
               "every band fits");

typedef struct gemv_state {
    _Alignas(CACHE_LINE) gemv_inputs in[STREAMED_ROWS];
    gemv_sums sums[STREAMED_ROWS];
    gemv_sums run_sums[STREAMED_ROWS];
    _Alignas(CACHE_LINE) piece_lines piece;
    mxfp4_state mxfp4;
#ifdef TIER_TILES
    fp8_tiles fp8;
#endif
    const char *loaded[STREAMED_ROWS]; /* where each row of `in` came from, or null */
} gemv_state;

_Static_assert((int)GEMV_DEPTH <= LONGEST_PART, "a run of depth can be dequantised");
_Static_assert(sizeof(gemv_state) <= CPU_BUFFER_BYTES, "the state fits a thread's buffer");

static void stream_mxfp4(gemv_state *state, int rows, const quant_lines *from, int64_t lines,
                         int64_t length)
{
    /* Two passes may share a row, as neither may have as few as mxfp4_integers.h takes. */
    const int passes = rows <= GEMV_ROWS ? 1 : 2;
    const int height = (rows + passes - 1) / passes;
    for (int pass = 0; pass < passes; pass++) {
        const int first = pass * (rows - height);
        mxfp4_stream(height, state->run_sums + first, &state->mxfp4, state->in + first, from, lines,
                     length);
    }
}

static void stream_any_format(gemv_state *state, int rows, quant_lines from, int64_t lines,
                              int64_t length)
{
    if (rows > 1) {
        dot_pieces(rows, state->run_sums, state->in, state->piece, (piece_source){.codes = &from},
                   lines, length);
        return;
    }
    from.ahead = from.step * (from.step < CODES_AHEAD ? 4 : 1);
    for (int64_t line = 0; line < lines; line++)
        state->run_sums[0][line] = dot_line(state->in[0], &from, line, length);
}

static void stream_quantised(gemv_state *state, const band *rows, const moe_row_gemm_desc *desc,
                             const moe_tensor *weight, const part *of, const depth_run *run)
{
    const quant_lines from = quant_part(desc, weight, rows->expert, of->first, run->first);
    switch (choose_code_kernel(desc, rows->rows)) {
    case MXFP4_DOTS:
        stream_mxfp4(state, rows->rows, &from, of->count, run->count);
        break;
#ifdef TIER_LOOKS_UP
    case NIBBLE_DOTS:
        nibble_stream(rows->rows, state->run_sums, state->in, &from, of->count, run->count);
        break;
#endif
    case FP8_DOTS:
        fp8_stream(rows->rows, state->run_sums, state->in, &from, of->count, run->count);
        break;
#ifdef TIER_TILES
    case FP8_TILES:
        fp8_stream_tiles(rows->rows, state->run_sums, &state->fp8, &from, of->count, run->count);
        break;
#endif
    default:
        stream_any_format(state, rows->rows, from, of->count, run->count);
    }
}

static void stream_part(gemv_state *state, const band *rows, const moe_tensor *weight,
                        const part *of, const depth_run *run)
{
    const int along_depth = weight->stride[2] == 1;
    weight_lines from = {host_at3(weight, rows->expert, of->first, run->first),
                         weight->stride[along_depth ? 1 : 2] * moe_dtype_bytes(weight->dtype),
                         along_depth ? of->count : run->count, along_depth ? run->count : of->count,
                         0};
    const int has_gaps = from.step != from.length * moe_dtype_bytes(weight->dtype);
    from.ahead = has_gaps ? from.step : PREFETCHED_BYTES / count_streams(rows->rows);
    if (rows->rows > GEMV_ROWS)
        dot_pieces(rows->rows, state->run_sums, state->in, state->piece,
                   (piece_source){.plain = &from, .dtype = weight->dtype}, of->count, run->count);
    else if (weight->dtype == MOE_BF16)
        stream_lines(rows->rows, MOE_BF16, along_depth, state->run_sums, state->in, &from);
    else if (weight->dtype == MOE_F16)
        stream_lines(rows->rows, MOE_F16, along_depth, state->run_sums, state->in, &from);
    else
        stream_lines(rows->rows, REAL, along_depth, state->run_sums, state->in, &from);
}

/* Whether each line of the weights is one step of depth. */
static int lines_cross_depth(const moe_row_gemm_desc *desc)
{
    return !has_extra(desc, MOE_EXTRA_QUANTIZED) && desc->weight.stride[2] != 1 &&
           (!desc->weight2.dtype || desc->weight2.stride[2] != 1);
}

static int64_t rows_for_layout(const moe_tensor *weight)
{
    return !weight->dtype || weight->stride[2] == 1 ? PIECED_ROWS
           : weight->stride[1] == 1                 ? GEMV_ROWS
                                                    : 0;
}

/* The most rows of a band that is streamed. Streaming sums in another order than packing, so it
 * would make a token's bits depend on its company. */
static int64_t streamed_rows(const moe_row_gemm_desc *desc)
{
    if (desc->head.flags & MOE_BATCH_INVARIANT || desc->scaling.is_transposed)
        return 0;
    const int64_t pieced =
        host_min(rows_for_layout(&desc->weight), rows_for_layout(&desc->weight2));
    return most_code_rows(desc) > pieced ? most_code_rows(desc) : pieced;
}

static int64_t run_length(const moe_row_gemm_desc *desc)
{
    return lines_cross_depth(desc) ? RUN_LINES : GEMV_DEPTH;
}

static int64_t count_runs(const moe_row_gemm_desc *desc)
{
    return moe_divide_up(desc->weight.shape[2], run_length(desc)) *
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

/* A thread's next task often has the same inputs: one token's, whichever the expert. Runs that
 * start at one address are equally long unless rows overlap, so only a row's only run is kept. */
static void load_run_inputs(gemv_state *state, const row_job *job, const band *rows,
                            const depth_run *run)
{
    const moe_row_gemm_desc *desc = job->desc;
    const char *wanted[STREAMED_ROWS] = {0};
    for (int i = 0; i < rows->rows; i++)
        wanted[i] = input_of(job, rows->first + i, run->joined_first);
    if (count_runs(desc) == 1 && memcmp(wanted, state->loaded, sizeof wanted) == 0)
        return;
    memcpy(state->loaded, wanted, sizeof wanted);
    const code_kernel kernel = choose_code_kernel(desc, rows->rows);
#ifdef TIER_TILES
    if (kernel == FP8_TILES) {
        fp8_pack_inputs(&state->fp8, wanted, rows->rows, run->count);
        return;
    }
#endif
    for (int i = 0; i < rows->rows; i++) {
        widen(state->in[i], wanted[i], desc->in.dtype, 1, run->count);
        span_zero(state->in[i] + run->count, 2 * (int64_t)LANES);
    }
    if (kernel == MXFP4_DOTS)
        mxfp4_arrange_inputs(&state->mxfp4, state->in, rows->rows, run->count);
    else if (kernel == NIBBLE_DOTS)
        arrange_by_words(state->in, rows->rows, run->count);
    else if (kernel == FP8_DOTS)
        fp8_arrange_inputs(state->in, rows->rows, run->count);
}

static gemv_state *begin_streaming(const row_job *job, const cpu_worker *worker)
{
    gemv_state *state = worker->buffer;
    state->loaded[0] = NULL;
    if (choose_code_kernel(job->desc, 1) == MXFP4_DOTS)
        mxfp4_fill_tables(&state->mxfp4);
    return state;
}

static void stream_tasks(const row_job *job, int64_t task_index, int64_t tasks, gemv_state *state)
{
    const moe_row_gemm_desc *desc = job->desc;
    const row_task task = row_tasks_of(job, task_index, tasks);
    const part *last = &task.part[task.parts - 1];
    for (int i = 0; i < task.band.rows; i++)
        span_zero(state->sums[i], last->column + last->count);
    for (int64_t index = 0; index < count_runs(desc); index++) {
        const depth_run run = depth_run_of(desc, index, run_length(desc));
        if (!job->run_sums)
            load_run_inputs(state, job, &task.band, &run);
        for (const part *of = task.part; of <= last; of++) {
            const moe_tensor *weight = run.in_second ? &desc->weight2 : of->weight;
            if (has_extra(desc, MOE_EXTRA_QUANTIZED))
                stream_quantised(state, &task.band, desc, weight, of, &run);
            else if (!job->run_sums)
                stream_part(state, &task.band, weight, of, &run);
            for (int i = 0; i < task.band.rows; i++) {
                const moe_real *sums =
                    job->run_sums
                        ? kept_run(job, task_index / job->across, i, index) + of->joined_first
                        : state->run_sums[i];
                widen_add(state->sums[i] + of->column, 1, (const char *)sums, REAL, 1, of->count);
            }
        }
    }
    finish_rows(job, &task, state->sums[0], GEMV_COLUMNS + LANES);
}

/* Tasks are narrow so that threads end together, and are joined so that streams are long. */
static void gemv_work(const void *argument, const cpu_worker *worker)
{
    const row_job *job = argument;
    gemv_state *state = begin_streaming(job, worker);
    const int64_t in_weight = job->across / separate_weights(job->desc);
    const int64_t most = widest_task(job->desc, GEMV_COLUMNS) / job->width;
    for (int64_t first, count; (count = cpu_claim_several(worker, in_weight, most, &first));)
        stream_tasks(job, first, count, state);
}

#endif
