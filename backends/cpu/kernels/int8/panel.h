/* A *panel* is LANES lines of weights. It is unpacked a run at a time, into eight registers, for
 * one of the multiply_*.h beside this file. A tier defines:
 *
 *   words              a vector of LANES uint32_t
 *   vec_load_lines     16 bytes of each of LANES lines, as four vectors with a line in each lane
 *   vec_look_up_bytes  each byte as an index into 16
 *   vec_from_halves    each lane's low 16 bits as an fp16 */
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

/* Adds the integer products that share scale `i` of a run. Every micro-kernel ends in this, which
 * gives them all the same bits. */
INLINE vec add_products(int8_layout layout, const weight_run *weights, int i, const input_run *in,
                        words products, vec sum)
{
    const vec in_sum = vec_splat(layout.scales == 1 ? in->sum : in->half_sums[i]);
    vec dots = to_floats(products);
    if (layout.offset == ZERO_POINT) /* exact, as both are integers under 2^24 */
        dots = vec_fma(-weights->offset[i], in_sum, dots);
    if (layout.offset == MINIMUM)
        return vec_fma(vec_fma(dots, weights->scale[i], weights->offset[i] * in_sum),
                       vec_splat(in->scale), sum);
    return vec_fma(dots, weights->scale[i] * in->scale, sum);
}

/* The micro-kernel defines these two. */
typedef struct run_sink run_sink;
INLINE void take_run(moe_format format, weight_run *weights, run_sink *sink);

/* Gives take_run each of these runs, which start and end with a block. */
INLINE void unpack_runs(moe_format format, const panel *given, host_range runs, int prefetches,
                        run_sink *sink)
{
    const panel p = *given;
    const moe_traits traits = moe_traits_of(format);
    const int8_layout layout = int8_layout_of(format);
    const int block_runs = traits.values > RUN ? traits.values / RUN : 1;
    const int bytes = traits.bytes * block_runs * RUN / traits.values;
    const int64_t runs_in_group = traits.options & MOE_ANY_BLOCKS ? p.runs_in_group : 1;
    int64_t group = runs.begin / runs_in_group * layout.scales;
    int64_t within = runs.begin % runs_in_group;
    for (int64_t at = runs.begin / block_runs * bytes; at < runs.end / block_runs * bytes;
         at += bytes) {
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
        for (int run = 0; run < block_runs; run++) {
            const int lines = prefetches ? (LANES * bytes + CACHE_LINE - 1) / CACHE_LINE : 0;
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
            take_run(format, &weights, sink);
        }
        if (!(traits.options & MOE_ANY_BLOCKS) || ++within == runs_in_group) {
            group += layout.scales;
            within = 0;
        }
    }
}

#endif
