/* Dot products of a few rows with lines of MXFP4 codes. There are so few bytes to read that
 * decoding sets the pace, so codes stay in the order in which a vector holds them and the inputs
 * are shuffled to match. A *load* is LANES words of eight codes: vector j has each word's code j.
 *
 * A tier that can look up sixteen values faster than a lane at a time defines TIER_LOOKS_UP, with
 * nibble_table, nibble_table_of, vec_look_up_nibbles and vec_load_quads. */
#ifndef MOE_CPU_KERNELS_MXFP4_DOTS_H
#define MOE_CPU_KERNELS_MXFP4_DOTS_H

#include "backends/cpu/kernels/formats.h"

enum {
    WORD_CODES = 8,
    LOAD_CODES = WORD_CODES * LANES,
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

/* Puts `count` inputs in the order of the codes, and zeros after them up to a whole load. */
static void shuffle_inputs(moe_real *in, int64_t count)
{
    span_zero(in + count, host_round_up(count, LOAD_CODES) - count);
    for (moe_real *load = in; load < in + count; load += LOAD_CODES) {
        moe_real held[LOAD_CODES];
        memcpy(held, load, sizeof held);
        for (int j = 0; j < WORD_CODES; j++)
            for (int lane = 0; lane < LANES; lane++)
                load[j * LANES + lane] = held[lane * WORD_CODES + j];
    }
}

INLINE void add_load(int rows, vec *dots, const moe_real *in, int64_t in_stride,
                     const uint8_t *codes, nibble_table table, vec scales)
{
    vec weights[WORD_CODES];
    vec_look_up_nibbles(weights, codes, table);
    UNROLL
    for (int i = 0; i < rows; i++) {
        const moe_real *own = in + i * in_stride;
        vec sums[2] = {vec_load(own) * weights[0], vec_load(own + LANES) * weights[1]};
        UNROLL
        for (int j = 2; j < WORD_CODES; j++)
            sums[j % 2] = vec_fma(vec_load(own + j * LANES), weights[j], sums[j % 2]);
        dots[i] = vec_fma(sums[0] + sums[1], scales, dots[i]);
    }
}

/* What stays the same from line to line. */
typedef struct mxfp4_tables {
    moe_real values[CODE_RUN];
    nibble_table codes;
    moe_real scales[256][RUN_WORDS];
} mxfp4_tables;

static void mxfp4_tables_fill(mxfp4_tables *tables)
{
    static const uint8_t all_codes[CODE_RUN / 2] = {0x10, 0x32, 0x54, 0x76, 0x98, 0xba, 0xdc, 0xfe};
    decode_run(tables->values, all_codes, MOE_E2M1, 1);
    tables->codes = nibble_table_of(tables->values);
    for (uint32_t scale = 0; scale < 256; scale++)
        for (int i = 0; i < RUN_WORDS; i++)
            tables->scales[scale][i] = e8m0_value(scale);
}

/* The scale of each word of a load, of which only `runs` runs exist. */
INLINE vec load_scales(const mxfp4_tables *tables, const uint8_t *scales, int64_t stride,
                       int64_t runs)
{
    const moe_real *quads[LOAD_RUNS];
    UNROLL
    for (int i = 0; i < LOAD_RUNS; i++)
        quads[i] = tables->scales[scales[host_min(i, runs - 1) * stride]];
    return vec_load_quads(quads);
}

/* dots[i] = the first `count` values of a line times row i of the shuffled inputs, still in lanes.
 */
INLINE void mxfp4_dots(int rows, vec *dots, const moe_real *in, int64_t in_stride,
                       const uint8_t *codes, const uint8_t *scales, int64_t scale_stride,
                       int64_t count, const mxfp4_tables *tables)
{
    enum { AHEAD_BYTES = 2048 };
    const nibble_table table = tables->codes;
    const moe_real *const end = in + count / LOAD_CODES * LOAD_CODES;
    for (; in < end; in += LOAD_CODES, codes += LOAD_CODES / 2) {
        __builtin_prefetch(codes + AHEAD_BYTES);
        add_load(rows, dots, in, in_stride, codes, table,
                 load_scales(tables, scales, scale_stride, LOAD_RUNS));
        scales += LOAD_RUNS * scale_stride;
    }
    const int64_t runs = count % LOAD_CODES / CODE_RUN;
    if (runs > 0) {
        uint8_t last[LOAD_RUNS][CODE_RUN / 2] = {{0}};
        UNROLL
        for (int i = 0; i < LOAD_RUNS - 1; i++)
            if (i < runs)
                memcpy(last[i], codes + i * sizeof *last, sizeof *last);
        add_load(rows, dots, in, in_stride, (const uint8_t *)last, table,
                 load_scales(tables, scales, scale_stride, runs));
    }
}

#endif
