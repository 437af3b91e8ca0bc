/* The loop that both GEMMs run on each thread. A task is one block of sums, made in steps of
 * BLOCK_DEPTH, and a step is made in strips of rows. So that memory and arithmetic overlap, each
 * strip prefetches and then packs a share of the next step's operands (the next task's, at the end
 * of this one). In a task's last step it also prefetches its own outputs, and then writes them. */
#ifndef MOE_CPU_KERNELS_PIPELINE_H
#define MOE_CPU_KERNELS_PIPELINE_H

#include "backends/cpu/kernels/block.h"
#include "backends/cpu/kernels/long_sum.h"

enum { SOURCES = 3, RUN_STEPS = 64 };

typedef struct step {
    int64_t task;
    int64_t index; /* within its task */
    /* What `describe` fills. The first source is the left operand; the others, which may have no
     * lines, are parts of the right. */
    int64_t rows;
    int64_t columns;
    int64_t depth;
    int is_last;
    source sources[SOURCES];
} step;

typedef struct pipeline_stages {
    void (*describe)(const void *job, step *next);
    /* Queues what `finish` will touch. */
    void (*foresee)(const void *job, int64_t task, host_range rows, prefetch_queue *queue);
    /* Takes some rows of a task's sums, SUMS_STRIDE apart, and may overwrite them. */
    void (*finish)(const void *job, int64_t task, host_range rows, moe_real *sums);
} pipeline_stages;

typedef struct stage {
    _Alignas(CACHE_LINE) packed left[LEFT_SIZE];
    _Alignas(CACHE_LINE) packed right[RIGHT_SIZE];
    step step;
} stage;

typedef struct pipeline {
    stage stages[2];
    _Alignas(CACHE_LINE) moe_real sums[BLOCK_ROWS * SUMS_STRIDE];
    const char *queue[QUEUE_LENGTH];
    moe_real totals[BLOCK_ROWS * SUMS_STRIDE]; /* of a task with more than RUN_STEPS steps */
} pipeline;

_Static_assert(sizeof(pipeline) <= CPU_BUFFER_BYTES, "the pipeline fits a thread's buffer");

/* Share `share` of `shares` nearly equal ones, which start at multiples of `unit`. */
INLINE host_range share_of(int64_t count, uint32_t unit, uint32_t share, uint32_t shares)
{
    const uint32_t units = ((uint32_t)count + unit - 1) / unit;
    return (host_range){units * share / shares * unit,
                        host_min(units * (share + 1) / shares * unit, count)};
}

/* The lines whose packs become complete when these have been fetched. */
INLINE host_range packable(const source *from, host_range fetched)
{
    return (host_range){fetched.begin - fetched.begin % PACK_LINES,
                        fetched.end - (fetched.end < from->lines ? fetched.end % PACK_LINES : 0)};
}

static void queue_lines(prefetch_queue *queue, const source *from, host_range lines)
{
    if (lines.begin >= lines.end || from->stride != 1)
        return;
    const int64_t bytes = moe_is_codes(from->dtype) ? quant_line_bytes(&from->quant, from->length)
                                                    : from->length * moe_dtype_bytes(from->dtype);
    for (int64_t line = lines.begin; line < lines.end; line++)
        prefetch_later(queue, from->line[line], bytes);
}

/* Dequantises one pack of a quantised weight's lines to what the packer takes. */
static void pack_quantised(packed *to, const source *from, int64_t line)
{
    enum { LONGEST = BLOCK_DEPTH > BLOCK_COLUMNS ? BLOCK_DEPTH : BLOCK_COLUMNS };
    moe_real decoded[PACK_LINES][LONGEST];
    source plain;
    memcpy(&plain.lines, &from->lines, sizeof plain - offsetof(source, lines));
    plain.dtype = PACKED_DEPTH == 1 ? REAL : MOE_BF16;
    for (int64_t i = 0; i < host_min(PACK_LINES, from->lines - line); i++) {
        moe_real values[LONGEST];
        dequantise_line(plain.dtype == REAL ? decoded[i] : values, &from->quant, line + i,
                        from->length);
        if (plain.dtype != REAL)
            narrow((char *)decoded[i], plain.dtype, 1, values, from->length);
        plain.line[line + i] = (const char *)decoded[i];
    }
    pack_right(to, &plain, line);
}

