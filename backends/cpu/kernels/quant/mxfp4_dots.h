/* Dot products of a few rows with lines of MXFP4 codes. There are so few bytes to read that
 * decoding sets the pace, so codes stay in the order in which a vector holds them and the inputs
 * are shuffled to match. A *load* is LANES words of eight codes: vector j has each word's code j.
 *
 * A tier that can look up sixteen values faster than a lane at a time defines TIER_LOOKS_UP, with
 * nibble_table, nibble_table_of, vec_look_up_nibbles and vec_load_quads. AVX2 also
 * defines TIER_INTEGER_ROWS, the most rows for which mxfp4_integers.h is faster. */
#ifndef MOE_CPU_KERNELS_QUANT_MXFP4_DOTS_H
#define MOE_CPU_KERNELS_QUANT_MXFP4_DOTS_H

#include "backends/cpu/kernels/quant/formats.h"
#include "backends/cpu/kernels/streams.h"
#ifdef TIER_INTEGER_ROWS
#include "backends/cpu/kernels/quant/mxfp4_integers.h"
#endif

enum {
    CODE_STREAMS = LANES >= 8 ? 4 : 1,
    WORD_CODES = 8,
    LOAD_CODES = WORD_CODES * LANES,
    LOAD_BYTES = LOAD_CODES / 2,
    CODES_AHEAD = 1024, /* how far streams prefetch, in bytes */
    SCALES_AHEAD = 256,
    RUN_WORDS = CODE_RUN / WORD_CODES,
    LOAD_RUNS = (LOAD_CODES + CODE_RUN - 1) / CODE_RUN
};

#ifndef TIER_LOOKS_UP
typedef const moe_real *nibble_table;

INLINE nibble_table nibble_table_of(const moe_real values[16])
{
    return values;
}

INLINE void vec_look_up_nibbles(vec to[WORD_CODES], const uint8_t *from, nibble_table table)
{
    for (int j = 0; j < WORD_CODES; j++) {
        moe_real lanes[LANES];
        for (int lane = 0; lane < LANES; lane++)
            lanes[lane] = table[from[4 * lane + j / 2] >> (j % 2 * 4) & 15];
        to[j] = vec_load(lanes);
    }
}

/* Four lanes from each address. */
INLINE vec vec_load_quads(const moe_real *const *quads)
{
    _Static_assert(LOAD_RUNS == 1, "a vector is at most four lanes");
    return vec_load(quads[0]);
}
#endif

/* What stays the same from line to line. */
typedef struct mxfp4_state {
    moe_real values[CODE_RUN];
    nibble_table codes;
    moe_real scales[256][RUN_WORDS];
#ifdef TIER_INTEGER_ROWS
    integer_table integers;
    integer_inputs whole[TIER_INTEGER_ROWS][GEMV_DEPTH / LOAD_CODES];
    int32_t exact_until[GEMV_DEPTH / LOAD_CODES]; /* the next load that integers cannot hold */
#endif
} mxfp4_state;

static void mxfp4_fill_tables(mxfp4_state *state)
{
    static const uint8_t all_codes[CODE_RUN / 2] = {0x10, 0x32, 0x54, 0x76, 0x98, 0xba, 0xdc, 0xfe};
    dequantise_run(&(value_sink){.to = state->values}, 0, MOE_FORMAT_MXFP4, all_codes, 0, CODE_RUN,
                   1, -1);
    state->codes = nibble_table_of(state->values);
    for (uint32_t scale = 0; scale < 256; scale++)
        for (int i = 0; i < RUN_WORDS; i++)
            state->scales[scale][i] = host_bits_float(MOE_E8M0_AS_FLOAT_BITS(scale));
#ifdef TIER_INTEGER_ROWS
    state->integers = integer_table_of(state->values);
#endif
}

/* Puts `count` inputs of each row in the order of the codes, and zeros after them up to a whole
 * load. */
