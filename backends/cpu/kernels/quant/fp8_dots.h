/* Dot products of a few rows with lines of FP8 codes. Each block's scale multiplies its sum.
 *
 * A tier that decodes a run's even and odd codes apart defines TIER_PARTS_FP8, with largest_codes,
 * vec_store_fp8_run and has_nan_code. */
#ifndef MOE_CPU_KERNELS_QUANT_FP8_DOTS_H
#define MOE_CPU_KERNELS_QUANT_FP8_DOTS_H

#include "backends/cpu/kernels/quant/choice.h"

enum {
    FP8_STREAMS = 4,
    FP8_AHEAD = LANES == 16 ? 3072 : 1536,       /* how far they prefetch, in bytes */
    FP8_PASS_ROWS = LANES == 16 ? 8 : GEMV_ROWS, /* whose sums fit in the registers */
    FP8_PASS_LINES = 48 /* that stay in the second-level cache for the next pass */
};

#ifndef TIER_PARTS_FP8
typedef int largest_codes; /* unused, as NaN is decoded like any code */

INLINE void vec_store_fp8_run(uint16_t to[CODE_RUN], const uint8_t *codes,
                              const largest_codes *largest)
{
    (void)largest;
    UNROLL
    for (int i = 0; i < CODE_RUN; i += 2 * LANES)
        store_fp8_as_halves(to + i, codes + i);
}

INLINE int has_nan_code(largest_codes largest)
{
    return largest;
}
#endif

/* Puts each row's inputs in the order of the codes. */
static void fp8_arrange_inputs(gemv_inputs *in, int rows, int64_t count)
{
#ifdef TIER_PARTS_FP8
    for (int i = 0; i < rows; i++)
        for (moe_real *run = in[i]; run < in[i] + count; run += CODE_RUN) {
            moe_real held[CODE_RUN];
            memcpy(held, run, sizeof held);
            for (int j = 0; j < CODE_RUN / 2; j++) {
                run[j] = held[2 * j];
                run[j + CODE_RUN / 2] = held[2 * j + 1];
            }
        }
#else
    (void)in, (void)rows, (void)count;
#endif
}

INLINE int fp8_streams(int rows)
{
    return rows <= FP8_PASS_ROWS / 2 ? FP8_STREAMS : LANES == 16 && rows <= 6 ? 3 : 2;
}

/* Converts a line's scales, and returns its codes. */
static const uint8_t *load_fp8_line(moe_real scales[MOST_SCALES], const quant_lines *from,
                                    int64_t line, int blocks)
{
    const moe_line stored = line_of(from, moe_traits_of(MOE_FORMAT_FP8), line);
    load_line_scales(scales, &stored, blocks);
    return stored.codes;
}

/* A line for each stream. */
typedef struct fp8_lines {
    const uint8_t *codes[FP8_STREAMS];
    moe_real scales[FP8_STREAMS][MOST_SCALES];
    vec totals[FP8_STREAMS][FP8_PASS_ROWS];
} fp8_lines;

/* Each vector of inputs is loaded once for all the streams, as they may not fit the first-level
 * cache. */
INLINE void add_fp8_runs(int rows, vec dots[FP8_STREAMS][FP8_PASS_ROWS], gemv_inputs *in, int64_t k,
                         const fp8_lines *lines, largest_codes *largest)
{
    _Alignas(vec) uint16_t halves[FP8_STREAMS][CODE_RUN];
    UNROLL
    for (int s = 0; s < fp8_streams(rows); s++) {
        __builtin_prefetch(lines->codes[s] + k + FP8_AHEAD);
        vec_store_fp8_run(halves[s], lines->codes[s] + k, largest);
    }
    UNROLL
    for (int j = 0; j < CODE_RUN; j += LANES) {
        vec weights[FP8_STREAMS];
        UNROLL
        for (int s = 0; s < fp8_streams(rows); s++)
            weights[s] = vec_load_f16(halves[s] + j);
        UNROLL
        for (int i = 0; i < rows; i++) {
            vec own = vec_load(in[i] + k + j);
            UNROLL
            for (int s = 0; s < fp8_streams(rows); s++)
                dots[s][i] = vec_fma(own, weights[s], dots[s][i]);
        }
    }
}

