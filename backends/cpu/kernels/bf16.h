/* The table of a tier that has only the two GEMMs, for bf16. See all.h. */
#include "backends/cpu/kernels/reduce_gemm.h"
#include "backends/cpu/kernels/row_gemm.h"

const cpu_kernels TIER_KERNELS = {
    .storage = 1 << MOE_BF16,
    .of = {
        [MOE_OP_ROW_GEMM] = {TIER "/row_gemm", row_gemm, row_gemm_scratch},
        [MOE_OP_REDUCE_GEMM] = {TIER "/reduce_gemm", reduce_gemm, NULL},
    }};
