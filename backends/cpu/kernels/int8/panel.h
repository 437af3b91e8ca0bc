/* The int8 micro-kernel: a *panel* of LANES lines of weights, times any number of rows. A run of
 * the panel is unpacked into eight registers, and every row is then multiplied by it. So the time
 * is a straight line in the rows, and a row's bits do not depend on the others. A tier defines:
 *
 *   words                  a vector of LANES uint32_t
 *   vec_load_lines         16 bytes of each of LANES lines, as four vectors with a line in each
 * lane vec_look_up_bytes      each byte as an index into 16 vec_from_halves        each lane's low
 * 16 bits as an fp16 vec_dots               each lane's sum of products of some vectors of codes
 * with as many inputs TIER_SIGNED_CODES      1 if vec_dots takes signed codes too, else 0 */
#ifndef MOE_CPU_KERNELS_INT8_PANEL_H
#define MOE_CPU_KERNELS_INT8_PANEL_H

#include "backends/cpu/kernels/int8/scales.h"

typedef struct panel {
    const uint8_t *line[LANES];
    const uint8_t *next; /* the bytes to prefetch */
    int64_t runs;
    const vec *scales; /* these three serve formats whose scales lie outside their blocks */
    const vec *zero_points;
    int64_t runs_in_group;
    const input_run *in; /* [runs,rows] */
    int64_t rows;
} panel;

INLINE vec add_run(int8_layout layout, const weight_run *weights, const input_run *in, vec sum)
{
    const int vectors = RUN_VECTORS / layout.scales;
    UNROLL
    for (int i = 0; i < layout.scales; i++) {
        const vec in_sum = vec_splat(layout.scales == 1 ? in->sum : in->half_sums[i]);
        vec dots = to_floats(vec_dots(weights->codes + i * vectors, in->codes + i * HALF_RUN,
                                      vectors, layout.largest));
        if (layout.offset == ZERO_POINT) /* exact, as both are integers under 2^24 */
            dots = vec_fma(-weights->offset[i], in_sum, dots);
        if (layout.offset == MINIMUM)
            sum = vec_fma(vec_fma(dots, weights->scale[i], weights->offset[i] * in_sum),
                          vec_splat(in->scale), sum);
        else
            sum = vec_fma(dots, weights->scale[i] * in->scale, sum);
    }
    return sum;
}

/* For a tier whose codes are unsigned. */
INLINE int8_layout make_unsigned(int8_layout layout, weight_run *weights)
{
    UNROLL
    for (int i = 0; i < RUN_VECTORS; i++)
        weights->codes[i] ^= 0x80808080U;
    weights->offset[0] = layout.offset == NO_OFFSET ? vec_splat(128) : weights->offset[0] + 128;
    layout.offset = ZERO_POINT;
    layout.largest = 255;
    return layout;
}

INLINE void add_rows(int8_layout layout, weight_run *weights, const input_run *in, int64_t rows,
                     vec *restrict sums)
{
    if (layout.largest == SIGNED_BYTES && !TIER_SIGNED_CODES)
        layout = make_unsigned(layout, weights);
#pragma GCC unroll 1
    for (const input_run *const end = in + rows; in < end; in++, sums++)
        *sums = add_run(layout, weights, in, *sums);
}

INLINE void multiply_panel_as(moe_format format, const panel *given, int64_t rows,
                              vec *restrict sums)
{
    const panel p = *given;
    const moe_traits traits = moe_traits_of(format);
    const int8_layout layout = int8_layout_of(format);
    const int block_runs = traits.values > RUN ? traits.values / RUN : 1;
    const int bytes = traits.bytes * block_runs * RUN / traits.values;
    const input_run *in = p.in;
    int64_t group = 0;
    int64_t within = 0;
    for (int64_t at = 0; at < p.runs / block_runs * bytes; at += bytes) {
        block_words block;
        vec d[2] = {{0}};
        block.line = p.line;
        block.body_at = at + layout.body_at;
        block.loaded = 0;
        if (!traits.scales) {
            vec_load_lines(block.head, p.line, at + layout.head_at);
            d[0] = half_of(block.head, scale_place(format));
            d[1] = layout.offset == MINIMUM ? half_of(block.head, scale_place(format) + 2) : d[1];
        }
        UNROLL
        for (int run = 0; run < block_runs; run++, in += rows) {
            const int lines = (LANES * bytes + CACHE_LINE - 1) / CACHE_LINE;
            weight_run weights;
            __asm__ volatile(""); /* keeps the prefetches apart: a burst stalls the loads */
            UNROLL
            for (int i = lines * run / block_runs; i < lines * (run + 1) / block_runs; i++)
                __builtin_prefetch(p.next + at * LANES + i * CACHE_LINE, 0, 3);
            UNROLL
            for (int i = 0; i < RUN_VECTORS; i++)
                weights.codes[i] = unpack_codes(format, &block, run, i);
            UNROLL
            for (int i = 0; i < layout.scales; i++) {
                if (!traits.scales) {
                    unpack_scale(format, &block, d, run * layout.scales + i, &weights.scale[i],
                                 &weights.offset[i]);
                    continue;
                }
                weights.scale[i] = p.scales[group + i];
                weights.offset[i] = traits.codes == MOE_E2M1 ? vec_splat(12) : p.zero_points[group];
            }
            add_rows(layout, &weights, in, rows, sums);
        }
        if (!(traits.options & MOE_ANY_BLOCKS) || ++within == p.runs_in_group) {
            group += layout.scales;
            within = 0;
        }
    }
}

/* One row's sum stays in a register. */
#define DEFINE_PANEL(format, ...)                                                                  \
    static __attribute__((noinline)) void multiply_##format(const panel *p, vec *sums)             \
    {                                                                                              \
        vec sum = {0};                                                                             \
        if (p->rows == 1) {                                                                        \
            multiply_panel_as(format, p, 1, &sum);                                                 \
            *sums = sum;                                                                           \
            return;                                                                                \
        }                                                                                          \
        for (int64_t i = 0; i < p->rows; i++)                                                      \
            sums[i] = sum;                                                                         \
        multiply_panel_as(format, p, p->rows, sums);                                               \
    }
EACH_INT8_FORMAT(DEFINE_PANEL)

#define PANEL_ENTRY(format, ...) [format] = multiply_##format,

/* Each writes a vector of sums for each row. */
static void (*const multiply_panel[])(const panel *p, vec *sums) = {EACH_INT8_FORMAT(PANEL_ENTRY)};

#endif
