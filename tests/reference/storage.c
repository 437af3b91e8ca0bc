/* The oracle's memory, and reading and writing tensors of every type. */
#include "reference.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct allocation {
    struct allocation *previous;
    max_align_t data[];
} allocation;

static allocation *newest;
static int64_t allocations;

void *ref_allocate(int64_t bytes)
{
    allocation *fresh = calloc(1, sizeof(allocation) + (size_t)bytes);
    if (!fresh) {
        fprintf(stderr, "out of host memory for %lld bytes\n", (long long)bytes);
        exit(EXIT_FAILURE);
    }
    fresh->previous = newest;
    newest = fresh;
    allocations++;
    return fresh->data;
}

int64_t ref_mark(void)
{
    return allocations;
}

void ref_release(int64_t mark)
{
    for (; allocations > mark; allocations--) {
        allocation *previous = newest->previous;
        free(newest);
        newest = previous;
    }
}

int64_t ref_element_bytes(moe_dtype dtype)
{
    if (dtype == MOE_E4M3 || dtype == MOE_E8M0 || dtype == MOE_U8)
        return 1;
    return dtype == MOE_F64 || dtype == MOE_I64 ? 8 : dtype == MOE_F16 || dtype == MOE_BF16 ? 2 : 4;
}

typedef union bits32 {
    uint32_t bits;
    float value;
} bits32;

typedef union bits64 {
    uint64_t bits;
    double value;
} bits64;

/* Adding a number whose last place is the narrow type's makes the hardware round to nearest even.
 */
static double round_to_precision(double value, int fraction_bits, int min_exponent, double largest)
{
    if (!(fabs(value) < 2 * largest))
        return value * INFINITY;
    const int exponent = (int)((bits64){.value = value}.bits >> 52 & 0x7ff) - 1023;
    const int last_place = (exponent < min_exponent ? min_exponent : exponent) - fraction_bits;
    const double shift = 1.5 * (bits64){.bits = (uint64_t)(last_place + 52 + 1023) << 52}.value;
    const double rounded = copysign((value + shift) - shift, value);
    return fabs(rounded) > largest ? value * INFINITY : rounded;
}

double ref_round(moe_dtype dtype, double value)
{
    if (dtype == MOE_F16)
        return round_to_precision(value, 10, -14, 65504);
    if (dtype == MOE_BF16)
        return round_to_precision(value, 7, -126, 0x1.fep127);
    if (dtype == MOE_E4M3)
        return round_to_precision(value, 3, -6, 448);
    return dtype == MOE_F32 ? (float)value : value;
}

static double decode_half(uint16_t half)
{
    const int exponent = half >> 10 & 31;
    const int fraction = half & 1023;
    const double size = exponent == 31  ? (fraction ? NAN : INFINITY)
                        : exponent == 0 ? fraction * 0x1p-24
                                        : (1024 + fraction) * 0x1p-25 * (1 << exponent);
    return half >> 15 ? -size : size;
}

static uint16_t encode_half(double rounded)
{
    const double size = fabs(rounded);
    const uint32_t bits = isnan(size)      ? 0x7e00
                          : isinf(size)    ? 0x7c00
                          : size < 0x1p-14 ? (uint32_t)(size * 0x1p24)
                                           : (bits32){.value = (float)(size * 0x1p-112)}.bits >> 13;
    return (uint16_t)(signbit(rounded) ? bits | 0x8000 : bits);
}

double ref_get(const moe_tensor *tensor, int64_t element)
{
    const void *data = (const char *)tensor->memory + tensor->offset;
    switch (tensor->dtype) {
    case MOE_F64:
        return ((const double *)data)[element];
    case MOE_F32:
        return ((const float *)data)[element];
    case MOE_F16:
        return decode_half(((const uint16_t *)data)[element]);
    case MOE_BF16:
        return (bits32){.bits = (uint32_t)((const uint16_t *)data)[element] << 16}.value;
    case MOE_I32:
        return ((const int32_t *)data)[element];
    default:
        return (double)((const int64_t *)data)[element];
    }
}

void ref_set(const moe_tensor *tensor, int64_t element, double value)
{
    void *data = (char *)tensor->memory + tensor->offset;
    const double rounded = ref_round(tensor->dtype, value);
    switch (tensor->dtype) {
    case MOE_F64:
        ((double *)data)[element] = rounded;
        break;
    case MOE_F32:
        ((float *)data)[element] = (float)rounded;
        break;
    case MOE_F16:
        ((uint16_t *)data)[element] = encode_half(rounded);
        break;
    case MOE_BF16:
        ((uint16_t *)data)[element] = (uint16_t)((bits32){.value = (float)rounded}.bits >> 16);
        break;
    case MOE_I32:
        ((int32_t *)data)[element] = (int32_t)rounded;
        break;
    default:
        ((int64_t *)data)[element] = (int64_t)rounded;
    }
}

moe_tensor ref_slice(moe_tensor tensor, int dimension, int64_t start, int64_t count, int64_t step)
{
    if (!tensor.dtype)
        return tensor;
    tensor.offset += start * tensor.stride[dimension] * ref_element_bytes(tensor.dtype);
    tensor.shape[dimension] = count;
    tensor.stride[dimension] *= step;
    return tensor;
}

moe_tensor ref_stack(moe_tensor tensor)
{
    if (!tensor.dtype)
        return tensor;
    for (int d = tensor.rank++; d > 0; d--) {
        tensor.shape[d] = tensor.shape[d - 1];
        tensor.stride[d] = tensor.stride[d - 1];
    }
    tensor.shape[0] = 1;
    tensor.stride[0] = 0;
    return tensor;
}

moe_tensor ref_select(moe_tensor tensor, int64_t index)
{
    if (!tensor.dtype)
        return tensor;
    tensor = ref_slice(tensor, 0, index, 1, 1);
    tensor.rank--;
    for (int d = 0; d < MOE_MAX_RANK; d++) {
        tensor.shape[d] = d < tensor.rank ? tensor.shape[d + 1] : 0;
        tensor.stride[d] = d < tensor.rank ? tensor.stride[d + 1] : 0;
    }
    return tensor;
}

moe_tensor ref_as_3d(moe_tensor tensor)
{
    while (tensor.dtype && tensor.rank < 3)
        tensor = ref_stack(tensor);
    return tensor;
}
