/* Facts about tensors, and views of them. Nothing here touches their memory. */
#ifndef MOE_CORE_RUNTIME_TENSOR_H
#define MOE_CORE_RUNTIME_TENSOR_H

#include <moe/moe.h>

#include <stdbool.h>

#define MOE_ABSENT ((moe_tensor){0})

static inline bool moe_present(const moe_tensor *tensor)
{
    return tensor->dtype != 0;
}

/* Whether a weight of this type is a quantised one. */
static inline bool moe_is_codes(moe_dtype dtype)
{
    return dtype == MOE_E2M1 || dtype == MOE_E4M3 || dtype == MOE_U8;
}

static inline bool moe_is_quantised(const moe_tensor *weight)
{
    return moe_is_codes(weight->dtype);
}

static inline int64_t moe_divide_up(int64_t a, int64_t b)
{
    return (a + b - 1) / b;
}

/* For MOE_E2M1, of a pair of elements. */
static inline int64_t moe_dtype_bytes(moe_dtype dtype)
{
    if (dtype >= MOE_E2M1)
        return 1;
    return dtype == MOE_F64 || dtype == MOE_I64 ? 8 : dtype == MOE_F16 || dtype == MOE_BF16 ? 2 : 4;
}

/* The type in which sums of `dtype` are made. */
static inline moe_dtype moe_real_dtype(moe_dtype dtype)
{
    return dtype == MOE_F64 ? MOE_F64 : MOE_F32;
}

static inline int64_t moe_elements(const moe_tensor *tensor)
{
    int64_t count = moe_present(tensor);
    for (int i = 0; i < tensor->rank; i++)
        count *= tensor->shape[i];
    return count;
}

/* Keeps every byte offset, and sums of a few, inside 64 bits. */
#define MOE_MOST_ELEMENTS (INT64_C(1) << 52)

static inline bool moe_is_too_large(const moe_tensor *tensor)
{
    int64_t elements = 1;
    for (int i = 0; i < tensor->rank; i++) {
        const int64_t length = tensor->shape[i] > 0 ? tensor->shape[i] : 1;
        const int64_t most = MOE_MOST_ELEMENTS / length;
        if (length > INT32_MAX || elements > most || (length > 1 && tensor->stride[i] > most))
            return true;
        elements *= length;
    }
    return false;
}

/* The same memory in elements that are whole bytes: 4-bit ones, of unit inner stride, pair up. */
static inline moe_tensor moe_whole_bytes(moe_tensor tensor)
{
    if (tensor.dtype == MOE_E2M1) {
        tensor.dtype = MOE_U8;
        tensor.shape[tensor.rank - 1] /= 2;
        for (int i = 0; i < tensor.rank - 1; i++)
            tensor.stride[i] /= 2;
    }
    return tensor;
}

/* The bytes from the first element to the end of the last. */
static inline int64_t moe_span_bytes(const moe_tensor *tensor)
{
    int64_t last = 0;
    for (int i = 0; i < tensor->rank; i++)
        last += (tensor->shape[i] - 1) * tensor->stride[i];
    if (tensor->dtype == MOE_E2M1)
        last /= 2;
    return moe_elements(tensor) ? (last + 1) * moe_dtype_bytes(tensor->dtype) : 0;
}

/* Entries `first` to `first + count` of one dimension. Absent stays absent, here and below. */
static inline moe_tensor moe_narrow(moe_tensor tensor, int dimension, int64_t first, int64_t count)
{
    if (moe_present(&tensor)) {
        const int64_t bytes = first * tensor.stride[dimension] * moe_dtype_bytes(tensor.dtype);
        tensor.offset += tensor.dtype == MOE_E2M1 ? bytes / 2 : bytes;
        tensor.shape[dimension] = count;
    }
    return tensor;
}

static inline moe_tensor moe_slice(moe_tensor tensor, int64_t first, int64_t count)
{
    return moe_narrow(tensor, 0, first, count);
}

static inline moe_tensor moe_columns(moe_tensor matrix, int64_t first, int64_t count)
{
    return moe_narrow(matrix, 1, first, count);
}

/* The same elements under a new leading dimension of one. */
static inline moe_tensor moe_unsqueeze(moe_tensor tensor)
{
    if (moe_present(&tensor)) {
        for (int i = tensor.rank++; i > 0; i--) {
            tensor.shape[i] = tensor.shape[i - 1];
            tensor.stride[i] = tensor.stride[i - 1];
        }
        tensor.shape[0] = 1;
        tensor.stride[0] = 0;
    }
    return tensor;
}

/* A dense tensor as a list. */
static inline moe_tensor moe_flatten(moe_tensor tensor)
{
    moe_tensor list = moe_tensor_1d(tensor.memory, tensor.dtype, moe_elements(&tensor));
    list.offset = tensor.offset;
    return moe_present(&tensor) ? list : MOE_ABSENT;
}

/* A dense tensor as a matrix. */
static inline moe_tensor moe_reshape(moe_tensor tensor, int64_t rows, int64_t columns)
{
    moe_tensor matrix = moe_tensor_2d(tensor.memory, tensor.dtype, rows, columns);
    matrix.offset = tensor.offset;
    return matrix;
}

#endif
