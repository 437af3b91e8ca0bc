/* Dot products of a few rows with lines of FP8 codes. Each block's scale multiplies its sum. */
#ifndef MOE_CPU_KERNELS_QUANT_FP8_DOTS_H
#define MOE_CPU_KERNELS_QUANT_FP8_DOTS_H

#include "backends/cpu/kernels/quant/formats.h"
#include "backends/cpu/kernels/streams.h"

enum { FP8_STREAMS = 4, FP8_STEP = CODE_RUN, FP8_AHEAD = 768 };

INLINE int fp8_streams(int rows)
{
    return rows <= 2 ? FP8_STREAMS : 2;
}

INLINE void add_fp8_step(int rows, vec dots[GEMV_ROWS], gemv_inputs *in, int64_t k,
                         const uint8_t *codes)
{
    vec weights[2];
    load_fp8(weights, codes);
    UNROLL
    for (int i = 0; i < 2 * rows; i++)
        dots[i % rows] = vec_fma(vec_load(in[i % rows] + k + i / rows * LANES), weights[i / rows],
                                 dots[i % rows]);
}

INLINE void add_fp8_block(int rows, vec totals[FP8_STREAMS][GEMV_ROWS], gemv_inputs *in,
                          const moe_line lines[FP8_STREAMS], unsigned index, host_range columns)
{
    vec dots[FP8_STREAMS][GEMV_ROWS] = {{{0}}};
#pragma GCC unroll 1
    for (int64_t k = columns.begin; k < columns.end; k += FP8_STEP) {
        UNROLL
        for (int s = 0; s < fp8_streams(rows); s++) {
            __builtin_prefetch(lines[s].codes + k + FP8_AHEAD);
            UNROLL
            for (int i = 0; i < FP8_STEP; i += 2 * LANES)
                add_fp8_step(rows, dots[s], in, k + i, lines[s].codes + k + i);
        }
    }
    UNROLL
    for (int s = 0; s < fp8_streams(rows); s++) {
        const vec scale =
            vec_splat(lines->scale_dtype == MOE_F32
                          ? moe_scale_value(lines[s].scales + index * lines->scale_step, MOE_F32)
                          : moe_line_scale(lines[s], index));
        UNROLL
        for (int i = 0; i < rows; i++)
            totals[s][i] = vec_fma(dots[s][i], scale, totals[s][i]);
    }
}

INLINE void fp8_dot_lines(int rows, gemv_sums *sums, gemv_inputs *in, const quant_lines *from,
                          int64_t count, int64_t length)
{
    const int64_t block = from->scaling->block_in;
    for (int64_t turn = 0; turn * fp8_streams(rows) < count; turn++) {
        moe_line lines[FP8_STREAMS];
        vec totals[FP8_STREAMS][GEMV_ROWS] = {{{0}}};
        UNROLL
        for (int s = 0; s < fp8_streams(rows); s++)
            lines[s] = line_of(from, moe_traits_of(MOE_FORMAT_FP8),
                               stream_line(count, fp8_streams(rows), turn, s));
        host_range columns = {0, host_min(block - from->first_column % block, length)};
        for (unsigned index = 0; columns.begin < length; index++) {
            add_fp8_block(rows, totals, in, lines, index, columns);
            columns = (host_range){columns.end, host_min(columns.end + block, length)};
        }
        UNROLL
        for (int s = 0; s < fp8_streams(rows); s++) {
            UNROLL
            for (int i = 0; i < rows; i++)
                sums[i][stream_line(count, fp8_streams(rows), turn, s)] =
                    vec_sum(totals[s][i]) * MOE_E4M3_HALF_FACTOR;
        }
    }
}

/* `length` is a multiple of FP8_STEP. */
static __attribute__((noinline)) void fp8_stream(int rows, gemv_sums *sums, gemv_inputs *in,
                                                 const quant_lines *from, int64_t lines,
                                                 int64_t length)
{
    UNROLL
    for (int fixed = 1; fixed <= GEMV_ROWS; fixed++)
        if (fixed == rows && (int)REAL != MOE_F64)
            fp8_dot_lines(fixed, sums, in, from, lines, length);
}

#endif
