/* Dot products of a few rows with lines of NVFP4 or int4 codes, by the method of mxfp4_dots.h.
 * Their scales take more work than MXFP4's, so a line's are converted first, and each word of a
 * load then picks its own. It is for tiers with TIER_LOOKS_UP, which also define vec_ints and
 * vec_pick. */
#ifndef MOE_CPU_KERNELS_QUANT_NIBBLE_DOTS_H
#define MOE_CPU_KERNELS_QUANT_NIBBLE_DOTS_H

#include "backends/cpu/kernels/quant/mxfp4_dots.h"

enum { NIBBLE_STREAMS = 2, MOST_LOADS = GEMV_DEPTH / LOAD_CODES };

/* What stays the same from line to line. */
typedef struct nibble_layout {
    nibble_table values;
    moe_ints word_blocks[MOST_LOADS]; /* counted from the load's first */
    int32_t first_block[MOST_LOADS];
    int blocks;
    int has_zeros;
    int64_t length;
} nibble_layout;

typedef struct nibble_line {
    const uint8_t *codes;
    uint8_t last[LOAD_BYTES]; /* a load that the line ends inside */
    moe_real scales[MOST_SCALES + LANES];
    moe_real zeros[MOST_SCALES + LANES];
} nibble_line;

static void find_nibble_layout(nibble_layout *to, const quant_lines *from, int64_t length)
{
    static const uint8_t all_codes[CODE_RUN / 2] = {0x10, 0x32, 0x54, 0x76, 0x98, 0xba, 0xdc, 0xfe};
    const int32_t block_in = from->scaling->block_in;
    moe_real values[CODE_RUN];
    value_sink sink = {.to = values};
    to->has_zeros = from->encoding->zero_points.dtype != 0;
    if (from->encoding->format == MOE_FORMAT_UINT4)
        dequantise_run(&sink, 0, MOE_FORMAT_UINT4, all_codes, 0, CODE_RUN, 1, to->has_zeros - 1);
    else
        dequantise_run(&sink, 0, MOE_FORMAT_NVFP4, all_codes, 0, CODE_RUN, 1, -1);
    to->values = nibble_table_of(values);
    to->blocks = count_scales(from, length);
    to->length = length;
    int32_t block = 0;
    int64_t block_end = block_in - from->first_column % block_in;
    for (int64_t load = 0, column = 0; column < length; load++)
        for (int word = 0; word < LANES; word++, column += WORD_CODES) {
            if (column == block_end && column < length) {
                block++;
                block_end += block_in;
            }
            if (word == 0)
                to->first_block[load] = block;
            to->word_blocks[load][word] = block - to->first_block[load];
        }
}

static void load_nibble_line(nibble_line *to, const nibble_layout *layout, const quant_lines *from,
                             int64_t line)
{
    const moe_line stored = from->encoding->format == MOE_FORMAT_UINT4
                                ? line_of(from, moe_traits_of(MOE_FORMAT_UINT4), line)
                                : line_of(from, moe_traits_of(MOE_FORMAT_NVFP4), line);
    const int64_t rest = layout->length % LOAD_CODES / 2;
    const int blocks = layout->blocks;
    to->codes = stored.codes;
    if (rest > 0)
        memcpy(to->last, stored.codes + layout->length / 2 - rest, (size_t)rest);
    for (int64_t i = 0; i < host_min(blocks * stored.scale_step, SCALES_AHEAD); i += CACHE_LINE)
        __builtin_prefetch(stored.scales + i + 2 * SCALES_AHEAD);
    load_line_scales(to->scales, &stored, blocks);
    for (int i = 0; stored.zero_points && i < blocks; i++)
        to->zeros[i] = stored.zero_points[i * stored.zero_step];
}

INLINE void add_nibble_load(int rows, vec dots[GEMV_ROWS], gemv_inputs *in,
                            const nibble_layout *layout, const nibble_line *line, int64_t load)
{
    const uint8_t *codes = line->codes + load * LOAD_BYTES;
    const int32_t first = layout->first_block[load];
    const vec_ints blocks = (vec_ints)layout->word_blocks[load];
    vec weights[WORD_CODES];
    __builtin_prefetch(codes + CODES_AHEAD);
    vec_look_up_nibbles(weights, (load + 1) * LOAD_CODES <= layout->length ? codes : line->last,
                        layout->values);
    if (layout->has_zeros) {
        const vec zeros = vec_pick(line->zeros + first, blocks);
        UNROLL
        for (int j = 0; j < WORD_CODES; j++)
            weights[j] -= zeros;
    }
    add_scaled_words(rows, dots, in, load, weights, vec_pick(line->scales + first, blocks));
}

INLINE void nibble_dot_lines(int rows, vec dots[NIBBLE_STREAMS][GEMV_ROWS], gemv_inputs *in,
                             const nibble_layout *layout, const nibble_line lines[NIBBLE_STREAMS])
{
    vec own[NIBBLE_STREAMS][GEMV_ROWS] = {{{0}}};
    for (int64_t load = 0; load * LOAD_CODES < layout->length; load++) {
        UNROLL
        for (int s = 0; s < NIBBLE_STREAMS; s++)
            add_nibble_load(rows, own[s], in, layout, &lines[s], load);
    }
    UNROLL
    for (int i = 0; i < NIBBLE_STREAMS * rows; i++)
        dots[i / rows][i % rows] = own[i / rows][i % rows];
}

static __attribute__((noinline)) void nibble_stream(int rows, gemv_sums *sums, gemv_inputs *in,
                                                    const quant_lines *from, int64_t count,
                                                    int64_t length)
{
    nibble_layout layout;
    nibble_line lines[NIBBLE_STREAMS] = {{0}};
    find_nibble_layout(&layout, from, length);
    for (int64_t turn = 0; turn * NIBBLE_STREAMS < count; turn++) {
        for (int s = 0; s < NIBBLE_STREAMS; s++)
            load_nibble_line(&lines[s], &layout, from, stream_line(count, NIBBLE_STREAMS, turn, s));
        for (int first = 0; first < rows; first += GEMV_ROWS) {
            const int height = (int)host_min(rows - first, GEMV_ROWS);
            vec dots[NIBBLE_STREAMS][GEMV_ROWS];
            UNROLL
            for (int fixed = 1; fixed <= GEMV_ROWS; fixed++)
                if (fixed == height)
                    nibble_dot_lines(fixed, dots, in + first, &layout, lines);
            for (int s = 0; s < NIBBLE_STREAMS; s++)
                for (int i = 0; i < height; i++)
                    sums[first + i][stream_line(count, NIBBLE_STREAMS, turn, s)] =
                        vec_sum(dots[s][i]);
        }
    }
}

#endif
