/* The AVX2 tier: 8 lanes, and a GEMM tile of 6 rows by 2 vectors. */
#include "backends/cpu/tiers/avx2.h"

#define TIER "avx2"
#define TIER_KERNELS moe_cpu_avx2
#include "backends/cpu/kernels/all.h"
