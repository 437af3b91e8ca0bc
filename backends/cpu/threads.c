#include "backends/cpu/threads.h"

#include "core/host/row_map.h"

#ifdef _OPENMP
#include <omp.h>
#else
#include <sched.h>
#include <unistd.h>
#endif

/* A forked child has none of its parent's threads, and GNU OpenMP would wait for them for ever. */
static int forked;

#ifndef _WIN32
static void note_fork(void)
{
    forked = 1;
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, note_fork);
}
#endif

static int64_t default_count(void)
{
#if defined(_OPENMP)
    return omp_get_max_threads();
#elif defined(_WIN32)
    return pthread_num_processors_np();
#else
#ifdef CPU_COUNT
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0)
        return CPU_COUNT(&allowed);
#endif
    return sysconf(_SC_NPROCESSORS_ONLN);
#endif
}

static int may_start_threads(void)
{
#ifdef _OPENMP
    if (omp_get_active_level() >= omp_get_max_active_levels())
        return 0;
#endif
    return !forked;
}

int32_t moe_cpu_threads(const moe_launch *launch)
{
    if (!(launch && launch->run_threads) && !may_start_threads())
        return 1;
    return (int32_t)host_min(launch && launch->threads > 0 ? launch->threads : default_count(),
                             CPU_MOST_THREADS);
}

void moe_cpu_threads_open(cpu_threads *threads)
{
    moe_cpu_pool_open(&threads->pool);
}

void moe_cpu_threads_close(cpu_threads *threads)
{
    if (!forked)
        moe_cpu_pool_close(&threads->pool);
}

#ifdef _OPENMP
/* OpenMP comes first because PyTorch and ggml use it too, and one set of threads then serves both.
 * But a team waits for every member, and on a busy machine a member can be away for tens of
 * milliseconds. When two of the last 32 teams have stalled like that, the pool takes over for
 * AVOIDED_TIMES as long as the stall. Times are in microseconds. */
enum { STALL = 1000, AVOIDED_TIMES = 100, LONGEST_AVOIDED = 2000000 };

static int64_t now(void)
{
    return (int64_t)(omp_get_wtime() * 1e6);
}

/* The team is whole or absent, because GNU OpenMP ends and starts threads when its size changes.
 * Members before `first` only wait. */
static int ran_on_openmp(cpu_threads *threads, int32_t count, int first, void (*work)(void *job),
                         void *job)
{
    const int64_t start = now();
    int64_t worked = 0;
    if (start < atomic_load(&threads->avoided_until))
        return 0;
#pragma omp parallel num_threads(count)
    {
        const int own = omp_get_thread_num() - (omp_get_num_threads() > first ? first : 0);
        const int64_t own_start = own == 0 ? now() : 0;
        if (own >= 0)
            work(job);
        if (own == 0)
            worked = now() - own_start;
    }
    const int64_t end = now();
    const int64_t waited = end - start - worked;
    const unsigned before = atomic_load(&threads->stalls) << 1;
    const unsigned stalled = waited > STALL && waited > worked;
    atomic_store(&threads->stalls, before | stalled);
    if (stalled && before)
        atomic_store(&threads->avoided_until,
                     end + host_min(AVOIDED_TIMES * waited, LONGEST_AVOIDED));
    return 1;
}

static void run_without_caller(void *user, int32_t count, void (*work)(void *job), void *job)
{
    cpu_threads *threads = user;
    if (!ran_on_openmp(threads, count, 1, work, job))
        moe_cpu_pool_run(&threads->pool, count, work, job);
}
#endif

/* With fewer threads, the caller's share of the work is worth more than its caches. */
moe_launch moe_cpu_threads_spare_caller(cpu_threads *threads, moe_launch launch)
{
#ifdef _OPENMP
    enum { FEWEST = 8 };
    if (!launch.run_threads && moe_cpu_threads(&launch) >= FEWEST) {
        launch.run_threads = run_without_caller;
        launch.run_threads_user = threads;
    }
#else
    (void)threads;
#endif
    return launch;
}

void moe_cpu_threads_run(cpu_threads *threads, const moe_launch *launch, int32_t count,
                         void (*work)(void *job), void *job)
{
    if (count == 1)
        work(job);
    else if (launch->run_threads)
        launch->run_threads(launch->run_threads_user, count, work, job);
#ifdef _OPENMP
    else if (ran_on_openmp(threads, count, 0, work, job))
        return;
#endif
    else
        moe_cpu_pool_run(&threads->pool, count, work, job);
}
