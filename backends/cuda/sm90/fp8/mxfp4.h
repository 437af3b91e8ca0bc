/* MXFP4 weights as FP8 ones, for FP8 arithmetic. */
#ifndef MOE_SM90_FP8_MXFP4_H
#define MOE_SM90_FP8_MXFP4_H

#include "backends/gpu/support/launch.h"

namespace moe::sm90
{

/* The experts of a GEMM over MXFP4 weights, in batches whose FP8 copies take turns in `room`. */
struct Mxfp4Batches {
    const moe_row_gemm_desc &whole;
    const moe_buffer room;
    int64_t count;
    int64_t bytes; /* of the room */

    Mxfp4Batches(const moe_row_gemm_desc &desc, moe_buffer where);

    static bool takes(const moe_row_gemm_desc &desc);

    /* A batch's GEMM over its copies. Its rows stay where they are. */
    moe_row_gemm_desc gemm(int64_t batch) const;

    /* Makes the copies of a batch's experts that have rows. */
    moe_status convert(moe_launch *launch, int64_t batch) const;

  private:
    moe_tensor share(const moe_tensor &by_expert, int64_t batch, int64_t more = 0) const;
};

} // namespace moe::sm90
#endif
