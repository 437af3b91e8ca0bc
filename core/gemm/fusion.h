/* The two GEMMs, as lowerings call them. They cope with having no rows, and run whatever the driver
 * declines to fuse as separate kernels. */
#ifndef MOE_CORE_GEMM_FUSION_H
#define MOE_CORE_GEMM_FUSION_H

#include "core/runtime/call.h"

/* The caller sets the bits for an epilogue or a join; the rest follow from the operands. If the map
 * has ids, they are used in place of its plan. */
void moe_row_gemm(moe_call *call, const char *step, moe_row_gemm_desc desc);

/* Whether the driver runs `desc` with at most its epilogue split off. */
bool moe_row_gemm_is_taken(moe_call *call, moe_row_gemm_desc desc);

/* Whether it takes the descriptor with its epilogue. */
bool moe_row_gemm_is_taken_whole(moe_call *call, moe_row_gemm_desc desc);

void moe_reduce_gemm(moe_call *call, const char *step, moe_reduce_gemm_desc desc);

#endif
