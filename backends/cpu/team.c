#include "backends/cpu/team.h"

#include "backends/cpu/cpu.h"
#include "backends/cpu/pages.h"

#include <stdio.h>
#include <stdlib.h>

/* What the threads of one kernel share. */
typedef struct team {
    cpu_device *device;
    int64_t tasks;
    int32_t members; /* at most */
    _Atomic int64_t next_task;
} team;

static void run_team(const moe_launch *launch, team *all, void (*member)(void *state))
{
    all->device = launch->device;
    all->members = all->tasks > 1 ? moe_cpu_threads(launch) : 1;
    moe_cpu_threads_run(&all->device->threads, launch, all->members, member, all);
}

/* A thread looks first where it last left a buffer, which may still be in its cache. Its stack
 * tells it from the others: thread-local storage in a loaded module can crash GCC 12's leak
 * checker. */
static int own_place(void)
{
    enum { PRIME = 509 };
    return (int)(((uintptr_t)__builtin_frame_address(0) >> 16) % PRIME);
}

static void *take_buffer(cpu_buffers *buffers)
{
    const int place = own_place();
    for (int i = 0; i < CPU_MOST_THREADS; i++) {
        _Atomic(void *) *spare = &buffers->spare[(place + i) % CPU_MOST_THREADS];
        void *buffer = atomic_load(spare) ? atomic_exchange(spare, NULL) : NULL;
        if (buffer)
            return buffer;
    }
    return moe_cpu_allocate_pages(CPU_BUFFER_BYTES);
}

static void return_buffer(cpu_buffers *buffers, void *buffer)
{
    const int place = own_place();
    for (int i = 0; i < CPU_MOST_THREADS && buffer; i++)
        buffer = atomic_exchange(&buffers->spare[(place + i) % CPU_MOST_THREADS], buffer);
    moe_cpu_free_pages(buffer);
}

void moe_cpu_free_buffers(cpu_buffers *buffers)
{
    for (int i = 0; i < CPU_MOST_THREADS; i++)
        moe_cpu_free_pages(atomic_exchange(&buffers->spare[i], NULL));
}

typedef struct run_state {
    team team;
    cpu_work *work;
    const void *job;
} run_state;

/* A member that gets no buffer leaves the tasks to the others. */
static void run_member(void *shared)
{
    run_state *state = shared;
    team *all = &state->team;
    const cpu_worker worker = {&all->next_task, all->tasks, all->members,
                               take_buffer(&all->device->buffers)};
    if (!worker.buffer)
        return;
    state->work(state->job, &worker);
    return_buffer(&all->device->buffers, worker.buffer);
}

moe_status moe_cpu_run(const moe_launch *launch, int64_t tasks, cpu_work *work, const void *job)
{
    if (tasks == 0)
        return MOE_OK;
    run_state state = {{.tasks = tasks}, work, job};
    run_team(launch, &state.team, run_member);
    if (atomic_load(&state.team.next_task) >= tasks)
        return MOE_OK;
    (void)snprintf(launch->why->text, sizeof launch->why->text,
                   "no memory for a thread's buffer of %d bytes", CPU_BUFFER_BYTES);
    return MOE_ERROR_MEMORY;
}

typedef struct loop_state {
    team team;
    moe_host_work *work;
    const void *job;
    int64_t items;
    int64_t grain;
} loop_state;

static void loop_member(void *shared)
{
    loop_state *state = shared;
    const cpu_worker worker = {&state->team.next_task, state->team.tasks, state->team.members,
                               NULL};
    for (int64_t task; cpu_claim(&worker, &task);)
        state->work(state->job, task * state->grain,
                    host_min((task + 1) * state->grain, state->items));
}

void moe_cpu_loop(const moe_launch *launch, int64_t items, int64_t grain, moe_host_work *work,
                  const void *job)
{
    if (items == 0)
        return;
    loop_state state = {{.tasks = moe_divide_up(items, grain)}, work, job, items, grain};
    run_team(launch, &state.team, loop_member);
}