INLINE void add_fp8_block(int rows, fp8_lines *lines, gemv_inputs *in, int block,
                          host_range columns, largest_codes *largest)
{
    vec dots[FP8_STREAMS][FP8_PASS_ROWS] = {{{0}}};
#pragma GCC unroll 1
    for (int64_t k = columns.begin; k < columns.end; k += CODE_RUN)
        add_fp8_runs(rows, dots, in, k, lines, largest);
    __asm__("" : "+r"(lines)); /* or GCC keeps the totals in registers, and spills the dots */
    UNROLL
    for (int s = 0; s < fp8_streams(rows); s++) {
        const vec scale = vec_splat(lines->scales[s][block]);
        UNROLL
        for (int i = 0; i < rows; i++)
            lines->totals[s][i] = vec_fma(dots[s][i], scale, lines->totals[s][i]);
    }
}

static void spread_nans(int rows, gemv_sums *sums, const quant_lines *from, host_range lines,
                        int64_t length)
{
    for (int64_t line = lines.begin; line < lines.end; line++) {
        const uint8_t *codes = from->codes + line * from->step;
        if (memchr(codes, 0x7f, (size_t)length) || memchr(codes, 0xff, (size_t)length))
            for (int i = 0; i < rows; i++)
                sums[i][line] = NAN;
    }
}

INLINE void fp8_dot_lines(int rows, gemv_sums *sums, gemv_inputs *in, const quant_lines *from,
                          host_range own, int64_t length)
{
    const int64_t block_in = from->scaling->block_in;
    const int64_t first_end = block_in - from->first_column % block_in;
    const int blocks = count_scales(from, length);
    const int64_t count = own.end - own.begin;
    largest_codes largest = {0};
    for (int64_t turn = 0; turn * fp8_streams(rows) < count; turn++) {
        fp8_lines lines;
        for (int s = 0; s < fp8_streams(rows); s++) {
            lines.codes[s] =
                load_fp8_line(lines.scales[s], from,
                              own.begin + stream_line(count, fp8_streams(rows), turn, s), blocks);
            for (int i = 0; i < rows; i++)
                lines.totals[s][i] = vec_splat(0);
        }
        host_range columns = {0, host_min(first_end, length)};
        for (int block = 0; block < blocks; block++) {
            add_fp8_block(rows, &lines, in, block, columns, &largest);
            columns = (host_range){columns.end, host_min(columns.end + block_in, length)};
        }
        UNROLL
        for (int s = 0; s < fp8_streams(rows); s++) {
            UNROLL
            for (int i = 0; i < rows; i++)
                sums[i][own.begin + stream_line(count, fp8_streams(rows), turn, s)] =
                    vec_sum(lines.totals[s][i]) * MOE_E4M3_HALF_FACTOR;
        }
    }
    if (has_nan_code(largest))
        spread_nans(rows, sums, from, own, length);
}

static __attribute__((noinline)) void fp8_pass(int rows, gemv_sums *sums, gemv_inputs *in,
                                               const quant_lines *from, host_range lines,
                                               int64_t length)
{
    UNROLL
    for (int fixed = 1; fixed <= host_min(FP8_PASS_ROWS, FP8_DOT_ROWS); fixed++)
        if (fixed == rows && (int)REAL != MOE_F64)
            fp8_dot_lines(fixed, sums, in, from, lines, length);
}

/* `length` is a multiple of CODE_RUN. */
static void fp8_stream(int rows, gemv_sums *sums, gemv_inputs *in, const quant_lines *from,
                       int64_t lines, int64_t length)
{
    const int passes = (rows + FP8_PASS_ROWS - 1) / FP8_PASS_ROWS;
    const int64_t together = passes > 1 ? FP8_PASS_LINES : lines;
    for (int64_t line = 0; line < lines; line += together)
        for (int pass = 0; pass < passes; pass++) {
            const int first = rows * pass / passes;
            fp8_pass(rows * (pass + 1) / passes - first, sums + first, in + first, from,
                     (host_range){line, host_min(line + together, lines)}, length);
        }
}

#endif
