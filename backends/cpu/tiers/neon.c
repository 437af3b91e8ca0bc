/* The NEON tier: 4 lanes, and a GEMM tile of 6 rows by 4 vectors. */
#include "backends/cpu/tiers/neon.h"

#define TIER "neon"
#define TIER_KERNELS moe_cpu_neon
#include "backends/cpu/kernels/all.h"
