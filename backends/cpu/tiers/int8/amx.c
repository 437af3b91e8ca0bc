/* Int8 products in AMX. */
#include "backends/cpu/tiers/int8/avx512.h"

#define TIER_TILES
#define TIER "amx"
#define TIER_KERNELS moe_cpu_int8_amx
#include "backends/cpu/kernels/int8/row_gemm.h"
