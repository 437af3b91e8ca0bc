/* Dot products of two rows or more with lines of weights in any type. A short piece of four lines
 * is widened or dequantised into the first-level cache, once for all the rows. Unlike packing, that
 * transposes nothing, and reads each line from end to end. */
#ifndef MOE_CPU_KERNELS_PIECES_H
#define MOE_CPU_KERNELS_PIECES_H

#include "backends/cpu/kernels/quant/formats.h"
#include "backends/cpu/kernels/streams.h"

enum { PIECE = 1024, PIECE_LINES = 4, PIECE_ROWS = 3 };

typedef moe_real piece_lines[PIECE_LINES][PIECE + 2 * CODE_RUN];

/* One of the two is null. */
typedef struct piece_source {
    const weight_lines *plain;
    moe_dtype dtype;
    const quant_lines *codes;
} piece_source;

/* The next four lines, which are prefetched at an even pace while these are multiplied. Both
 * numbers are in 256ths of a byte. */
typedef struct next_lines {
    const char *start;
    int64_t position;
    int64_t pace;
} next_lines;

INLINE void add_piece(int rows, gemv_sums *sums, int64_t line, gemv_inputs *in, int64_t first,
                      piece_lines piece, int64_t count, next_lines *next)
{
    vec dots[PIECE_ROWS][PIECE_LINES] = {{{0}}};
    next_lines ahead = *next;
    for (int64_t k = 0; k < count; k += LANES, ahead.position += ahead.pace) {
        __builtin_prefetch(ahead.start + (ahead.position >> 8), 0, 2);
        UNROLL
        for (int s = 0; s < PIECE_LINES; s++) {
            UNROLL
            for (int i = 0; i < rows; i++)
                dots[i][s] =
                    vec_fma(vec_load(in[i] + first + k), vec_load(piece[s] + k), dots[i][s]);
        }
    }
    *next = ahead;
    UNROLL
    for (int i = 0; i < rows; i++) {
        UNROLL
        for (int s = 0; s < PIECE_LINES; s++)
            sums[i][line + s] = (first ? sums[i][line + s] : 0) + vec_sum(dots[i][s]);
    }
}

static __attribute__((noinline)) void add_piece_to_rows(int rows, gemv_sums *sums, int64_t line,
                                                        gemv_inputs *in, int64_t first,
                                                        piece_lines piece, int64_t count,
                                                        next_lines *next)
{
    for (; rows >= PIECE_ROWS && rows != 4;
         rows -= PIECE_ROWS, sums += PIECE_ROWS, in += PIECE_ROWS)
        add_piece(PIECE_ROWS, sums, line, in, first, piece, count, next);
    for (; rows > 0; rows -= 2, sums += 2, in += 2)
        add_piece(2, sums, line, in, first, piece, count, next);
}

static void fill_line(moe_real *to, piece_source from, int64_t line, int64_t first, int64_t count)
{
    if (from.codes) {
        const quant_lines rest = quant_columns_from(from.codes, first);
        dequantise_line(to, &rest, line, count);
        return;
    }
    widen(to, from.plain->first + line * from.plain->step + first * moe_dtype_bytes(from.dtype),
          from.dtype, 1, count);
    span_zero(to + count, LANES);
}

/* It may write sums past the last line, up to a multiple of PIECE_LINES. */
static void dot_pieces(int rows, gemv_sums *sums, gemv_inputs *in, piece_lines piece,
                       piece_source from, int64_t lines, int64_t length)
{
    const int64_t apart = from.codes ? from.codes->step : from.plain->step;
    const int64_t bytes =
        from.codes ? quant_line_bytes(from.codes, length) : length * moe_dtype_bytes(from.dtype);
    const char *start = from.codes ? (const char *)from.codes->codes : from.plain->first;
    const int64_t turns = moe_divide_up(rows, PIECE_ROWS) * moe_divide_up(length, LANES);
    for (int64_t line = 0; line < lines; line += PIECE_LINES) {
        next_lines next = {start + (line + PIECE_LINES) * apart, 0,
                           (PIECE_LINES * host_min(apart, 2 * bytes) << 8) / turns};
        for (int64_t first = 0; first < length; first += PIECE) {
            const int64_t count = host_min(PIECE, length - first);
            for (int s = 0; s < PIECE_LINES; s++)
                fill_line(piece[s], from, host_min(line + s, lines - 1), first, count);
            add_piece_to_rows(rows, sums, line, in, first, piece, count, &next);
        }
    }
}

#endif
