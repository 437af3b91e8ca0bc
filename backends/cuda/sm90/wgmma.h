/* The warpgroup matrix instruction.
 *
 * Of a 64xN result, lane l of warp w holds, for each block i of eight columns, sums[4i] and
 * sums[4i+1] in row 16w + l/4 at columns 8i + 2(l%4) and the next, and sums[4i+2] and sums[4i+3]
 * eight rows further down. */
#ifndef MOE_SM90_WGMMA_H
#define MOE_SM90_WGMMA_H

#include "backends/cuda/sm90/swizzle.h"

namespace moe::sm90
{

__device__ inline void begin_products()
{
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ inline void commit_products()
{
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int still_running>
__device__ inline void wait_for_products()
{
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(still_running) : "memory");
}

/* Stops the compiler from moving a use of the sums across a wait. */
template <int count>
__device__ inline void pin(float (&sums)[count])
{
#pragma unroll
    for (int i = 0; i < count; i++)
        asm volatile("" : "+f"(sums[i])::"memory");
}

/* Inline assembly has no arrays, so each register is spelled out. */
#define MOE_FIRST_32                                                                               \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, "        \
    "%19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define MOE_FIRST_64                                                                               \
    MOE_FIRST_32                                                                                   \
    ", %32, %33, %34, %35, "                                                                       \
    "%36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, "        \
    "%53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define MOE_SECOND_64                                                                              \
    "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, "        \
    "%81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, "        \
    "%98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, "     \
    "%113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define MOE_SUMS_4(i) "+f"(sums[i]), "+f"(sums[(i) + 1]), "+f"(sums[(i) + 2]), "+f"(sums[(i) + 3])
#define MOE_SUMS_16(i) MOE_SUMS_4(i), MOE_SUMS_4((i) + 4), MOE_SUMS_4((i) + 8), MOE_SUMS_4((i) + 12)
#define MOE_SUMS_64(i)                                                                             \
    MOE_SUMS_16(i), MOE_SUMS_16((i) + 16), MOE_SUMS_16((i) + 32), MOE_SUMS_16((i) + 48)
#define MOE_PRODUCT_INPUTS                                                                         \
    "l"(a), "l"(b), "r"(int(adds)), "n"(int(a_transposed)), "n"(int(b_transposed))
#define MOE_PRODUCT_128(types)                                                                     \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %66, 0;\n"                                        \
                 "wgmma.mma_async.sync.aligned.m64n128k16.f32." types " {" MOE_FIRST_64            \
                 "}, %64, %65, p, 1, 1, %67, %68; }"                                               \
                 : MOE_SUMS_64(0)                                                                  \
                 : MOE_PRODUCT_INPUTS)
#define MOE_PRODUCT_256(types)                                                                     \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %130, 0;\n"                                       \
                 "wgmma.mma_async.sync.aligned.m64n256k16.f32." types " {" MOE_FIRST_64            \
                 ", " MOE_SECOND_64 "}, %128, %129, p, 1, 1, %131, %132; }"                        \
                 : MOE_SUMS_64(0), MOE_SUMS_64(64)                                                 \
                 : MOE_PRODUCT_INPUTS)
#define MOE_REGISTER_INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(adds))
#define MOE_FROM_REGISTERS_64(types)                                                               \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %37, 0;\n"                                        \
                 "wgmma.mma_async.sync.aligned.m64n64k16.f32." types " {" MOE_FIRST_32             \
                 "}, {%32, %33, %34, %35}, %36, p, 1, 1, 0; }"                                     \
                 : MOE_SUMS_16(0), MOE_SUMS_16(16)                                                 \
                 : MOE_REGISTER_INPUTS)
#define MOE_FROM_REGISTERS_128(types)                                                              \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %69, 0;\n"                                        \
                 "wgmma.mma_async.sync.aligned.m64n128k16.f32." types " {" MOE_FIRST_64            \
                 "}, {%64, %65, %66, %67}, %68, p, 1, 1, 0; }"                                     \
                 : MOE_SUMS_64(0)                                                                  \
                 : MOE_REGISTER_INPUTS)

/* Starts sums = a * b, or += if it `adds`, over 64 rows, 128 or 256 columns, and a depth of 16. */
template <typename T, int columns, bool a_transposed, bool b_transposed>
__device__ inline void start_product(float *sums, uint64_t a, uint64_t b, bool adds)
{
    if constexpr (columns == 256 && is_same<T, bf16>)
        MOE_PRODUCT_256("bf16.bf16");
    else if constexpr (columns == 256)
        MOE_PRODUCT_256("f16.f16");
    else if constexpr (is_same<T, bf16>)
        MOE_PRODUCT_128("bf16.bf16");
    else
        MOE_PRODUCT_128("f16.f16");
}

/* The same for E4M3 codes, over 128 columns and a depth of 32. Its sums keep only about 14 bits. */
__device__ inline void start_fp8_product(float *sums, uint64_t a, uint64_t b, bool adds)
{
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %66, 0;\n"
                 "wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 {" MOE_FIRST_64
                 "}, %64, %65, p, 1, 1; }"
                 : MOE_SUMS_64(0)
                 : "l"(a), "l"(b), "r"(int(adds)));
}

/* start_product over 64 or 128 columns, with A laid out in registers as two blocks of sums would
 * be. They must not change until the product is done. */
template <typename T, int columns>
__device__ inline void start_product_from_registers(float *sums, const uint32_t (&a)[4], uint64_t b,
                                                    bool adds)
{
    if constexpr (columns == 128 && is_same<T, bf16>)
        MOE_FROM_REGISTERS_128("bf16.bf16");
    else if constexpr (columns == 128)
        MOE_FROM_REGISTERS_128("f16.f16");
    else if constexpr (is_same<T, bf16>)
        MOE_FROM_REGISTERS_64("bf16.bf16");
    else
        MOE_FROM_REGISTERS_64("f16.f16");
}

} // namespace moe::sm90
#endif
