/* Which cards get the CUTLASS tier, and how the real CUTLASS's kernels are launched. */
#include <cute/layout.hpp>

#include "backends/cuda/grouped/gemm.h"
#include "tests/cuda/pretend_driver.h"

namespace
{

constexpr Card h100 = {90, 132}, b200 = {100, 148};

void shapes_lie_as_cutlass_reads_them()
{
    const cute::Shape<int32_t, int32_t, int32_t> theirs = {3, 5, 7};
    moe::grouped::Shape ours;
    memcpy(&ours, &theirs, sizeof ours);
    EXPECT(ours.m == 3 && ours.n == 5 && ours.k == 7);
}

void only_a_b200_takes_the_tier_unasked()
{
    Opened hopper(h100);
    EXPECT(hopper.has_tiers("sm90,cutlass,sm80,portable") && card.launches == 0);
    EXPECT(hopper.runs("sm90/row_gemm", product(MOE_BF16)));
    EXPECT(Opened({120, 170}).has_tiers("sm80,portable") && card.launches == 0);
    EXPECT(Opened(b200, "sm80").has_tiers("sm80,portable") && card.launches == 0);

    Opened blackwell(b200);
    EXPECT(blackwell.has_tiers("cutlass,sm80,portable") && card.launches > 0);
    EXPECT(blackwell.runs("cutlass/row_gemm", product(MOE_BF16)));
    EXPECT(blackwell.runs("sm80/stream", product(MOE_BF16, false, 8)));

    moe_row_gemm_desc desc = product(MOE_BF16);
    desc.head.flags = MOE_BATCH_INVARIANT;
    EXPECT(blackwell.runs("sm80/row_gemm", desc));
    desc = product(MOE_BF16);
    desc.in.offset = 2;
    EXPECT(blackwell.runs("portable/row_gemm", desc));
}

void the_check_at_opening_decides()
{
    Card odd = b200;
    odd.has_pool = false;
    EXPECT(Opened(odd).has_tiers("cutlass,sm80,portable"));
    odd.gives_noise = true;
    Opened wrong(odd);
    EXPECT(wrong.has_tiers("sm80,portable") && wrong.runs("sm80/row_gemm", product(MOE_BF16)));
}

void each_form_and_generation_has_its_kernel()
{
    const void *kernels[16];
    int count = 0;
    for (const Card &pretended : {h100, b200}) {
        Opened device(pretended, "cutlass");
        const int rows_cluster = pretended.architecture == h100.architecture ? 1 : 2;
        const auto run = [&](const char *name, const auto &desc, int cluster = 2) {
            EXPECT(device.runs(name, desc) && !card.last.overlaps);
            EXPECT(card.last.blocks == card.multiprocessors && card.last.cluster == cluster);
            /* Each block keeps a descriptor of 128 bytes for each of the four operands. */
            EXPECT(device.launch.scratch.bytes > card.multiprocessors * 4 * 128);
            kernels[count++] = card.last.kernel;
        };
        for (const moe_dtype dtype : {MOE_BF16, MOE_F16}) {
            run("cutlass/row_gemm", product(dtype), rows_cluster);
            run("cutlass/row_gemm", product(dtype, true), rows_cluster);
            run("cutlass/reduce_gemm", reduction(dtype, dtype));
            run("cutlass/reduce_gemm", reduction(dtype, MOE_F32));
        }
    }
    for (int i = 0; i < count * count; i++)
        EXPECT((kernels[i / count] == kernels[i % count]) == (i / count == i % count));
}

} // namespace

int main()
{
    shapes_lie_as_cutlass_reads_them();
    only_a_b200_takes_the_tier_unasked();
    the_check_at_opening_decides();
    each_form_and_generation_has_its_kernel();
}
