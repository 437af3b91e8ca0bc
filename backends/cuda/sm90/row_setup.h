/* The host's side of both row GEMMs: what they take, and how it becomes their parameters. */
#ifndef MOE_SM90_ROW_SETUP_H
#define MOE_SM90_ROW_SETUP_H

#include "backends/cuda/sm90/row_params.h"

namespace moe::sm90
{

using RowKernel = void (*)(RowParams);

Epilogue epilogue_of(const moe_row_gemm_desc &desc);

/* Whether the weight is contiguous along the product's columns. */
bool is_transposed(const moe_row_gemm_desc &desc);

/* Whether one weight holds the gates and then the ups. */
bool has_halves(const moe_row_gemm_desc &desc);

/* Whether each box of FP8 weights lies within one block. */
bool has_scale_for_each_box(const moe_row_gemm_desc &desc);

/* The scratch for the counter of turns and the parts of d_scale. */
int64_t rows_scratch(const moe_row_gemm_desc &desc);

/* Judges everything but the weight's type. */
bool rows_accept(const moe_row_gemm_desc &desc);

bool rows_fit(const moe_row_gemm_desc &desc);

moe_status run_rows(moe_launch *launch, const moe_row_gemm_desc &desc, RowKernel kernel);

} // namespace moe::sm90
#endif
