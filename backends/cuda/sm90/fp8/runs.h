/* Quantising activations to FP8, in runs that share a scale: see moe_row_gemm_desc. */
#ifndef MOE_SM90_FP8_RUNS_H
#define MOE_SM90_FP8_RUNS_H

#include "backends/cuda/sm90/ptx.h"
#include "backends/gpu/support/launch.h"
#include "backends/gpu/support/warp.h"

namespace moe::sm90
{

/* Of a run that `lanes` neighbouring lanes share. The whole warp takes part. */
struct RunScale {
    static constexpr float largest_code = 448;
    float largest = 0x1p-100f;

    template <int count>
    __device__ RunScale(const float (&own)[count], int lanes)
    {
#pragma unroll
        for (const float value : own)
            largest = fmaxf(largest, fabsf(value));
        largest = bit_cast<float>(warp_max(bit_cast<uint32_t>(largest), lanes));
    }

    __device__ float scale() const
    {
        return largest / largest_code;
    }

    __device__ uint2 eight_codes(const float *values) const
    {
        const float factor = largest_code / largest;
        return {four_as_e4m3(values, factor), four_as_e4m3(values + 4, factor)};
    }
};

/* `in` is vectors of a 16-bit type and a width that is a multiple of 8. The others are dense. */
moe_status quantise_runs(moe_launch *launch, const moe_tensor &in, const moe_tensor &codes,
                         const moe_tensor &scales);

} // namespace moe::sm90
#endif
