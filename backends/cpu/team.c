#include "backends/cpu/team.h"

#include "backends/cpu/cpu.h"
#include "backends/cpu/pages.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#ifdef _OPENMP
#include <omp.h>

/* GNU OpenMP waits for ever, in a forked child, for threads that only its parent had. */
static int forked;

static void note_fork(void)
{
    forked = 1;
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, note_fork);
}

int32_t moe_cpu_threads(int32_t wanted)
{
    if (forked || omp_get_active_level() >= omp_get_max_active_levels())
        return 1;
    return (int32_t)host_min(wanted > 0 ? wanted : omp_get_max_threads(), CPU_SPARE_BUFFERS);
}
#else
int32_t moe_cpu_threads(int32_t wanted)
{
    (void)wanted;
    return 1;
}
#endif

typedef void member_work(void *shared, int member, int members);

/* The team is whole or absent, because GNU OpenMP ends and starts threads when its size changes. */
static void run_team(const moe_launch *launch, int64_t tasks, member_work *work, void *shared)
{
    const int threads = tasks > 1 ? moe_cpu_threads(launch->threads) : 1;
    if (threads == 1)
        work(shared, 0, 1);
#ifdef _OPENMP
    else {
#pragma omp parallel num_threads(threads)
        work(shared, omp_get_thread_num(), threads);
    }
#endif
}

/* A member looks first where it last left a buffer, which may still be in its cache. */
static void *take_buffer(cpu_buffers *buffers, int member)
{
    for (int i = 0; i < CPU_SPARE_BUFFERS; i++) {
        _Atomic(void *) *spare = &buffers->spare[(member + i) % CPU_SPARE_BUFFERS];
        void *buffer = atomic_load(spare) ? atomic_exchange(spare, NULL) : NULL;
        if (buffer)
            return buffer;
    }
    return moe_cpu_allocate_pages(CPU_BUFFER_BYTES);
}

static void return_buffer(cpu_buffers *buffers, int member, void *buffer)
{
    for (int i = 0; i < CPU_SPARE_BUFFERS && buffer; i++)
        buffer = atomic_exchange(&buffers->spare[(member + i) % CPU_SPARE_BUFFERS], buffer);
    free(buffer);
}

void moe_cpu_free_buffers(cpu_buffers *buffers)
{
    for (int i = 0; i < CPU_SPARE_BUFFERS; i++)
        free(atomic_exchange(&buffers->spare[i], NULL));
}

typedef struct run_state {
    cpu_buffers *buffers;
    cpu_work *work;
    const void *job;
    int64_t tasks;
    _Atomic int64_t next_task;
} run_state;

/* A member that gets no buffer leaves the tasks to the others. */
static void run_member(void *shared, int member, int members)
{
    run_state *state = shared;
    const cpu_worker worker = {&state->next_task, state->tasks, members,
                               take_buffer(state->buffers, member)};
    if (!worker.buffer)
        return;
    state->work(state->job, &worker);
    return_buffer(state->buffers, member, worker.buffer);
}

moe_status moe_cpu_run(const moe_launch *launch, int64_t tasks, cpu_work *work, const void *job)
{
    if (tasks == 0)
        return MOE_OK;
    run_state state = {&((cpu_device *)launch->device)->buffers, work, job, tasks, 0};
    run_team(launch, tasks, run_member, &state);
    if (atomic_load(&state.next_task) >= tasks)
        return MOE_OK;
    (void)snprintf(launch->why->text, sizeof launch->why->text,
                   "no memory for a thread's buffer of %d bytes", CPU_BUFFER_BYTES);
    return MOE_ERROR_MEMORY;
}

typedef struct loop_state {
    moe_host_work *work;
    const void *job;
    int64_t items;
    int64_t grain;
    _Atomic int64_t next_task;
} loop_state;

static void loop_member(void *shared, int member, int members)
{
    (void)member;
    loop_state *state = shared;
    const cpu_worker worker = {&state->next_task, moe_divide_up(state->items, state->grain),
                               members, NULL};
    for (int64_t task; cpu_claim(&worker, &task);)
        state->work(state->job, task * state->grain,
                    host_min((task + 1) * state->grain, state->items));
}

void moe_cpu_loop(const moe_launch *launch, int64_t items, int64_t grain, moe_host_work *work,
                  const void *job)
{
    if (items == 0)
        return;
    loop_state state = {work, job, items, grain, 0};
    run_team(launch, moe_divide_up(items, grain), loop_member, &state);
}
