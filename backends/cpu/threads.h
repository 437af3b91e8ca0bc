/* Whose threads run a kernel: the caller's own if it has given them, else OpenMP's, else the
 * pool's.
 */
#ifndef MOE_CPU_THREADS_H
#define MOE_CPU_THREADS_H

#include "backends/cpu/pool.h"

#include <moe/driver.h>

typedef struct cpu_threads {
    cpu_pool pool;
    atomic_uint stalls;            /* a bit for each of OpenMP's last teams: whether it was late */
    _Atomic int64_t avoided_until; /* when to try OpenMP again, in microseconds */
} cpu_threads;

void moe_cpu_threads_open(cpu_threads *threads);
void moe_cpu_threads_close(cpu_threads *threads);

/* The most threads that a launch gets; a null one asks for the default. */
int32_t moe_cpu_threads(const moe_launch *launch);

/* The same launch, under MOE_SPARE_CALLER. */
moe_launch moe_cpu_threads_spare_caller(cpu_threads *threads, moe_launch launch);

/* Calls `work` from one to `count` times, on as many threads. */
void moe_cpu_threads_run(cpu_threads *threads, const moe_launch *launch, int32_t count,
                         void (*work)(void *job), void *job);

#endif
