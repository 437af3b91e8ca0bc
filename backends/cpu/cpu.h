/* What the parts of the CPU driver share. */
#ifndef MOE_CPU_CPU_H
#define MOE_CPU_CPU_H

#include "backends/common/slots.h"
#include "backends/cpu/team.h"
#include "core/host/row_map.h"

/* One kernel. `desc` is the descriptor of its moe_op. */
typedef struct cpu_kernel {
    const char *name;
    moe_status (*launch)(const moe_launch *launch, const void *desc);
    /* Optional: the scratch that it needs, or CPU_DECLINED. */
    int64_t (*scratch)(const void *desc);
} cpu_kernel;

enum { CPU_DECLINED = -1 };

/* The kernels built for one instruction set. What it leaves empty or declines goes to the next. */
typedef struct cpu_kernels {
    uint32_t storage; /* bit d is set if they take storage type d */
    cpu_kernel of[MOE_OP_COUNT];
} cpu_kernels;

typedef struct cpu_device {
    const cpu_kernels *kernels[12]; /* best first, ending in null */
    cpu_buffers buffers;
    cpu_threads threads;
} cpu_device;

extern const cpu_kernels moe_cpu_amx;
extern const cpu_kernels moe_cpu_avx512_bf16;
extern const cpu_kernels moe_cpu_avx512;
extern const cpu_kernels moe_cpu_avx2;
extern const cpu_kernels moe_cpu_neon;
extern const cpu_kernels moe_cpu_portable;
extern const cpu_kernels moe_cpu_portable_f64;
extern const cpu_kernels moe_cpu_bookkeeping;
extern const cpu_kernels moe_cpu_int8_amx;
extern const cpu_kernels moe_cpu_int8_avx512_vnni;
extern const cpu_kernels moe_cpu_int8_avx_vnni;
extern const cpu_kernels moe_cpu_int8_avx2;
extern const cpu_kernels moe_cpu_int8_neon_dot;

static inline void *cpu_scratch(const moe_launch *launch)
{
    return (char *)launch->scratch.memory + launch->scratch.offset;
}

#endif
