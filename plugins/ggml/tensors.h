/* ggml's tensors as libmoe's. This needs only the public headers of both. */
#ifndef MOE_PLUGINS_GGML_TENSORS_H
#define MOE_PLUGINS_GGML_TENSORS_H

#include <ggml.h>
#include <moe/moe.h>

/* MOE_FORMAT_DEFAULT for a type that is not one of libmoe's quantised formats. */
static inline moe_format format_of(enum ggml_type type)
{
    static const moe_format formats[GGML_TYPE_COUNT] = {
        [GGML_TYPE_Q4_0] = MOE_FORMAT_Q4_0,       [GGML_TYPE_Q4_1] = MOE_FORMAT_Q4_1,
        [GGML_TYPE_Q5_0] = MOE_FORMAT_Q5_0,       [GGML_TYPE_Q5_1] = MOE_FORMAT_Q5_1,
        [GGML_TYPE_Q8_0] = MOE_FORMAT_Q8_0,       [GGML_TYPE_Q2_K] = MOE_FORMAT_Q2_K,
        [GGML_TYPE_Q3_K] = MOE_FORMAT_Q3_K,       [GGML_TYPE_Q4_K] = MOE_FORMAT_Q4_K,
        [GGML_TYPE_Q5_K] = MOE_FORMAT_Q5_K,       [GGML_TYPE_Q6_K] = MOE_FORMAT_Q6_K,
        [GGML_TYPE_IQ4_NL] = MOE_FORMAT_IQ4_NL,   [GGML_TYPE_IQ4_XS] = MOE_FORMAT_IQ4_XS,
        [GGML_TYPE_MXFP4] = MOE_FORMAT_GGUF_MXFP4};
    return (unsigned)type < GGML_TYPE_COUNT ? formats[type] : MOE_FORMAT_DEFAULT;
}

/* The type of its elements, which for a quantised one are bytes; or 0. */
static inline moe_dtype dtype_of(enum ggml_type type)
{
    return type == GGML_TYPE_F32    ? MOE_F32
           : type == GGML_TYPE_F16  ? MOE_F16
           : type == GGML_TYPE_BF16 ? MOE_BF16
           : type == GGML_TYPE_I32  ? MOE_I32
           : format_of(type)        ? MOE_U8
                                    : 0;
}

/* Its first `rank` dimensions, which libmoe lists in the opposite order. */
static inline moe_tensor tensor_of(const struct ggml_tensor *from, int rank)
{
    moe_tensor to = {.memory = from->data, .dtype = dtype_of(from->type), .rank = rank};
    const int64_t size = to.dtype == MOE_U8 ? 1 : (int64_t)ggml_type_size(from->type);
    for (int i = 0; i < rank; i++) {
        to.shape[rank - 1 - i] = from->ne[i];
        to.stride[rank - 1 - i] = (int64_t)from->nb[i] / size;
    }
    if (to.dtype == MOE_U8) {
        to.shape[rank - 1] = (int64_t)ggml_row_size(from->type, from->ne[0]);
        to.stride[rank - 1] = 1;
    }
    return to;
}

/* A stack of experts' weights. */
static inline moe_projection projection_of(const struct ggml_tensor *weight)
{
    return (moe_projection){.size = sizeof(moe_projection),
                            .weight = tensor_of(weight, 3),
                            .format = format_of(weight->type)};
}

#endif
