/* The portable tier for fp64. */
typedef double moe_real;
#define TIER "portable"
#include "backends/cpu/tiers/generic.h"

#define TIER_KERNELS moe_cpu_portable_f64
#include "backends/cpu/kernels/all.h"
