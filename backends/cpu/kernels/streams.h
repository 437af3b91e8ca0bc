/* A few rows times plain weights, which are read several lines at a time: as dot products where a
 * line runs along the depth, and as scaled additions where it runs along the outputs. */
#ifndef MOE_CPU_KERNELS_STREAMS_H
#define MOE_CPU_KERNELS_STREAMS_H

#include "backends/cpu/kernels/span.h"

enum { GEMV_ROWS = 4, GEMV_COLUMNS = 4096, GEMV_DEPTH = 4096, STREAMS = 8 };

/* The streams share this many bytes on their way into the second-level cache, unless their tier
 * would rather have TIER_NEAR_PREFETCH on their way into the first. */
#ifdef TIER_NEAR_PREFETCH
enum { PREFETCHED_BYTES = TIER_NEAR_PREFETCH, PREFETCH_LOCALITY = 3 };
#else
enum { PREFETCHED_BYTES = 12 << 10, PREFETCH_LOCALITY = 2 };
#endif

typedef moe_real gemv_inputs[GEMV_DEPTH + 2 * LANES]; /* a row, and zeros after it */
typedef moe_real gemv_sums[GEMV_COLUMNS + LANES];

/* `lines` runs of `length` weights. */
typedef struct weight_lines {
    const char *first;
    int64_t step; /* in bytes */
    int64_t lines;
    int64_t length;
    int64_t ahead; /* how far a stream prefetches, in bytes */
} weight_lines;

/* More streams read faster, but each takes a register for each row. */
INLINE int count_streams(int rows)
{
    return rows == 1 && LANES >= 8 ? STREAMS : STREAMS / 2;
}

/* The weights that a stream takes for each prefetch. A whole cache line saves instructions, which
 * is worth the code only for one row of wide vectors. */
INLINE int64_t prefetched_together(int rows, moe_dtype dtype)
{
    return rows == 1 && LANES >= 8 ? CACHE_LINE / moe_dtype_bytes(dtype) : LANES;
}

/* Streams take equal shares of the lines, so that each reads on through memory. Past the end they
 * repeat the last line. */
INLINE int64_t stream_line(int64_t lines, int streams, int64_t turn, int stream)
{
    return host_min(stream * moe_divide_up(lines, streams) + turn, lines - 1);
}

INLINE void prefetch_streams(int rows, const char *const line[STREAMS], const weight_lines *from,
                             int64_t first, moe_dtype dtype)
{
    UNROLL
    for (int s = 0; s < count_streams(rows); s++)
        __builtin_prefetch(line[s] + from->ahead + first * moe_dtype_bytes(dtype), 0,
                           PREFETCH_LOCALITY);
}

INLINE void load_streams(int rows, vec to[STREAMS], const char *const line[STREAMS],
                         const weight_lines *from, int64_t first, moe_dtype dtype, int is_whole)
{
    UNROLL
    for (int s = 0; s < count_streams(rows); s++)
        if (is_whole) {
            to[s] = vec_load_as(line[s], first, dtype);
        } else {
            uint16_t padded[sizeof(vec) / sizeof(uint16_t)] = {0};
            memcpy(padded, line[s] + first * moe_dtype_bytes(dtype),
                   (size_t)(host_min(LANES, from->length - first) * moe_dtype_bytes(dtype)));
            to[s] = vec_load_as(padded, 0, dtype);
        }
}

INLINE void add_dots(int rows, vec dots[GEMV_ROWS][STREAMS], gemv_inputs *in, int64_t k,
                     const vec weights[STREAMS])
{
    UNROLL
    for (int i = 0; i < rows; i++) {
        UNROLL
        for (int s = 0; s < count_streams(rows); s++)
            dots[i][s] = vec_fma(vec_load(in[i] + k), weights[s], dots[i][s]);
    }
}

INLINE void dot_lines(int rows, moe_dtype dtype, gemv_sums *sums, gemv_inputs *in,
                      const weight_lines *from)
{
    for (int64_t turn = 0; turn * count_streams(rows) < from->lines; turn++) {
        const char *line[STREAMS];
        for (int s = 0; s < count_streams(rows); s++)
            line[s] =
                from->first + stream_line(from->lines, count_streams(rows), turn, s) * from->step;
        vec dots[GEMV_ROWS][STREAMS] = {{{0}}};
        vec weights[STREAMS];
        const int64_t together = prefetched_together(rows, dtype);
        int64_t k = 0;
        for (; k + together <= from->length; k += together) {
            prefetch_streams(rows, line, from, k, dtype);
            UNROLL
            for (int64_t i = 0; i < together; i += LANES) {
                load_streams(rows, weights, line, from, k + i, dtype, 1);
                add_dots(rows, dots, in, k + i, weights);
            }
        }
        for (; k < from->length; k += LANES) {
            load_streams(rows, weights, line, from, k, dtype, 0);
            add_dots(rows, dots, in, k, weights);
        }
        UNROLL
        for (int i = 0; i < rows; i++) {
            UNROLL
            for (int s = 0; s < count_streams(rows); s++)
                sums[i][stream_line(from->lines, count_streams(rows), turn, s)] =
                    vec_sum(dots[i][s]);
        }
    }
}

INLINE void add_scaled(int rows, gemv_sums *sums, int64_t column, vec factors[GEMV_ROWS][STREAMS],
                       const vec weights[STREAMS])
{
    UNROLL
    for (int i = 0; i < rows; i++) {
        vec sum = vec_load(sums[i] + column);
        UNROLL
        for (int s = 0; s < count_streams(rows); s++)
            sum = vec_fma(factors[i][s], weights[s], sum);
        vec_store(sums[i] + column, sum);
    }
}

INLINE void add_lines(int rows, moe_dtype dtype, gemv_sums *sums, gemv_inputs *in,
                      const weight_lines *from)
{
    static const moe_real zeros[GEMV_COLUMNS];
    const int64_t turns = moe_divide_up(from->lines, count_streams(rows));
    for (int i = 0; i < rows; i++)
        span_zero(sums[i], host_round_up(from->length, LANES));
    for (int64_t turn = 0; turn < turns; turn++) {
        const char *line[STREAMS];
        vec factors[GEMV_ROWS][STREAMS];
        UNROLL
        for (int s = 0; s < count_streams(rows); s++) {
            const int64_t k = s * turns + turn;
            line[s] = k < from->lines ? from->first + k * from->step : (const char *)zeros;
            for (int i = 0; i < rows; i++)
                factors[i][s] = vec_splat(in[i][k]);
        }
        vec weights[STREAMS];
        const int64_t together = prefetched_together(rows, dtype);
        int64_t column = 0;
        for (; column + together <= from->length; column += together) {
            prefetch_streams(rows, line, from, column, dtype);
            UNROLL
            for (int64_t i = 0; i < together; i += LANES) {
                load_streams(rows, weights, line, from, column + i, dtype, 1);
                add_scaled(rows, sums, column + i, factors, weights);
            }
        }
        for (; column < from->length; column += LANES) {
            load_streams(rows, weights, line, from, column, dtype, 0);
            add_scaled(rows, sums, column, factors, weights);
        }
    }
}

INLINE void stream_lines(int rows, moe_dtype dtype, int along_depth, gemv_sums *sums,
                         gemv_inputs *in, const weight_lines *from)
{
    UNROLL
    for (int fixed = 1; fixed <= GEMV_ROWS; fixed++) /* one copy of each kernel for each height */
        if (fixed == rows && along_depth)
            dot_lines(fixed, dtype, sums, in, from);
        else if (fixed == rows)
            add_lines(fixed, dtype, sums, in, from);
}

#endif
