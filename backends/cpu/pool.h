/* A device's own threads, for where OpenMP's are absent or slow to come. The caller works too, and
 * waits only for threads that have joined in. So a thread that the system does not run costs
 * nothing.
 */
#ifndef MOE_CPU_POOL_H
#define MOE_CPU_POOL_H

#include <pthread.h>
#include <stdatomic.h>

enum { CPU_MOST_THREADS = 512 };

typedef struct cpu_pool {
    pthread_mutex_t lock;
    pthread_cond_t offered;
    pthread_cond_t finished;
    struct cpu_offer *offers; /* one for each call in progress */
    atomic_uint news;         /* changes with each offer, and at closing */
    int is_closing;
    int started;
    pthread_t threads[CPU_MOST_THREADS];
} cpu_pool;

/* No thread starts before it is needed. */
void moe_cpu_pool_open(cpu_pool *pool);
void moe_cpu_pool_close(cpu_pool *pool);

/* Calls `work` on this thread, and on up to `threads` - 1 others that come before it has returned.
 */
void moe_cpu_pool_run(cpu_pool *pool, int threads, void (*work)(void *job), void *job);

#endif
