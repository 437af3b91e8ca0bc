/* The storage types, their conversions, and packs of them that move in one access. */
#ifndef MOE_GPU_SUPPORT_TYPES_H
#define MOE_GPU_SUPPORT_TYPES_H

#include "port.h"

namespace moe
{

struct f16 {
    uint16_t bits;
};

struct bf16 {
    uint16_t bits;
};

template <typename A, typename B>
constexpr bool is_same = false;
template <typename A>
constexpr bool is_same<A, A> = true; /* NOLINT(misc-definitions-in-headers): it is a template */

template <typename T>
struct RealOf {
    using type = float;
};
template <>
struct RealOf<double> {
    using type = double;
};

/* The type that arithmetic on T is done in. */
template <typename T>
using Real = typename RealOf<T>::type;

template <typename T>
__host__ __device__ constexpr T lesser(T a, T b)
{
    return b < a ? b : a;
}

template <typename T>
__host__ __device__ constexpr T greater(T a, T b)
{
    return a < b ? b : a;
}

template <typename T>
__host__ __device__ constexpr T clamp(T value, T low, T high)
{
    return lesser(greater(value, low), high);
}

template <typename T, typename U>
__host__ __device__ constexpr T ceil_div(T a, U b)
{
    return T(a / b + (a % b != 0));
}

template <typename To, typename From>
__device__ inline To bit_cast(const From &from)
{
    static_assert(sizeof(To) == sizeof(From));
    To to;
    __builtin_memcpy(&to, &from, sizeof to);
    return to;
}

template <typename T>
__device__ inline Real<T> widen(T value)
{
    if constexpr (is_same<T, f16>)
        return port::half_to_float(value.bits);
    else if constexpr (is_same<T, bf16>)
        return bit_cast<float>(uint32_t(value.bits) << 16);
    else
        return value;
}

/* Two 16-bit values in a word, the first in its low half. */
template <typename T>
__device__ inline uint32_t narrow_pair(float low, float high)
{
    if constexpr (is_same<T, f16>) {
        return port::pack_halves(low, high);
    } else {
#ifdef MOE_PORT_HAS_PACK_BFLOATS
        return port::pack_bfloats(low, high);
#else
        const auto round = [](float value) {
            const uint32_t bits = bit_cast<uint32_t>(value);
            return value != value ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
        };
        return round(low) | round(high) << 16;
#endif
    }
}

template <typename T>
__device__ inline float widen_low(uint32_t pair)
{
    return widen(T{uint16_t(pair)});
}

template <typename T>
__device__ inline float widen_high(uint32_t pair)
{
    if constexpr (is_same<T, bf16>)
        return bit_cast<float>(pair & 0xffff0000u);
    else
        return widen(T{uint16_t(pair >> 16)});
}

template <typename T, typename R>
__device__ inline T narrow(R value)
{
    if constexpr (sizeof(T) == 2)
        return T{uint16_t(narrow_pair<T>(float(value), 0))};
    else
        return T(value);
}

/* The value as it will be read back once it is stored as T. */
template <typename T>
__device__ inline Real<T> round_to(Real<T> value)
{
    return widen(narrow<T>(value));
}

/* Sixteen bytes of T. Words, not elements, so that 16-bit values stay two to a register. */
template <typename T>
struct alignas(16) Pack {
    static constexpr int size = 16 / sizeof(T);
    uint32_t words[4];

    __device__ Real<T> operator[](int i) const
    {
        if constexpr (sizeof(T) == 2)
            return i % 2 ? widen_high<T>(words[i / 2]) : widen_low<T>(words[i / 2]);
        else if constexpr (sizeof(T) == 4)
            return bit_cast<T>(words[i]);
        else
            return bit_cast<T>(words[2 * i] | uint64_t(words[2 * i + 1]) << 32);
    }

    /* Rounds `size` values. */
    __device__ static Pack of(const Real<T> *values)
    {
        Pack pack;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            if constexpr (sizeof(T) == 2)
                pack.words[i] = narrow_pair<T>(values[2 * i], values[2 * i + 1]);
            else if constexpr (sizeof(T) == 4)
                pack.words[i] = bit_cast<uint32_t>(values[i]);
            else
                pack.words[i] = uint32_t(bit_cast<uint64_t>(values[i / 2]) >> (i % 2 * 32));
        }
        return pack;
    }
};

/* For MOE_E2M1, of a pair of elements. */
inline int size_of(moe_dtype dtype)
{
    if (dtype >= MOE_E2M1)
        return 1;
    return dtype == MOE_F64 || dtype == MOE_I64 ? 8 : dtype == MOE_F16 || dtype == MOE_BF16 ? 2 : 4;
}

inline moe_dtype real_of(moe_dtype dtype)
{
    return dtype == MOE_F64 ? MOE_F64 : MOE_F32;
}

/* Each of these calls `body` with a value of the type that `dtype` names. */
template <typename Body>
auto with_16_bit_type(moe_dtype dtype, Body body)
{
    return dtype == MOE_F16 ? body(f16{}) : body(bf16{});
}

template <typename Body>
auto with_real_type(moe_dtype dtype, Body body)
{
    if constexpr (port::has_f64) {
        if (dtype == MOE_F64)
            return body(double{});
    }
    return body(float{});
}

template <typename Body>
auto with_type(moe_dtype dtype, Body body)
{
    return size_of(dtype) == 2 ? with_16_bit_type(dtype, body) : with_real_type(dtype, body);
}

} // namespace moe
#endif
