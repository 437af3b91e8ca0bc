/* The instructions behind hip/matrix.h. The host pass and every target see all the kernels, so
 * `in_this_pass` leaves a kernel empty where its instruction does not exist. */
#ifndef MOE_HIP_ISA_H
#define MOE_HIP_ISA_H

#include "backends/gpu/support/types.h"

namespace moe::amd
{

template <typename T, int Count>
using Vector __attribute__((ext_vector_type(Count))) = T;

#ifdef __HIP_DEVICE_COMPILE__
#define MOE_FORGET(operand) asm volatile("" : operand)
#else
#define MOE_FORGET(operand)
#endif

/* What every target has. */
struct CommonIsa {
    /* Each byte of `selector` is a number from 0 to 7, and picks a byte of the two words. */
    __device__ static uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector)
    {
        return __builtin_amdgcn_perm(high, low, selector);
    }

    /* A pair of fp16, rounded toward zero. */
    __device__ static uint32_t truncate_halves(float low, float high)
    {
        return bit_cast<uint32_t>(__builtin_amdgcn_cvt_pkrtz(low, high));
    }

    /* The aligned word that holds so many bytes. It lies in their page, so it can be read. */
    __device__ static uint32_t word_around(const char *first, int)
    {
        return *reinterpret_cast<const uint32_t *>(first - reinterpret_cast<uintptr_t>(first) % 4);
    }

    /* The same word, of which the compiler then knows nothing. It is computed by here, and what
     * follows from it is not computed sooner and held in registers. */
    __device__ static uint32_t here(uint32_t word)
    {
        MOE_FORGET("+v"(word));
        return word;
    }

    /* Likewise, for a number that the wave shares. */
    __device__ static int uniform_here(int number)
    {
        MOE_FORGET("+s"(number));
        return number;
    }

    /* Likewise for a kernel's one argument, which is read again from where the launch put it. */
    template <typename Params>
    __device__ static const Params &arguments_here(const Params &)
    {
        auto *address = __builtin_amdgcn_kernarg_segment_ptr();
        MOE_FORGET("+s"(address));
        return *(const Params *)address;
    }

    /* A wave's lanes run together, so this only keeps their accesses in order. */
    __device__ static void sync_warp()
    {
        __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
        __builtin_amdgcn_wave_barrier();
        __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
    }
};

struct MfmaIsa : CommonIsa {
#if defined(__gfx90a__) || defined(__gfx942__) || defined(__gfx950__)
    static constexpr bool in_this_pass = true;

    __device__ static constexpr bool flushes_subnormals()
    {
#ifdef __gfx90a__
        return true;
#else
        return false;
#endif
    }

    /* A depth of 4, of which each 16 lanes hold one step. */
    __device__ static void multiply_floats(float *sums, float a, float b)
    {
        Vector<float, 4> d;
        __builtin_memcpy(&d, sums, sizeof d);
        d = __builtin_amdgcn_mfma_f32_16x16x4f32(a, b, d, 0, 0, 0);
        __builtin_memcpy(sums, &d, sizeof d);
    }

    template <typename T, typename Fragment>
    __device__ static void multiply(float *sums, const Fragment &a, const Fragment &b)
    {
        using Halves = Vector<_Float16, 4>;
        using Shorts = Vector<short, 4>;
        Vector<float, 4> d;
        __builtin_memcpy(&d, sums, sizeof d);
        if constexpr (is_same<T, f16>)
            d = __builtin_amdgcn_mfma_f32_16x16x16f16(bit_cast<Halves>(a), bit_cast<Halves>(b), d,
                                                      0, 0, 0);
        else
            d = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(bit_cast<Shorts>(a), bit_cast<Shorts>(b),
                                                          d, 0, 0, 0);
        __builtin_memcpy(sums, &d, sizeof d);
    }
#else
    static constexpr bool in_this_pass = false;
#endif
};

/* By target and not by family, as other members of gfx11 and gfx12 have other instructions. */
#if defined(__gfx1100__) || defined(__gfx1101__) || defined(__gfx1102__) ||                        \
    defined(__gfx1103__) || defined(__gfx1150__) || defined(__gfx1151__) ||                        \
    defined(__gfx1152__) || defined(__gfx1153__) || defined(__gfx11_generic__)
#define MOE_WMMA(type) __builtin_amdgcn_wmma_f32_16x16x16_##type##_w32
#define MOE_WMMA_RUN 16
#elif defined(__gfx1200__) || defined(__gfx1201__) || defined(__gfx12_generic__)
#define MOE_WMMA(type) __builtin_amdgcn_wmma_f32_16x16x16_##type##_w32_gfx12
#define MOE_WMMA_RUN 8
#endif

/* One type for both generations, as a kernel must have the same name in every pass. */
struct WmmaIsa : CommonIsa {
#ifdef MOE_WMMA
    static constexpr bool in_this_pass = true;
    static constexpr int run = MOE_WMMA_RUN;

    /* The pack of the lane that is 16 away. */
    template <typename T>
    __device__ static Pack<T> from_other_half(Pack<T> pack)
    {
#pragma unroll
        for (uint32_t &word : pack.words)
            word = __builtin_amdgcn_permlanex16(word, word, 0x76543210, 0xfedcba98, false, false);
        return pack;
    }

    template <typename T, typename Fragment>
    __device__ static void multiply(float *sums, const Fragment &a, const Fragment &b)
    {
        using Halves = Vector<_Float16, run>;
        using Shorts = Vector<short, run>;
        Vector<float, 8> d;
        __builtin_memcpy(&d, sums, sizeof d);
        if constexpr (is_same<T, f16>)
            d = MOE_WMMA(f16)(bit_cast<Halves>(a), bit_cast<Halves>(b), d);
        else
            d = MOE_WMMA(bf16)(bit_cast<Shorts>(a), bit_cast<Shorts>(b), d);
        __builtin_memcpy(sums, &d, sizeof d);
    }
#else
    static constexpr bool in_this_pass = false;
    static constexpr int run = 16;
#endif
};

} // namespace moe::amd
#endif
