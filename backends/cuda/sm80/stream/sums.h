/* A warp's sums of an item. At its end the warps of a strip add theirs up, in the stage that they
 * have just used. */
#ifndef MOE_CUDA_SM80_STREAM_SUMS_H
#define MOE_CUDA_SM80_STREAM_SUMS_H

#include "backends/cuda/sm80/code_pairs.h"
#include "backends/cuda/sm80/stream/fragments.h"
#include "backends/gpu/stream/epilogue.h"

namespace moe::sm80::stream
{

/* Eight rows of a strip: by sixteen lines, and as the instruction has them. */
using EightRows = float[2][4];

/* Adds sixteen terms to each sum. They are pairs i and i + 1 of each line. */
template <typename Isa, typename T, int Pairs>
__device__ inline void add_terms(EightRows &to, const uint32_t (&pairs)[lane_lines][Pairs], int i,
                                 const uint32_t *inputs)
{
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const uint32_t a[4] = {pairs[2 * half][i], pairs[2 * half + 1][i], pairs[2 * half][i + 1],
                               pairs[2 * half + 1][i + 1]};
        Isa::template mma<T>(to[half], a, inputs);
    }
}

/* One of a lane's two sums of its line j. */
__device__ inline float &sum_of(EightRows &sums, int j, int row)
{
    return sums[j / 2][j % 2 * 2 + row];
}

__device__ inline void add_scaled(EightRows &to, EightRows &parts,
                                  const float (&scales)[lane_lines])
{
#pragma unroll
    for (int i = 0; i < 2 * lane_lines; i++)
        sum_of(to, i / 2, i % 2) += scales[i / 2] * sum_of(parts, i / 2, i % 2);
}

/* `nans` has e4m3_nans of each line's codes, which have passed for numbers. */
template <int Eights>
__device__ inline void spoil_lines_with_nans(EightRows *sums, const uint32_t (&nans)[lane_lines])
{
    if (!port::ballot((nans[0] | nans[1] | nans[2] | nans[3]) & byte_signs))
        return;
#pragma unroll
    for (int j = 0; j < lane_lines; j++) {
        const bool has_nan = quad_has_nan(nans[j]);
#pragma unroll
        for (int i = 0; i < 2 * Eights; i++) {
            float &sum = sum_of(sums[i / 2], j, i % 2);
            sum = has_nan ? NAN : sum;
        }
    }
}

template <int Value>
struct Constant {
    static constexpr int value = Value;
};

template <typename Isa, typename T>
struct Sums {
    const Params<T> &p;
    const Item &item;
    const int count = item.count;
    EightRows at[most_rows / 8] = {};

    /* Tells `body` how many eights of rows there are, as a constant. */
    template <typename Body>
    __device__ void with_eights(Body body) const
    {
        if (count <= 8)
            body(Constant<1>{});
        else if (count <= 16)
            body(Constant<2>{});
        else if (count <= 24)
            body(Constant<3>{});
        else
            body(Constant<4>{});
    }

    /* Every thread of the block calls this. Each warp has `part_bytes` of the stage. */
    __device__ void finish(char *stage, const RowList<float, most_rows> &list, int own_warp,
                           int part_bytes) const
    {
        finish_rows<Isa>(p, item, list, 0, count, stage, own_warp, part_bytes,
                         [&](float *staged) { stage_sums(staged); });
    }

  private:
    __device__ void stage_sums(float *staged) const
    {
        float *own = staged + lane_index() % 4 * 2 * staged_stride + lane_index() / 4;
#pragma unroll
        for (int n = 0; n < most_rows / 8 && 8 * n < count; n++) {
#pragma unroll
            for (int i = 0; i < 8; i++)
                own[(8 * n + i % 2) * staged_stride + i / 2 * 8] = at[n][i / 4][i % 4];
        }
    }
};

} // namespace moe::sm80::stream
#endif
