/* Dot products of a few rows with lines of MXFP4 codes. There are so few bytes to read that
 * decoding sets the pace, so codes stay in the order in which a vector holds them and the inputs
 * are shuffled to match. A *load* is LANES words of eight codes: vector j has each word's code j.
 *
 * A tier that can look up sixteen values faster than a lane at a time defines TIER_LOOKS_UP, with
 * nibble_table, nibble_table_of and vec_look_up_nibbles. */
#ifndef MOE_CPU_KERNELS_MXFP4_DOTS_H
#define MOE_CPU_KERNELS_MXFP4_DOTS_H

#include "backends/cpu/kernels/formats.h"

enum { WORD_CODES = 8, LOAD_CODES = WORD_CODES * LANES, RUN_WORDS = CODE_RUN / WORD_CODES };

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
        vec sum = vec_load(own) * weights[0];
        UNROLL
        for (int j = 1; j < WORD_CODES; j++)
            sum = vec_fma(vec_load(own + j * LANES), weights[j], sum);
        dots[i] = vec_fma(sum, scales, dots[i]);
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

/* dots[i] = a line's first `count` values times row i of the shuffled inputs, still in lanes.
 * `word_scales` has room for a scale for each word. */
INLINE void mxfp4_dots(int rows, vec *dots, const moe_real *in, int64_t in_stride,
                       const coded_lines *from, int64_t line, int64_t count,
                       const mxfp4_tables *tables, moe_real *word_scales)
{
    enum { AHEAD_BYTES = 2048 };
    const nibble_table table = tables->codes;
    const uint8_t *codes = from->codes + line * from->step;
    const uint8_t *scales =
        (const uint8_t *)host_data(&from->scaling->scales) + first_scale(from, line);
    const int64_t stride = from->scaling->scales.stride[2];
    memset(word_scales + count / WORD_CODES, 0, sizeof(vec));
    for (int64_t run = 0; run < count / CODE_RUN; run++)
        memcpy(word_scales + run * RUN_WORDS, tables->scales[scales[run * stride]],
               sizeof *tables->scales);
    int64_t k = 0;
    for (; k + LOAD_CODES <= count; k += LOAD_CODES) {
        __builtin_prefetch(codes + k / 2 + AHEAD_BYTES);
        add_load(rows, dots, in + k, in_stride, codes + k / 2, table,
                 vec_load(word_scales + k / WORD_CODES));
    }
    if ((int)LOAD_CODES > CODE_RUN && k < count) {
        uint8_t last[LOAD_CODES / 2] = {0};
        for (int64_t i = 0; k + 2 * i < count; i += CODE_RUN / 2)
            memcpy(last + i, codes + k / 2 + i, CODE_RUN / 2);
        add_load(rows, dots, in + k, in_stride, last, table,
                 vec_load(word_scales + k / WORD_CODES));
    }
}

#endif
