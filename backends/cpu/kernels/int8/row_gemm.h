/* The row GEMM under MOE_ALLOW_INT8, and the table that holds it. A thread rounds a band's inputs
 * once, keeps them in its cache, and streams weights past them where they lie. */
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-function" /* it takes only part of these */
#include "backends/cpu/kernels/pack_real.h"

#include "backends/cpu/kernels/bands.h"
#include "backends/cpu/kernels/epilogue.h"
#pragma GCC diagnostic pop

#ifdef TIER_TILES
#include "backends/cpu/kernels/int8/multiply_tiles.h"
#else
#include "backends/cpu/kernels/int8/multiply_vectors.h"
#endif

enum {
    DEEPEST = 1 << 16,
    SHORTEST_BAND = 16,
    TALLEST_BAND = 128,
    BAND_RUNS = 4096, /* about how many input runs stay in the second-level cache */
    TASK_OUTPUTS = 32,
    HELD_SUMS = 16384,
    SPARE_ROWS = 16 /* that a micro-kernel may work on, past the last */
};

typedef struct int8_state {
    vec scales[DEEPEST / HALF_RUN + LOAD];
    vec zero_points[DEEPEST / RUN + LOAD];
    vec panel_sums[TALLEST_BAND + SPARE_ROWS];
    float sums[HELD_SUMS + TALLEST_BAND * LANES];
    input_run in[SHORTEST_BAND * DEEPEST / RUN + SPARE_ROWS];
    const char *rounded[TALLEST_BAND]; /* where each row of `in` came from */
    int64_t rounded_rows;
} int8_state;

_Static_assert(sizeof(int8_state) <= CPU_BUFFER_BYTES, "the state fits a thread's buffer");

static int8_layout layout_of_weight(const moe_row_gemm_desc *desc, const moe_tensor *weight)
{
    const moe_encoding *encoding = weight == &desc->weight ? &desc->encoding : &desc->encoding2;
    return int8_layout_of(moe_encoding_of(&desc->head, weight, encoding)->format);
}

/* A thread's next task often has the same inputs: its band's, or one token's for any expert. */
static void round_inputs(int8_state *state, const row_job *job, const band *rows)
{
    const moe_row_gemm_desc *desc = job->desc;
    int is_held = state->rounded_rows == rows->rows;
    for (int i = 0; i < rows->rows; i++) {
        const char *from = input_of(job, rows->first + i, 0);
        is_held = is_held && state->rounded[i] == from;
        state->rounded[i] = from;
    }
    state->rounded_rows = rows->rows;
    for (int i = 0; i < rows->rows && !is_held; i++)
        round_row(state->in + i, rows->rows, state->rounded[i], desc->in.dtype,
                  desc->weight.shape[2], layout_of_weight(desc, &desc->weight).is_parted);
}

static void multiply_part(int8_state *state, const moe_row_gemm_desc *desc, const band *rows,
                          const part *of, int64_t stride)
{
    const quant_lines from = quant_part(desc, of->weight, rows->expert, of->first, 0);
    panel p = {.runs = desc->weight.shape[2] / RUN,
               .scales = state->scales,
               .zero_points = state->zero_points,
               .runs_in_group = from.scaling->block_in / RUN,
               .in = state->in,
               .rows = rows->rows};
    panels_begin(from.encoding->format, rows->rows);
    for (int64_t first = 0; first < of->count; first += LANES) {
        for (int lane = 0; lane < LANES; lane++)
            p.line[lane] = from.codes + host_min(first + lane, of->count - 1) * from.step;
        p.next = p.line[0] + LANES * from.step;
        if (from.scaling->scales.dtype)
            load_outer_scales(state->scales, state->zero_points, &from, first, of->count - first);
        multiply_panel(from.encoding->format, &p, state->panel_sums);
        for (int64_t i = 0; i < rows->rows; i++)
            vec_store(state->sums + i * stride + of->column + first, state->panel_sums[i]);
    }
    panels_end(from.encoding->format, rows->rows);
}

/* Tasks are narrow so that threads end together, and are joined so that streams are long. */
static void int8_work(const void *argument, const cpu_worker *worker)
{
    const row_job *job = argument;
    const int64_t in_weight = job->across / separate_weights(job->desc);
    int8_state *state = worker->buffer;
    state->rounded_rows = 0;
    for (int64_t first, count; (count = cpu_claim_several(worker, in_weight, in_weight, &first));) {
        const band *rows = &job->bands[first / job->across];
        const int64_t most = widest_task(job->desc, HELD_SUMS / rows->rows) / job->width;
        round_inputs(state, job, rows);
        for (int64_t done = 0; done < count; done += most) {
            const row_task task = row_tasks_of(job, first + done, host_min(most, count - done));
            const part *last = &task.part[task.parts - 1];
            const int64_t stride = host_round_up(last->column + last->count, 2 * LANES) + LANES;
            for (const part *of = task.part; of <= last; of++)
                multiply_part(state, job->desc, rows, of, stride);
            finish_rows(job, &task, state->sums, stride);
        }
    }
}

static int64_t int8_scratch(const void *argument)
{
    const moe_row_gemm_desc *desc = argument;
    const int64_t depth = desc->weight.shape[2];
    if (!(desc->head.flags & MOE_ALLOW_INT8) || !has_extra(desc, MOE_EXTRA_QUANTIZED) ||
        has_extra(desc, MOE_EXTRA_JOIN_IN | MOE_EXTRA_GRADIENT) || desc->scaling.is_transposed ||
        depth % RUN != 0 || depth > DEEPEST)
        return CPU_DECLINED;
    const int8_layout first = layout_of_weight(desc, &desc->weight);
    const int8_layout second = desc->weight2.dtype ? layout_of_weight(desc, &desc->weight2) : first;
    if (!first.largest || !second.largest || first.is_parted != second.is_parted ||
        (desc->weight2.dtype && pairing(desc) == MOE_GATE_INTERLEAVED))
        return CPU_DECLINED;
    return most_bands(&desc->map, SHORTEST_BAND) * (int64_t)sizeof(band);
}

static moe_status int8_row_gemm(const moe_launch *launch, const void *argument)
{
    const moe_row_gemm_desc *desc = argument;
    const int64_t fitting = host_min(BAND_RUNS / (desc->weight.shape[2] / RUN), TALLEST_BAND);
    band *const bands = cpu_scratch(launch);
    band_lists lists = {.many_end = bands,
                        .tallest = fitting > SHORTEST_BAND ? fitting : SHORTEST_BAND};
    int32_t slots[MOE_MAX_IDS];
    row_job job = {.desc = desc,
                   .slots = list_bands(&lists, desc, slots),
                   .bands = bands,
                   .outputs = count_outputs(desc),
                   .width = TASK_OUTPUTS};
    job.across = separate_weights(desc) * moe_divide_up(job.outputs, job.width);
    return moe_cpu_run(launch, (lists.many_end - bands) * job.across, int8_work, &job);
}

const cpu_kernels TIER_KERNELS = {
    .storage = 1 << MOE_F32 | 1 << MOE_F16 | 1 << MOE_BF16,
    .of = {[MOE_OP_ROW_GEMM] = {TIER "/row_gemm_int8", int8_row_gemm, int8_scratch}}};
