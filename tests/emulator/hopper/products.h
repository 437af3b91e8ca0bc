/* wgmma, from the PTX manual. A product reads shared memory and writes its sums only when it is
 * waited for, so that a stage which is released too early shows. */
#ifndef MOE_EMULATOR_HOPPER_PRODUCTS_H
#define MOE_EMULATOR_HOPPER_PRODUCTS_H

#include <moe/moe.h>

namespace moe::emulator
{

struct Operand {
    uint64_t descriptor;
    bool is_transposed;
};

struct Product {
    moe_dtype dtype; /* 16-bit, or MOE_E4M3 */
    int columns;
    Operand a, b;
    bool adds;
};

/* If `a_words` is given, the lane has A in those registers. */
void start_product(const Product &product, float *sums, const uint32_t *a_words = nullptr);
void commit_products();
void wait_for_products(int still_running);

} // namespace moe::emulator
#endif
