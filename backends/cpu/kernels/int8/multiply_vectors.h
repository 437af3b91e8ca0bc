/* The int8 micro-kernel on vectors. Every row is multiplied by a run of the panel while that is in
 * registers. So the time is a straight line in the rows, and a row's bits do not depend on the
 * others. A tier defines what panel.h asks for, and:
 *
 *   vec_dots           each lane's sum of products of some vectors of codes with as many inputs
 *   TIER_SIGNED_CODES  1 if vec_dots takes signed codes too, else 0 */
#ifndef MOE_CPU_KERNELS_INT8_MULTIPLY_VECTORS_H
#define MOE_CPU_KERNELS_INT8_MULTIPLY_VECTORS_H

#include "backends/cpu/kernels/int8/panel.h"

struct run_sink {
    const input_run *in;
    int64_t rows;
    vec *sums;
};

INLINE vec add_run(int8_layout layout, const weight_run *weights, const input_run *in, vec sum)
{
    const int vectors = RUN_VECTORS / layout.scales;
    UNROLL
    for (int i = 0; i < layout.scales; i++) {
        const words products = vec_dots(weights->codes + i * vectors, in->codes + i * HALF_RUN,
                                        vectors, layout.largest);
        sum = add_products(layout, weights, i, in, products, sum);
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

INLINE void take_run(moe_format format, weight_run *weights, run_sink *sink)
{
    int8_layout layout = int8_layout_of(format);
    if (layout.largest == SIGNED_BYTES && !TIER_SIGNED_CODES)
        layout = make_unsigned(layout, weights);
    const input_run *in = sink->in;
    vec *restrict sums = sink->sums;
    sink->in += sink->rows;
#pragma GCC unroll 1
    for (; in < sink->in; in++, sums++)
        *sums = add_run(layout, weights, in, *sums);
}

/* One row's sum stays in a register. */
#define DEFINE_PANEL(format, ...)                                                                  \
    static __attribute__((noinline)) void multiply_##format(const panel *p, vec *sums)             \
    {                                                                                              \
        const host_range runs = {0, p->runs};                                                      \
        vec sum = {0};                                                                             \
        if (p->rows == 1) {                                                                        \
            unpack_runs(format, p, runs, 1, &(run_sink){p->in, 1, &sum});                          \
            *sums = sum;                                                                           \
            return;                                                                                \
        }                                                                                          \
        for (int64_t i = 0; i < p->rows; i++)                                                      \
            sums[i] = sum;                                                                         \
        unpack_runs(format, p, runs, 1, &(run_sink){p->in, p->rows, sums});                        \
    }
EACH_INT8_FORMAT(DEFINE_PANEL)

#define PANEL_ENTRY(format, ...) [format] = multiply_##format,

/* Writes a vector of sums for each row. */
static void multiply_panel(moe_format format, const panel *p, vec *sums)
{
    static void (*const kernels[])(const panel *, vec *) = {EACH_INT8_FORMAT(PANEL_ENTRY)};
    kernels[format](p, sums);
}

static void panels_begin(moe_format format, int64_t rows)
{
    (void)format, (void)rows;
}

static void panels_end(moe_format format, int64_t rows)
{
    (void)format, (void)rows;
}

#endif
