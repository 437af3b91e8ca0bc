#ifndef MOE_EMULATOR_SM90_WGMMA_H
#define MOE_EMULATOR_SM90_WGMMA_H

#include "backends/cuda/sm90/swizzle.h"
#include "tests/emulator/hopper/products.h"

namespace moe::sm90
{

using emulator::commit_products;

template <typename T>
constexpr moe_dtype product_type = is_same<T, f16> ? MOE_F16 : MOE_BF16;

inline void begin_products()
{
}

template <int still_running>
void wait_for_products()
{
    emulator::wait_for_products(still_running);
}

template <int count>
void pin(float (&)[count])
{
}

template <typename T, int columns, bool a_transposed, bool b_transposed>
void start_product(float *sums, uint64_t a, uint64_t b, bool adds)
{
    emulator::start_product({product_type<T>, columns, {a, a_transposed}, {b, b_transposed}, adds},
                            sums);
}

/* Its sums keep all of fp32's bits here. */
inline void start_fp8_product(float *sums, uint64_t a, uint64_t b, bool adds)
{
    emulator::start_product({MOE_E4M3, 128, {a, false}, {b, false}, adds}, sums);
}

template <typename T, int columns>
void start_product_from_registers(float *sums, const uint32_t (&a)[4], uint64_t b, bool adds)
{
    emulator::start_product({product_type<T>, columns, {}, {b, false}, adds}, sums, a);
}

} // namespace moe::sm90
#endif
