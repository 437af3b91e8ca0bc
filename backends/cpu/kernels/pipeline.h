/* The loop that both GEMMs run on each thread. A task is one block of sums, made in steps of
 * BLOCK_DEPTH. While a panel of one step is multiplied, a share of the next step's operands (the
 * next task's, at the end of this one) is prefetched and then packed, so that reading memory
 * overlaps arithmetic. */
#ifndef MOE_CPU_KERNELS_PIPELINE_H
#define MOE_CPU_KERNELS_PIPELINE_H

#include "backends/cpu/kernels/block.h"

enum { SOURCES = 3, QUEUE_LENGTH = 4096 };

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
    /* Takes a task's sums, whose rows are SUMS_STRIDE apart, and may overwrite them. */
    void (*finish)(const void *job, int64_t task, moe_real *sums);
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
} pipeline;

_Static_assert(sizeof(pipeline) <= CPU_BUFFER_BYTES, "the pipeline fits a thread's buffer");

/* The lines in share `share` of `shares`. */
static host_range share_of(const source *from, int64_t share, int64_t shares)
{
    const int64_t packs = host_divide_up(from->lines, PACK_LINES);
    return (host_range){packs * share / shares * PACK_LINES,
                        host_min(packs * (share + 1) / shares * PACK_LINES, from->lines)};
}

static prefetch_queue queue_share(const char **queue, const step *next, int64_t share,
                                  int64_t shares)
{
    const char **end = queue;
    for (int i = SOURCES - 1; i >= 0; i--) {
        const source *from = &next->sources[i];
        if (from->lines == 0 || from->stride != 1)
            continue;
        const host_range lines = share_of(from, share, shares);
        const int64_t bytes = from->length * host_bytes(from->dtype);
        for (int64_t line = lines.begin; line < lines.end; line++) {
            const char *start = from->line[line];
            const int64_t count = host_divide_up(bytes, CACHE_LINE);
            if (count >= queue + QUEUE_LENGTH - end)
                break;
            for (int64_t j = 0; j < count; j++)
                end[j] = start + j * CACHE_LINE;
            end += count;
            if ((uintptr_t)start % CACHE_LINE)
                *end++ = start + bytes - 1;
        }
    }
    return (prefetch_queue){queue, end};
}

static void pack_share(stage *next, int64_t share, int64_t shares)
{
    for (int i = SOURCES - 1; i >= 0; i--) {
        const source *from = &next->step.sources[i];
        const host_range lines = share_of(from, share, shares);
        for (int64_t line = lines.begin; line < lines.end; line += PACK_LINES)
            if (i == 0)
                pack_left(next->left, from, line);
            else
                pack_right(next->right, from, line);
    }
}

/* `next` is null at the very end. */
static void multiply_stage(pipeline *state, stage *now, stage *next)
{
    const step *current = &now->step;
    const int64_t panels = host_divide_up(current->columns, PANEL_COLUMNS);
    for (int64_t panel = 0; panel < panels; panel++) {
        prefetch_queue queue = {state->queue, state->queue};
        if (next)
            queue = queue_share(state->queue, &next->step, panel, panels);
        multiply_panel(state->sums, now->left, now->right, panel * PANEL_COLUMNS, current->rows,
                       host_divide_up(current->depth, PACKED_DEPTH), current->index > 0, &queue);
        if (next)
            pack_share(next, panel, panels);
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
    pack_share(now, 0, 1);
    multiply_begin();
    while (now) {
        stage *next = &state->stages[now == state->stages];
        next->step.task = now->step.task;
        next->step.index = now->step.is_last ? 0 : now->step.index + 1;
        if (now->step.is_last && !cpu_claim(worker, &next->step.task))
            next = NULL;
        else
            stages->describe(job, &next->step);
        multiply_stage(state, now, next);
        if (now->step.is_last)
            stages->finish(job, now->step.task, state->sums);
        now = next;
    }
    multiply_end();
}

/* The widest block of at most `widest` columns, in multiples of `unit`, that leaves every thread a
 * few tasks when `blocks` blocks of rows each span `columns` columns. It never changes a sum. */
static int64_t share_columns(const moe_launch *launch, int64_t blocks, int64_t columns,
                             int64_t widest, int64_t unit)
{
    const int64_t threads = moe_cpu_threads(launch->threads);
    const int64_t wanted = threads > 1 ? host_divide_up(4 * threads, blocks) : 1;
    const int64_t needed = host_divide_up(columns, widest);
    return host_round_up(host_divide_up(columns, wanted > needed ? wanted : needed), unit);
}

#endif
