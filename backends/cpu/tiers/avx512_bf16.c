/* The AVX-512 BF16 tier: the AVX-512 tile, with two steps of depth in each instruction. */
enum { TILE_ROWS = 6, TILE_VECTORS = 4 };
#include "backends/cpu/kernels/pack_pairs.h"

#include "backends/cpu/kernels/multiply_vectors.h"

#define TIER "avx512_bf16"
#define TIER_KERNELS moe_cpu_avx512_bf16
#include "backends/cpu/kernels/bf16.h"