static void arrange_by_words(gemv_inputs *in, int rows, int64_t count)
{
    for (int i = 0; i < rows; i++) {
        span_zero(in[i] + count, host_round_up(count, LOAD_CODES) - count);
        for (moe_real *load = in[i]; load < in[i] + count; load += LOAD_CODES) {
            moe_real held[LOAD_CODES];
            memcpy(held, load, sizeof held);
            for (int j = 0; j < WORD_CODES; j++)
                for (int lane = 0; lane < LANES; lane++)
                    load[j * LANES + lane] = held[lane * WORD_CODES + j];
        }
    }
}

static void mxfp4_arrange_inputs(mxfp4_state *state, gemv_inputs *in, int rows, int64_t count)
{
    arrange_by_words(in, rows, count);
#ifdef TIER_INTEGER_ROWS
    int32_t until = (int32_t)(count / LOAD_CODES);
    for (int32_t load = until - 1; rows <= TIER_INTEGER_ROWS && load >= 0; load--) {
        for (int i = 0; i < rows; i++)
            if (!to_integers(&state->whole[i][load], in[i] + (int64_t)load * LOAD_CODES))
                until = load;
        state->exact_until[load] = until;
    }
#else
    (void)state;
#endif
}

/* The lines taken at a time, which share each load of the inputs. */
INLINE int code_streams(int rows)
{
    return rows < CODE_STREAMS ? CODE_STREAMS / rows : 1;
}

/* A place in each stream's line. */
typedef struct mxfp4_places {
    const uint8_t *codes[CODE_STREAMS];
    const uint8_t *scales[CODE_STREAMS];
    int64_t load;
    int64_t scale_stride;
} mxfp4_places;

/* The scale of each word of a load, of which only `runs` runs exist. A load is at least one
 * run, but for fp64, beside which core refuses codes. */
INLINE vec load_scales(const mxfp4_state *state, const mxfp4_places *at, int stream, int64_t runs)
{
    const moe_real *quads[LOAD_RUNS];
    UNROLL
    for (int i = 0; i < LOAD_RUNS; i++)
        quads[i] = state->scales[at->scales[stream][(at->load * LOAD_RUNS + host_min(i, runs - 1)) *
                                                    at->scale_stride]];
    return vec_load_quads(quads);
}

INLINE void next_load(int rows, mxfp4_places *at)
{
    UNROLL
    for (int s = 0; s < code_streams(rows); s++)
        __builtin_prefetch(at->codes[s] + at->load * LOAD_BYTES + CODES_AHEAD);
    at->load++;
}

/* Takes loads for as long as integers hold their inputs. */
INLINE void add_integer_loads(int rows, vec dots[CODE_STREAMS][GEMV_ROWS], const mxfp4_state *state,
                              mxfp4_places *at)
{
#ifdef TIER_INTEGER_ROWS
    const int64_t end = rows <= TIER_INTEGER_ROWS ? state->exact_until[at->load] : 0;
    for (; at->load < end; next_load(rows, at)) {
        UNROLL
        for (int s = 0; s < code_streams(rows); s++) {
            const integer_codes codes =
                look_up_integers(at->codes[s] + at->load * LOAD_BYTES, state->integers);
            const vec scales = load_scales(state, at, s, LOAD_RUNS);
            UNROLL
            for (int i = 0; i < rows; i++)
                dots[s][i] =
                    vec_fma(integer_sums(&state->whole[i][at->load], codes), scales, dots[s][i]);
        }
    }
#else
    (void)rows, (void)dots, (void)state, (void)at;
#endif
}

/* Each word's products with each row, times the word's scale. */
INLINE void add_scaled_words(int rows, vec dots[GEMV_ROWS], gemv_inputs *in, int64_t load,
                             const vec weights[WORD_CODES], vec scales)
{
    UNROLL
    for (int i = 0; i < rows; i++) {
        const moe_real *own = in[i] + load * LOAD_CODES;
        vec sums[2] = {vec_load(own) * weights[0], vec_load(own + LANES) * weights[1]};
        UNROLL
        for (int j = 2; j < WORD_CODES; j++)
            sums[j % 2] = vec_fma(vec_load(own + j * LANES), weights[j], sums[j % 2]);
        dots[i] = vec_fma(sums[0] + sums[1], scales, dots[i]);
    }
}

