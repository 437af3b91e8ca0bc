/* Which kernel streams a band of quantised weights. All but the first want the inputs in an order
 * of their own, so they take both of a descriptor's weights or neither. */
#ifndef MOE_CPU_KERNELS_QUANT_CHOICE_H
#define MOE_CPU_KERNELS_QUANT_CHOICE_H

#include "backends/cpu/kernels/row_task.h"
#include "backends/cpu/kernels/streams.h"

typedef enum code_kernel {
    ANY_FORMAT, /* formats.h, through pieces.h if there are several rows */
    MXFP4_DOTS,
    NIBBLE_DOTS,
    FP8_DOTS,
    FP8_TILES
} code_kernel;

/* The most rows for which each beats both pieces.h and packing. */
enum {
    MXFP4_ROWS = 2 * GEMV_ROWS,
#ifdef TIER_LOOKS_UP
    NIBBLE_ROWS = LANES == 16 ? 16 : GEMV_ROWS,
#else
    NIBBLE_ROWS = 0,
#endif
#ifdef TIER_TILES
    FP8_DOT_ROWS = GEMV_ROWS,
    FP8_ROWS = 64
#else
    FP8_DOT_ROWS = LANES == 16 ? 16 : GEMV_ROWS,
    FP8_ROWS = FP8_DOT_ROWS
#endif
};

static code_kernel kernel_for_format(moe_format format, int64_t depth, int64_t rows)
{
    if (format == MOE_FORMAT_MXFP4 && rows <= MXFP4_ROWS)
        return MXFP4_DOTS;
    if ((format == MOE_FORMAT_NVFP4 || format == MOE_FORMAT_UINT4) && rows <= NIBBLE_ROWS)
        return NIBBLE_DOTS;
    if (format == MOE_FORMAT_FP8 && depth % CODE_RUN == 0 && rows <= FP8_ROWS)
        return rows <= FP8_DOT_ROWS ? FP8_DOTS : FP8_TILES;
    return ANY_FORMAT;
}

static code_kernel choose_code_kernel(const moe_row_gemm_desc *desc, int64_t rows)
{
    if (!has_extra(desc, MOE_EXTRA_QUANTIZED))
        return ANY_FORMAT;
    const int64_t depth = desc->weight.shape[2];
    const moe_encoding *first = moe_encoding_of(&desc->head, &desc->weight, &desc->encoding);
    const moe_encoding *second =
        desc->weight2.dtype ? moe_encoding_of(&desc->head, &desc->weight2, &desc->encoding2)
                            : first;
    const code_kernel kernel = kernel_for_format(first->format, depth, rows);
    return kernel == kernel_for_format(second->format, depth, rows) ? kernel : ANY_FORMAT;
}

/* The most rows for which the descriptor has a kernel of its own. */
static int64_t most_code_rows(const moe_row_gemm_desc *desc)
{
    const code_kernel kernel = choose_code_kernel(desc, 1);
    return kernel == MXFP4_DOTS    ? MXFP4_ROWS
           : kernel == NIBBLE_DOTS ? NIBBLE_ROWS
           : kernel == ANY_FORMAT  ? 0
                                   : FP8_ROWS;
}

#endif