static void pack_source(stage *to, int index, host_range lines)
{
    for (int64_t line = lines.begin; line < lines.end; line += PACK_LINES)
        if (index == 0)
            pack_left(to->left, &to->step.sources[index], line);
        else if (moe_is_codes(to->step.sources[index].dtype))
            pack_quantised(to->right, &to->step.sources[index], line);
        else
            pack_right(to->right, &to->step.sources[index], line);
}

/* Follows a step that ends a run of steps, or a task that has had one. */
static void carry_strip(const step *current, const strip *part, moe_real *totals)
{
    moe_real *sums = part->sums;
    for (int64_t i = 0; i < part->rows; i++, sums += SUMS_STRIDE, totals += SUMS_STRIDE) {
        if (current->index < RUN_STEPS)
            span_zero(totals, part->columns);
        span_carry(totals, sums, part->columns);
        if (current->is_last)
            memcpy(sums, totals, (size_t)part->columns * sizeof *sums);
    }
}

/* `next` is null at the very end. */
static void multiply_stage(const pipeline_stages *stages, const void *job, pipeline *state,
                           stage *now, stage *next)
{
    const step *current = &now->step;
    const int64_t strips = moe_divide_up(current->rows, STRIP_ROWS);
    const int is_only = current->index == 0 && current->is_last;
    for (int64_t share = 0; share < strips; share++) {
        const host_range rows = share_of(current->rows, STRIP_UNIT, share, strips);
        host_range lines[SOURCES] = {{0}};
        prefetch_queue queue = {.lines = state->queue};
        if (current->is_last)
            stages->foresee(job, current->task, rows, &queue);
        for (int i = SOURCES - 1; next && i >= 0; i--) {
            const source *from = &next->step.sources[i];
            const host_range fetched = share_of(from->lines, 1, share, strips);
            queue_lines(&queue, from, fetched);
            lines[i] = packable(from, fetched);
        }
        const strip part = {.sums = state->sums + (is_only ? 0 : rows.begin * SUMS_STRIDE),
                            .left = now->left + rows.begin * LEFT_STRIDE,
                            .right = now->right,
                            .rows = rows.end - rows.begin,
                            .columns = current->columns,
                            .depth = moe_divide_up(current->depth, PACKED_DEPTH),
                            .accumulate = current->index > 0};
        multiply_strip(&part, &queue);
        if (current->is_last ? current->index >= RUN_STEPS : (current->index + 1) % RUN_STEPS == 0)
            carry_strip(current, &part, state->totals + rows.begin * SUMS_STRIDE);
        if (current->is_last)
            stages->finish(job, current->task, rows, part.sums);
        for (int i = SOURCES - 1; i >= 0; i--)
            pack_source(next, i, lines[i]);
    }
}

static void run_pipeline(const pipeline_stages *stages, const void *job, const cpu_worker *worker)
{
    pipeline *state = worker->buffer;
    stage *now = &state->stages[0];
    if (!cpu_claim(worker, &now->step.task))
        return;
    now->step.index = 0;
    stages->describe(job, &now->step);
    for (int i = 0; i < SOURCES; i++)
        pack_source(now, i, (host_range){0, now->step.sources[i].lines});
    multiply_begin();
    while (now) {
        stage *next = &state->stages[now == state->stages];
        next->step.task = now->step.task;
        next->step.index = now->step.is_last ? 0 : now->step.index + 1;
        if (now->step.is_last && !cpu_claim(worker, &next->step.task))
            next = NULL;
        else
            stages->describe(job, &next->step);
        multiply_stage(stages, job, state, now, next);
        now = next;
    }
    multiply_end();
}

/* The widest block of at most `widest` columns, in multiples of `unit`, that leaves every thread a
 * few tasks when `blocks` blocks of rows each span `columns` columns. It never changes a sum. */
static int64_t share_columns(const moe_launch *launch, int64_t blocks, int64_t columns,
                             int64_t widest, int64_t unit)
{
    const int64_t threads = moe_cpu_threads(launch);
    const int64_t wanted = threads > 1 ? moe_divide_up(4 * threads, blocks) : 1;
    const int64_t needed = moe_divide_up(columns, widest);
    return host_round_up(moe_divide_up(columns, wanted > needed ? wanted : needed), unit);
}

#endif
