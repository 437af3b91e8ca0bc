/* Spans: runs of elements, widened to moe_real on the way in and narrowed on the way out. */
#ifndef MOE_CPU_KERNELS_SPAN_H
#define MOE_CPU_KERNELS_SPAN_H

#include "backends/cpu/cpu.h"

#ifdef __has_feature
#define HAS_FEATURE(feature) __has_feature(feature)
#else
#define HAS_FEATURE(feature) 0
#endif

/* The copies that these make are only for speed, and take minutes to compile under a sanitizer. */
#if defined(__OPTIMIZE__) && !defined(__SANITIZE_ADDRESS__) && !HAS_FEATURE(address_sanitizer)
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#else
#define INLINE static inline __attribute__((unused))
#define UNROLL
#endif

enum {
    REAL = sizeof(moe_real) == sizeof(double) ? MOE_F64 : MOE_F32,
    SPAN = 512, /* the elements that a kernel holds on its stack at a time */
    CACHE_LINE = 64
};

INLINE vec vec_splat(moe_real value)
{
    return value - (vec){0};
}

/* `dtype` is the real type or 16-bit. */
INLINE vec vec_load_as(const void *from, int64_t index, moe_dtype dtype)
{
    if (dtype == MOE_BF16)
        return vec_load_bf16((const uint16_t *)from + index);
    if (dtype == MOE_F16)
        return vec_load_f16((const uint16_t *)from + index);
    vec result;
    memcpy(&result, (const moe_real *)from + index, sizeof result);
    return result;
}

INLINE vec vec_load(const moe_real *from)
{
    return vec_load_as(from, 0, REAL);
}

INLINE void vec_store(moe_real *to, vec value)
{
    memcpy(to, &value, sizeof value);
}

INLINE moe_real vec_sum(vec value)
{
    moe_real lanes[LANES];
    vec_store(lanes, value);
    UNROLL
    for (int width = LANES / 2; width > 0; width /= 2)
        for (int i = 0; i < width; i++)
            lanes[i] += lanes[i + width];
    return lanes[0];
}

/* How many leading elements can move as whole vectors. */
INLINE int64_t whole_vectors(moe_dtype dtype, int64_t stride, int64_t count)
{
    return stride == 1 && (dtype == REAL || moe_dtype_bytes(dtype) == 2) ? count - count % LANES
                                                                         : 0;
}

static void widen(moe_real *to, const char *from, moe_dtype dtype, int64_t stride, int64_t count)
{
    const int64_t whole = whole_vectors(dtype, stride, count);
    for (int64_t i = 0; i < whole; i += LANES)
        vec_store(to + i, vec_load_as(from, i, dtype));
    for (int64_t i = whole; i < count; i++)
        to[i] = (moe_real)host_load(from + i * stride * moe_dtype_bytes(dtype), dtype);
}

static void narrow(char *to, moe_dtype dtype, int64_t stride, const moe_real *from, int64_t count)
{
    const int64_t whole = whole_vectors(dtype, stride, count);
    for (int64_t i = 0; i < whole; i += LANES)
        if (dtype == MOE_BF16)
            vec_store_bf16((uint16_t *)to + i, vec_load(from + i));
        else if (dtype == MOE_F16)
            vec_store_f16((uint16_t *)to + i, vec_load(from + i));
        else
            vec_store((moe_real *)to + i, vec_load(from + i));
    for (int64_t i = whole; i < count; i++)
        host_store(to + i * stride * moe_dtype_bytes(dtype), dtype, from[i]);
}

/* sum += weight * from. */
static void widen_add(moe_real *sum, moe_real weight, const char *from, moe_dtype dtype,
                      int64_t stride, int64_t count)
{
    const int64_t whole = whole_vectors(dtype, stride, count);
    for (int64_t i = 0; i < whole; i += LANES)
        vec_store(sum + i,
                  vec_fma(vec_splat(weight), vec_load_as(from, i, dtype), vec_load(sum + i)));
    for (int64_t i = whole; i < count; i++)
        sum[i] = real_fma(
            weight, (moe_real)host_load(from + i * stride * moe_dtype_bytes(dtype), dtype), sum[i]);
}

/* The next three move `count` elements of a rank 2 tensor, from [line,first] on. */
static inline void span_load(moe_real *to, const moe_tensor *from, int64_t line, int64_t first,
                             int64_t count)
{
    widen(to, host_at(from, line, first), from->dtype, from->stride[1], count);
}

static inline void span_add(moe_real *sum, moe_real weight, const moe_tensor *from, int64_t line,
                            int64_t first, int64_t count)
{
    widen_add(sum, weight, host_at(from, line, first), from->dtype, from->stride[1], count);
}

static inline void span_store(const moe_tensor *to, int64_t line, int64_t first,
                              const moe_real *from, int64_t count)
{
    narrow(host_at(to, line, first), to->dtype, to->stride[1], from, count);
}

static inline void span_zero(moe_real *span, int64_t count)
{
    memset(span, 0, (size_t)count * sizeof *span);
}

static inline void span_scale(moe_real *span, moe_real factor, int64_t count)
{
    for (int64_t i = 0; i < count; i++)
        span[i] *= factor;
}

static inline moe_real span_dot(const moe_real *a, const moe_real *b, int64_t count)
{
    vec sums = {0};
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES)
        sums = vec_fma(vec_load(a + i), vec_load(b + i), sums);
    moe_real sum = vec_sum(sums);
    for (; i < count; i++)
        sum = real_fma(a[i], b[i], sum);
    return sum;
}

/* The dot product of two whole lines of rank 2 tensors. */
static inline moe_real line_dot(const moe_tensor *a, int64_t a_line, const moe_tensor *b,
                                int64_t b_line)
{
    moe_real sum = 0;
    for (int64_t first = 0; first < a->shape[1]; first += SPAN) {
        const int64_t count = host_min(SPAN, a->shape[1] - first);
        moe_real left[SPAN];
        moe_real right[SPAN];
        span_load(left, a, a_line, first, count);
        span_load(right, b, b_line, first, count);
        sum += span_dot(left, right, count);
    }
    return sum;
}

#endif
