/* Which kernels a cap on multiprocessors shrinks. */
#include <initializer_list>

#include "tests/cuda/pretend_driver.h"

namespace
{

template <typename Desc>
void expect_capped(Opened &device, const char *kernel, const Desc &desc)
{
    const int caps_and_blocks[][2] = {{0, 132}, {1, 2}, {117, 116}, {128, 128}, {1000, 132}};
    for (const auto &[cap, blocks] : caps_and_blocks) {
        device.launch.multiprocessors = cap;
        EXPECT(device.runs(kernel, desc) && card.last.blocks == blocks);
    }
}

} // namespace

int main()
{
    Opened hopper({90, 132});
    expect_capped(hopper, "sm90/row_gemm", product(MOE_BF16));
    expect_capped(hopper, "sm90/reduce_gemm", reduction(MOE_BF16, MOE_F32));

    /* The order of this one's sums follows from its grid. */
    for (const int cap : {0, 16}) {
        hopper.launch.multiprocessors = cap;
        EXPECT(hopper.runs("sm80/stream", product(MOE_BF16, false, 64)));
        EXPECT(card.last.blocks == 2 * 132);
    }

    if (strstr(hopper.info.tiers, "cutlass")) {
        Opened forced({90, 132}, "cutlass");
        expect_capped(forced, "cutlass/row_gemm", product(MOE_BF16));
        expect_capped(forced, "cutlass/reduce_gemm", reduction(MOE_BF16, MOE_F32));
    }
}
