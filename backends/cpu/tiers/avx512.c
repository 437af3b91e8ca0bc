/* The AVX-512 tier, with a GEMM tile of 6 rows by 4 vectors. */
#include "backends/cpu/tiers/avx512.h"

enum { TILE_ROWS = 6, TILE_VECTORS = 4 };

#define TIER "avx512"
#define TIER_KERNELS moe_cpu_avx512
#include "backends/cpu/kernels/all.h"
