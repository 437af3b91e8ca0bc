/* How the row GEMM divides its work. An expert's rows are cut into bands, and a task is one band by
 * one run of outputs. Where gate and up lie apart, a task has a part for each, so that its
 * epilogue has both. */
#ifndef MOE_CPU_KERNELS_ROW_TASK_H
#define MOE_CPU_KERNELS_ROW_TASK_H

#include "backends/cpu/kernels/block.h"

/* d_scale has a partial sum for this many outputs, so its tasks start at multiples of it. */
enum { OUTPUT_UNIT = 64 };

/* Entries `first` on: rows under a plan, and places in `slots` under ids. */
typedef struct band {
    int32_t expert;
    int32_t first;
    int32_t rows;
} band;

typedef struct row_job {
    const moe_row_gemm_desc *desc;
    const int32_t *slots; /* under ids, the slots sorted by expert */
    const band *bands;
    moe_real *dots;                    /* [rows,units]: d_scale's partial sums */
    moe_real *run_sums;                /* if set, gemv_split_k.h has left each run's sums here */
    int64_t tallest;                   /* the rows that run_sums keeps for each band */
    int64_t outputs;                   /* in one weight; a gated pair counts once */
    int64_t width;                     /* the outputs in a task */
    int64_t across;                    /* the tasks in a band */
    moe_activation_grad_desc gradient; /* the gradient epilogue, as the separate kernel has it */
} row_job;

/* Outputs `first` on of one weight, whose sums start at `column`. */
typedef struct part {
    const moe_tensor *weight;
    const moe_tensor *bias;
    int64_t first;
    int64_t joined_first; /* counting both weights' outputs, as z, addend and out do */
    int64_t count;
    int64_t column;
} part;

typedef struct row_task {
    band band;
    int parts;
    part part[2];
} row_task;

typedef struct entry {
    int64_t row;
    int64_t slot;
} entry;

static inline int has_extra(const moe_row_gemm_desc *desc, uint32_t extra)
{
    return (desc->head.extras & extra) != 0;
}

/* The part from element [expert,i,j] on, of either of the descriptor's quantised weights. */
static inline quant_lines quant_part(const moe_row_gemm_desc *desc, const moe_tensor *weight,
                                     int64_t expert, int64_t i, int64_t j)
{
    const int is_first = weight == &desc->weight;
    return quant_lines_of(&desc->head, weight, is_first ? &desc->scaling : &desc->scaling2,
                          is_first ? &desc->encoding : &desc->encoding2, expert, i, j);
}

/* How the epilogue pairs the sums. */
static inline moe_gating pairing(const moe_row_gemm_desc *desc)
{
    return has_extra(desc, MOE_EXTRA_ACTIVATION) ? desc->act.gating : MOE_GATE_NONE;
}

/* The weights that have tasks of their own. */
static inline int64_t separate_weights(const moe_row_gemm_desc *desc)
{
    return has_extra(desc, MOE_EXTRA_JOIN_OUT) && pairing(desc) == MOE_GATE_NONE ? 2 : 1;
}

static inline int64_t count_outputs(const moe_row_gemm_desc *desc)
{
    const int pairs = pairing(desc) != MOE_GATE_NONE && !has_extra(desc, MOE_EXTRA_JOIN_OUT);
    return desc->weight.shape[1] / (pairs ? 2 : 1);
}

static inline entry entry_of(const row_job *job, int64_t index)
{
    const moe_row_map *map = &job->desc->map;
    if (!job->slots)
        return (entry){index, host_map_slot(map, index)};
    return (entry){host_map_row(map, job->slots[index]), job->slots[index]};
}

static inline const char *input_of(const row_job *job, int64_t index, int64_t first)
{
    const moe_row_gemm_desc *desc = job->desc;
    const entry at = entry_of(job, index);
    return host_at(&desc->in, host_map_place(&desc->map, desc->in_at, at.row, at.slot), first);
}

/* The outputs that `columns` sums can serve. */
static inline int64_t widest_task(const moe_row_gemm_desc *desc, int64_t columns)
{
    return pairing(desc) == MOE_GATE_NONE ? columns : columns / 2;
}

/* Some neighbouring tasks of one band and weight, as one. */
static row_task row_tasks_of(const row_job *job, int64_t index, int64_t tasks)
{
    const moe_row_gemm_desc *desc = job->desc;
    const int64_t runs = job->across / separate_weights(desc);
    const int64_t first = index % runs * job->width;
    const int64_t count = host_min(tasks * job->width, job->outputs - first);
    const part head = {&desc->weight, &desc->bias, first, first, count, 0};
    part tail = {&desc->weight2, &desc->bias2, first, job->outputs + first, count, 0};
    row_task task = {job->bands[index / job->across], 1, {head, tail}};
    if (pairing(desc) == MOE_GATE_HALVES) {
        if (!has_extra(desc, MOE_EXTRA_JOIN_OUT))
            tail = (part){head.weight, head.bias, tail.joined_first, tail.joined_first, count, 0};
        tail.column = host_round_up(count, PANEL_COLUMNS);
        task.part[task.parts++] = tail;
    } else if (pairing(desc) == MOE_GATE_INTERLEAVED) {
        task.part[0] = (part){head.weight, head.bias, 2 * first, 2 * first, 2 * count, 0};
    } else if (index % job->across >= runs) {
        task.part[0] = tail;
    }
    return task;
}

/* A run of the sum's depth. Runs never cross from one joined weight into the other. */
typedef struct depth_run {
    int in_second; /* it lies in weight2 */
    int is_last;
    int64_t first;        /* in its weight */
    int64_t joined_first; /* in the input */
    int64_t count;
} depth_run;

static depth_run depth_run_of(const moe_row_gemm_desc *desc, int64_t index, int64_t longest)
{
    const int64_t depth = desc->weight.shape[2];
    const int64_t runs = moe_divide_up(depth, longest);
    const int64_t first = index % runs * longest;
    const int in_second = index >= runs;
    return (depth_run){in_second,
                       index + 1 == (has_extra(desc, MOE_EXTRA_JOIN_IN) ? 2 * runs : runs), first,
                       first + (in_second ? depth : 0), host_min(longest, depth - first)};
}

#endif
