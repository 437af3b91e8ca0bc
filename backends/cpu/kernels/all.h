/* Every kernel that does arithmetic, written once and compiled by each file in tiers/. Before
 * including this, a tier defines:
 *
 *   moe_real, vec, LANES     the type of its sums, and a vector of LANES of them
 *   TILE_ROWS, TILE_VECTORS  the sums that fit in its registers; 2 or 4 vectors
 *   real_fma, vec_fma        a * b + c, rounded alike
 *   vec_load_bf16 and _f16, vec_store_bf16 and _f16, vec_transpose
 *   TIER, TIER_KERNELS       its name, and the name of the table to define */
#include "backends/cpu/kernels/pack_real.h"

#include "backends/cpu/kernels/multiply_vectors.h"

#include "backends/cpu/kernels/combine.h"
#include "backends/cpu/kernels/losses.h"
#include "backends/cpu/kernels/quant/dequantise.h"
#include "backends/cpu/kernels/reduce_gemm.h"
#include "backends/cpu/kernels/route.h"
#include "backends/cpu/kernels/row_gemm.h"
#include "backends/cpu/kernels/rows.h"

const cpu_kernels TIER_KERNELS = {
    .storage = (int)REAL == MOE_F64 ? 1 << MOE_F64 : 1 << MOE_F32 | 1 << MOE_F16 | 1 << MOE_BF16,
    .of = {
        [MOE_OP_ROW_GEMM] = {TIER "/row_gemm", row_gemm, row_gemm_scratch},
        [MOE_OP_REDUCE_GEMM] = {TIER "/reduce_gemm", reduce_gemm, NULL},
        [MOE_OP_ROUTE] = {TIER "/route", route, NULL},
        [MOE_OP_ROUTE_GRAD] = {TIER "/route_grad", route_grad, NULL},
        [MOE_OP_LOSSES] = {TIER "/losses", losses, losses_scratch},
        [MOE_OP_LOSSES_GRAD] = {TIER "/losses_grad", losses_grad, NULL},
        [MOE_OP_GATHER] = {TIER "/gather", gather, NULL},
        [MOE_OP_COMBINE] = {TIER "/combine", combine, NULL},
        [MOE_OP_COMBINE_GRAD] = {TIER "/combine_grad", combine_grad, combine_grad_scratch},
        [MOE_OP_ROW_DOT] = {TIER "/row_dot", row_dot, NULL},
        [MOE_OP_COLUMN_SUM] = {TIER "/column_sum", column_sum, NULL},
        [MOE_OP_ACTIVATION] = {TIER "/activation", activation, NULL},
        [MOE_OP_ACTIVATION_GRAD] = {TIER "/activation_grad", activation_grad, NULL},
        [MOE_OP_WIDEN] = {TIER "/dequantise", dequantise_weights, NULL},
    }};
