/* The portable tier for fp32 and 16-bit storage. */
typedef float moe_real;
#define TIER "portable"
#include "backends/cpu/tiers/generic.h"

#define TIER_KERNELS moe_cpu_portable
#include "backends/cpu/kernels/all.h"
