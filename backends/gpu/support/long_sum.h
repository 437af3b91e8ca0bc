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

/* The totals behind a GEMM tile's sums. A rolled loop keeps them out of the registers. */
template <typename R, int Count>
struct TileTotals {
    R totals[Count];

    /* After the last run, `sums` holds the totals. */
    __device__ void carry(R *sums, bool is_first, bool is_last)
    {
        R latest[Count];
#pragma unroll
        for (int i = 0; i < Count; i++)
            latest[i] = sums[i];
#pragma unroll 1
        for (int i = 0; i < Count; i++) {
            R total = is_first ? 0 : totals[i];
            const R lost = moe_carry(&total, latest[i]);
            totals[i] = total;
            latest[i] = is_last ? total : lost;
        }
#pragma unroll
        for (int i = 0; i < Count; i++)
            sums[i] = latest[i];
    }
};

} // namespace moe
#endif
