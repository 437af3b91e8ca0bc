/* Single elements of tensors that lie in host memory. */
#ifndef MOE_CORE_HOST_ELEMENT_H
#define MOE_CORE_HOST_ELEMENT_H

#include "core/runtime/tensor.h"

#include <moe/driver.h>
#include <string.h>

static inline int64_t host_min(int64_t a, int64_t b)
{
    return a < b ? a : b;
}

static inline int64_t host_clamp(int64_t value, int64_t low, int64_t high)
{
    return value < low ? low : host_min(value, high);
}

static inline int64_t host_round_up(int64_t a, int64_t unit)
{
    return moe_divide_up(a, unit) * unit;
}

static inline uint32_t host_float_bits(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float host_bits_float(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline float host_widen_bf16(uint16_t bits)
{
    return host_bits_float((uint32_t)bits << 16);
}

static inline uint16_t host_narrow_bf16(float value)
{
    const uint32_t bits = host_float_bits(value);
    return (uint16_t)((value != value ? bits | 0x400000U : bits + 0x7fffU + (bits >> 16 & 1)) >>
                      16);
}

static inline float host_widen_f16(uint16_t bits)
{
    const uint32_t sign = (uint32_t)(bits & 0x8000U) << 16;
    const uint32_t size = bits & 0x7fffU;
    const uint32_t normal = (size << 13) + (size >= 0x7c00U ? 0x70000000U : 0x38000000U);
    return host_bits_float(sign |
                           (size < 0x400U ? host_float_bits((float)size * 0x1p-24F) : normal));
}

static inline uint16_t host_narrow_f16(float value)
{
    const uint32_t sign = host_float_bits(value) >> 16 & 0x8000U;
    const uint32_t size = host_float_bits(value) & 0x7fffffffU;
    if (size >= 0x47800000U)
        return (uint16_t)(sign | (size > 0x7f800000U ? 0x7e00U : 0x7c00U));
    if (size < 0x38800000U) /* adding one half rounds to a multiple of 2^-24 */
        return (uint16_t)(sign | (host_float_bits(host_bits_float(size) + 0.5F) & 0x7ffU));
    return (uint16_t)(sign | (size - 0x38000000U + 0xfffU + (size >> 13 & 1)) >> 13);
}

static inline double host_load(const void *at, moe_dtype dtype)
{
    switch (dtype) {
    case MOE_F32:
        return *(const float *)at;
    case MOE_F64:
        return *(const double *)at;
    case MOE_F16:
        return host_widen_f16(*(const uint16_t *)at);
    default:
        return host_widen_bf16(*(const uint16_t *)at);
    }
}

static inline void host_store(void *at, moe_dtype dtype, double value)
{
    switch (dtype) {
    case MOE_F32:
        *(float *)at = (float)value;
        break;
    case MOE_F64:
        *(double *)at = value;
        break;
    case MOE_F16:
        *(uint16_t *)at = host_narrow_f16((float)value);
        break;
    case MOE_BF16:
        *(uint16_t *)at = host_narrow_bf16((float)value);
        break;
    case MOE_I32:
        *(int32_t *)at = (int32_t)value;
        break;
    default:
        *(int64_t *)at = (int64_t)value;
    }
}

static inline void *host_data(const moe_tensor *tensor)
{
    return (char *)tensor->memory + tensor->offset;
}

/* The address of element [i,j,l]. Indices past the tensor's rank are zero. */
static inline char *host_at3(const moe_tensor *tensor, int64_t i, int64_t j, int64_t l)
{
    const int64_t index = i * tensor->stride[0] + j * tensor->stride[1] + l * tensor->stride[2];
    return (char *)host_data(tensor) + index * moe_dtype_bytes(tensor->dtype);
}

static inline char *host_at(const moe_tensor *tensor, int64_t i, int64_t j)
{
    return host_at3(tensor, i, j, 0);
}

static inline double host_get(const moe_tensor *tensor, int64_t i, int64_t j)
{
    return host_load(host_at(tensor, i, j), tensor->dtype);
}

static inline void host_set(const moe_tensor *tensor, int64_t i, int64_t j, double value)
{
    host_store(host_at(tensor, i, j), tensor->dtype, value);
}

static inline int64_t host_get_integer(const moe_tensor *tensor, int64_t i, int64_t j)
{
    const void *at = host_at(tensor, i, j);
    return tensor->dtype == MOE_I64 ? *(const int64_t *)at : *(const int32_t *)at;
}

/* Element [i,j] of ids or an index if it lies in [0,limit), and else -1. */
static inline int64_t host_get_index(const moe_tensor *tensor, int64_t i, int64_t j, int64_t limit)
{
    const int64_t index = host_get_integer(tensor, i, j);
    return index >= 0 && index < limit ? index : -1;
}

/* A slot's entry in an optional [T,k] tensor of weights, which default to one. */
static inline double host_slot_weight(const moe_tensor *weights, int64_t slot)
{
    return weights->dtype ? host_get(weights, slot / weights->shape[1], slot % weights->shape[1])
                          : 1;
}

static inline void host_set_slot(const moe_tensor *tensor, int64_t slot, double value)
{
    host_set(tensor, slot / tensor->shape[1], slot % tensor->shape[1], value);
}

static inline int64_t host_live_tokens(const moe_tensor *live_tokens, int64_t tokens)
{
    return live_tokens->dtype ? host_clamp(*(const int32_t *)host_data(live_tokens), 0, tokens)
                              : tokens;
}

#endif