INLINE void add_load(int rows, vec dots[CODE_STREAMS][GEMV_ROWS], const mxfp4_state *state,
                     gemv_inputs *in, const mxfp4_places *at, int64_t runs)
{
    const int is_last = runs < LOAD_RUNS;
    UNROLL
    for (int s = 0; s < code_streams(rows); s++) {
        vec weights[WORD_CODES];
        const uint8_t *codes = at->codes[s] + at->load * LOAD_BYTES;
        uint8_t last[LOAD_RUNS][CODE_RUN / 2] = {{0}};
        UNROLL
        for (int i = 0; i < LOAD_RUNS - 1; i++)
            if (is_last && i < runs)
                memcpy(last[i], codes + i * sizeof *last, sizeof *last);
        vec_look_up_nibbles(weights, is_last ? (const uint8_t *)last : codes, state->codes);
        add_scaled_words(rows, dots[s], in, at->load, weights, load_scales(state, at, s, runs));
    }
}

/* dots[s][i] += the first `count` values of stream s times row i of the inputs, still in lanes. */
INLINE void mxfp4_dots(int rows, vec dots[CODE_STREAMS][GEMV_ROWS], const mxfp4_state *state,
                       gemv_inputs *in, mxfp4_places at, int64_t count)
{
    const int64_t loads = count / LOAD_CODES;
    for (int64_t first = 0; first < count / CODE_RUN; first += CACHE_LINE)
        for (int s = 0; s < code_streams(rows); s++)
            __builtin_prefetch(at.scales[s] + first + SCALES_AHEAD);
    while (at.load < loads) {
        add_integer_loads(rows, dots, state, &at);
        if (at.load < loads) {
            add_load(rows, dots, state, in, &at, LOAD_RUNS);
            next_load(rows, &at);
        }
    }
    const int64_t runs = (int64_t)((uint64_t)count % LOAD_CODES / CODE_RUN);
    if (runs > 0)
        add_load(rows, dots, state, in, &at, runs);
}

INLINE void mxfp4_dot_lines(int rows, gemv_sums *sums, const mxfp4_state *state, gemv_inputs *in,
                            const quant_lines *from, int64_t lines, int64_t length,
                            int64_t scale_stride)
{
    const moe_tensor *scales = &from->scaling->scales;
    const uint8_t *first = (const uint8_t *)host_data(scales) + first_block(scales, from, 0);
    for (int64_t turn = 0; turn * code_streams(rows) < lines; turn++) {
        mxfp4_places at = {.scale_stride = scale_stride};
        vec dots[CODE_STREAMS][GEMV_ROWS] = {{{0}}};
        UNROLL
        for (int s = 0; s < code_streams(rows); s++) {
            const int64_t line = stream_line(lines, code_streams(rows), turn, s);
            at.codes[s] = from->codes + line * from->step;
            at.scales[s] = first + line * scales->stride[1];
        }
        mxfp4_dots(rows, dots, state, in, at, length);
        UNROLL
        for (int s = 0; s < code_streams(rows); s++) {
            UNROLL
            for (int i = 0; i < rows; i++)
                sums[i][stream_line(lines, code_streams(rows), turn, s)] = vec_sum(dots[s][i]);
        }
    }
}

static __attribute__((noinline)) void mxfp4_stream(int rows, gemv_sums *sums,
                                                   const mxfp4_state *state, gemv_inputs *in,
                                                   const quant_lines *from, int64_t lines,
                                                   int64_t length)
{
    const int64_t stride = from->scaling->scales.stride[2];
    UNROLL
    for (int fixed = 1; fixed <= GEMV_ROWS; fixed++)
        if (fixed == rows && code_streams(fixed) > 2 && stride == 1) /* frees registers */
            mxfp4_dot_lines(fixed, sums, state, in, from, lines, length, 1);
        else if (fixed == rows)
            mxfp4_dot_lines(fixed, sums, state, in, from, lines, length, stride);
}

#endif
