/* A format's row of the list, for host code. */
#ifndef MOE_COMMON_FORMATS_TRAITS_H
#define MOE_COMMON_FORMATS_TRAITS_H

#include "backends/common/formats/list.h"

#include <moe/driver.h>

/* list.h describes each field. */
typedef struct moe_traits {
    const char *name; /* null if there is no such format */
    moe_dtype codes;
    int32_t values;
    int32_t bytes;
    unsigned scales;
    int32_t block_out;
    int32_t block_in;
    unsigned options;
} moe_traits;

#define MOE_TRAITS_CASE(format, name, decoder, ...)                                                \
    case format: {                                                                                 \
        const moe_traits row = {name, __VA_ARGS__};                                                \
        return row;                                                                                \
    }

static inline __attribute__((always_inline)) moe_traits moe_traits_of(moe_format format)
{
    const moe_traits unknown = {NULL, 0, 1, 1, 0, 1, 1, 0};
    switch (format) {
        MOE_EACH_FORMAT(MOE_TRAITS_CASE)
    default:
        return unknown;
    }
}

/* The format that a weight's type implies, or MOE_FORMAT_DEFAULT. */
static inline moe_format moe_implied_format(moe_dtype dtype)
{
    return dtype == MOE_E2M1   ? MOE_FORMAT_MXFP4
           : dtype == MOE_E4M3 ? MOE_FORMAT_FP8
                               : MOE_FORMAT_DEFAULT;
}

/* A descriptor's `encoding`, or without MOE_EXTRA_ENCODING the one that `weight` implies. */
static inline const moe_encoding *moe_encoding_of(const moe_desc *head, const moe_tensor *weight,
                                                  const moe_encoding *encoding)
{
    static const moe_encoding implied[] = {
        {MOE_FORMAT_MXFP4, 0, {NULL, 0, 0, 0, {0}, {0}}, {NULL, 0, 0, 0, {0}, {0}}},
        {MOE_FORMAT_FP8, 0, {NULL, 0, 0, 0, {0}, {0}}, {NULL, 0, 0, 0, {0}, {0}}}};
    return head->extras & MOE_EXTRA_ENCODING ? encoding : &implied[weight->dtype == MOE_E4M3];
}

/* Whether the list has every format that a descriptor names. A later core may have more. */
static inline int moe_knows_formats(moe_op op, const moe_desc *desc)
{
    const moe_row_gemm_desc *gemm = (const moe_row_gemm_desc *)desc;
    if (!(desc->extras & MOE_EXTRA_ENCODING))
        return 1;
    if (op == MOE_OP_WIDEN)
        return moe_traits_of(((const moe_widen_desc *)desc)->encoding.format).name != NULL;
    return op == MOE_OP_ROW_GEMM && moe_traits_of(gemm->encoding.format).name &&
           (!gemm->weight2.dtype || moe_traits_of(gemm->encoding2.format).name);
}

/* One of a descriptor's strides, in elements as they are stored: two E2M1 codes are one byte. */
static inline int64_t moe_stored_stride(const moe_tensor *weight, int dimension)
{
    return weight->dtype == MOE_E2M1 ? weight->stride[dimension] / 2 : weight->stride[dimension];
}

#endif
