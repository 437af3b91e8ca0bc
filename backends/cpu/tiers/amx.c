/* The AMX tier. Like every bf16 instruction, its products take subnormal numbers as zero. */
enum { TILE_VECTORS = 2 };
#include "backends/cpu/kernels/pack_pairs.h"

#include "backends/cpu/kernels/multiply_tiles.h"

#define TIER_TILES
#define TIER "amx"
#define TIER_KERNELS moe_cpu_amx
#include "backends/cpu/kernels/bf16.h"
