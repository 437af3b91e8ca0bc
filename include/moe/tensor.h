/* Views of device memory. Part of moe.h. */
#ifndef MOE_TENSOR_H
#define MOE_TENSOR_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef int32_t moe_dtype;
enum {
    MOE_F32 = 1,
    MOE_F64 = 2,
    MOE_F16 = 3,
    MOE_BF16 = 4,
    MOE_I32 = 5,
    MOE_I64 = 6,
    /* For quantised weights: see moe_projection. */
    MOE_E2M1 = 7, /* two to a byte, the first in the low bits; shapes and strides count elements */
    MOE_E4M3 = 8, /* e4m3fn: no infinities, and 0x7f and 0xff are NaN */
    MOE_E8M0 = 9, /* 2^(byte - 127), and 0xff is NaN */
    MOE_U8 = 10   /* bytes, whose meaning the format gives */
};

#define MOE_MAX_RANK 4

/* A view of device memory. Dtype 0 means absent; an empty tensor may have a null handle.
 * Activations and logits need a unit inner stride, and the plan's arrays must be dense. Weights,
 * biases, ids and routing weights take any strides. No stride may be negative. */
typedef struct moe_tensor {
    void *memory;   /* a pointer, or a cl_mem under OpenCL */
    int64_t offset; /* of the first element, in bytes */
    moe_dtype dtype;
    int32_t rank;
    int64_t shape[MOE_MAX_RANK];
    int64_t stride[MOE_MAX_RANK]; /* in elements */
} moe_tensor;

static inline moe_tensor moe_tensor_1d(void *memory, moe_dtype dtype, int64_t a)
{
    const moe_tensor tensor = {memory, 0, dtype, 1, {a, 0, 0, 0}, {1, 0, 0, 0}};
    return tensor;
}

static inline moe_tensor moe_tensor_2d(void *memory, moe_dtype dtype, int64_t a, int64_t b)
{
    const moe_tensor tensor = {memory, 0, dtype, 2, {a, b, 0, 0}, {b, 1, 0, 0}};
    return tensor;
}

static inline moe_tensor moe_tensor_3d(void *memory, moe_dtype dtype, int64_t a, int64_t b,
                                       int64_t c)
{
    const moe_tensor tensor = {memory, 0, dtype, 3, {a, b, c, 0}, {b * c, c, 1, 0}};
    return tensor;
}

/* The same memory with its last two dimensions exchanged: how [E,in,out] weights are passed. */
static inline moe_tensor moe_tensor_transpose(moe_tensor tensor)
{
    moe_tensor result = tensor;
    if (tensor.rank >= 2 && tensor.rank <= MOE_MAX_RANK) {
        const int last = tensor.rank - 1;
        result.shape[last] = tensor.shape[last - 1];
        result.shape[last - 1] = tensor.shape[last];
        result.stride[last] = tensor.stride[last - 1];
        result.stride[last - 1] = tensor.stride[last];
    }
    return result;
}

#define MOE_BUFFER_ALIGNMENT 256

/* Untyped device memory, aligned to MOE_BUFFER_ALIGNMENT. It needs no zeroing. Zero bytes means
 * absent. */
typedef struct moe_buffer {
    void *memory;
    int64_t offset;
    int64_t bytes;
} moe_buffer;

#ifdef __cplusplus
}
#endif
#endif
