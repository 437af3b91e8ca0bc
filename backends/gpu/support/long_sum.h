/* Sums of any number of terms, whose error does not grow with that number: see moe_carry. */
#ifndef MOE_GPU_SUPPORT_LONG_SUM_H
#define MOE_GPU_SUPPORT_LONG_SUM_H

#include "backends/gpu/support/chunk.h"
#include "backends/gpu/support/maths.h"

namespace moe
{

template <typename R>
struct LongChunkSum {
    Chunk<R> run = {};
    Chunk<R> total = {};

    __device__ void carry()
    {
#pragma unroll
        for (int i = 0; i < chunk_size; i++)
            run[i] = moe_carry(&total[i], run[i]);
    }
};

/* The totals behind a GEMM tile's sums. They change sides with every run: an index that the
 * compiler cannot know keeps them in memory, and out of the main loop's registers. */
template <typename R, int Count>
struct TileTotals {
    struct alignas(16) Group {
        R at[16];
    };
    static_assert(Count % 16 == 0);
    Group totals[2][Count / 16];

    /* After the last run, `sums` holds the totals. */
    __device__ void carry(R *sums, int run, bool is_last)
    {
#pragma unroll
        for (int g = 0; g < Count / 16; g++, sums += 16) {
            Group group = {};
            if (run > 0)
                group = totals[run & 1][g];
#pragma unroll
            for (int i = 0; i < 16; i++) {
                const R lost = moe_carry(&group.at[i], sums[i]);
                sums[i] = is_last ? group.at[i] : lost;
            }
            if (!is_last)
                totals[~run & 1][g] = group;
        }
    }
};

} // namespace moe
#endif
