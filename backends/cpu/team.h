/* How a kernel's threads share its work. Tasks are claimed dynamically, so a result must never
 * depend on which thread ran a task, nor on how many there are. */
#ifndef MOE_CPU_TEAM_H
#define MOE_CPU_TEAM_H

#include "backends/cpu/threads.h"
#include "core/host/plan.h"
#include "core/host/row_map.h"

#include <stdatomic.h>

enum {
    CPU_BUFFER_BYTES = 4 << 20,
    CPU_TASK_ELEMENTS = 32768 /* about how much memory-bound work repays a task */
};

/* Buffers that no thread is using. Taking and returning one needs no lock, so `fork` is harmless.
 */
typedef struct cpu_buffers {
    _Atomic(void *) spare[CPU_MOST_THREADS];
} cpu_buffers;

typedef struct cpu_worker {
    _Atomic int64_t *next_task;
    int64_t tasks;
    int64_t members;
    void *buffer; /* CPU_BUFFER_BYTES that are this thread's alone */
} cpu_worker;

/* Takes the next task; zero when there is none. */
static inline int cpu_claim(const cpu_worker *worker, int64_t *task)
{
    *task = atomic_fetch_add_explicit(worker->next_task, 1, memory_order_relaxed);
    return *task < worker->tasks;
}

/* Takes up to `most` tasks from `first` on, all in one run of `run`, and returns how many. Shares
 * shrink as the work runs out. */
static inline int64_t cpu_claim_several(const cpu_worker *worker, int64_t run, int64_t most,
                                        int64_t *first)
{
    *first = atomic_load_explicit(worker->next_task, memory_order_relaxed);
    while (*first < worker->tasks) {
        const int64_t share = moe_divide_up(worker->tasks - *first, 2 * worker->members - 1);
        const int64_t count = host_min(host_min(share, most), run - *first % run);
        if (atomic_compare_exchange_weak(worker->next_task, first, *first + count))
            return count;
    }
    return 0;
}

/* How many items of `elements` elements make one task. */
static inline int64_t cpu_grain(int64_t elements)
{
    return CPU_TASK_ELEMENTS / elements + 1;
}

typedef void cpu_work(const void *job, const cpu_worker *worker);

/* Calls `work` once on each thread, to claim tasks until none is left. */
moe_status moe_cpu_run(const moe_launch *launch, int64_t tasks, cpu_work *work, const void *job);

/* For work that needs no buffer. */
moe_host_loop moe_cpu_loop;

void moe_cpu_free_buffers(cpu_buffers *buffers);

#endif
