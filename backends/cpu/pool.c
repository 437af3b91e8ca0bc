#include "backends/cpu/pool.h"

#include <sched.h>
#include <stddef.h>

/* Between two kernels of one call, a thread yields about this often before it sleeps: some tens of
 * microseconds. It never spins, so any other pool's threads run first. Beside OpenMP this pool
 * serves only busy machines, where a thread that has slept is run sooner than one that has yielded.
 */
#ifdef _OPENMP
enum { YIELDS = 0 };
#else
enum { YIELDS = 128 };
#endif

typedef struct cpu_offer {
    struct cpu_offer *next;
    void (*work)(void *job);
    void *job;
    int places;         /* that threads may still take */
    atomic_int working; /* changed under the lock */
} cpu_offer;

/* Holds the lock before and after. */
static void await_news(cpu_pool *pool)
{
    const unsigned seen = atomic_load(&pool->news);
    pthread_mutex_unlock(&pool->lock);
    for (int i = 0; i < YIELDS && atomic_load(&pool->news) == seen; i++)
        sched_yield();
    pthread_mutex_lock(&pool->lock);
    if (atomic_load(&pool->news) == seen)
        pthread_cond_wait(&pool->offered, &pool->lock);
}

static void *serve(void *argument)
{
    cpu_pool *pool = argument;
    pthread_mutex_lock(&pool->lock);
    while (!pool->is_closing) {
        cpu_offer *offer = pool->offers;
        while (offer && offer->places == 0)
            offer = offer->next;
        if (!offer) {
            await_news(pool);
            continue;
        }
        offer->places--;
        atomic_fetch_add(&offer->working, 1);
        pthread_mutex_unlock(&pool->lock);
        offer->work(offer->job);
        pthread_mutex_lock(&pool->lock);
        offer->places = 0; /* no task is left */
        if (atomic_fetch_sub(&offer->working, 1) == 1)
            pthread_cond_broadcast(&pool->finished);
    }
    pthread_mutex_unlock(&pool->lock);
    return NULL;
}

void moe_cpu_pool_open(cpu_pool *pool)
{
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->offered, NULL);
    pthread_cond_init(&pool->finished, NULL);
}

void moe_cpu_pool_close(cpu_pool *pool)
{
    pthread_mutex_lock(&pool->lock);
    pool->is_closing = 1;
    atomic_fetch_add(&pool->news, 1);
    pthread_cond_broadcast(&pool->offered);
    pthread_mutex_unlock(&pool->lock);
    for (int i = 0; i < pool->started; i++)
        pthread_join(pool->threads[i], NULL);
    pthread_cond_destroy(&pool->finished);
    pthread_cond_destroy(&pool->offered);
    pthread_mutex_destroy(&pool->lock);
}

/* If the system refuses a thread, fewer do the work. */
static void make_offer(cpu_pool *pool, cpu_offer *offer)
{
    pthread_mutex_lock(&pool->lock);
    while (pool->started < offer->places &&
           pthread_create(&pool->threads[pool->started], NULL, serve, pool) == 0)
        pool->started++;
    offer->next = pool->offers;
    pool->offers = offer;
    atomic_fetch_add(&pool->news, 1);
    pthread_mutex_unlock(&pool->lock);
    pthread_cond_broadcast(&pool->offered);
}

static void withdraw_offer(cpu_pool *pool, cpu_offer *offer)
{
    for (int i = 0; i < YIELDS && atomic_load(&offer->working) > 0; i++)
        sched_yield();
    pthread_mutex_lock(&pool->lock);
    cpu_offer **link = &pool->offers;
    while (*link != offer)
        link = &(*link)->next;
    *link = offer->next;
    while (atomic_load(&offer->working) > 0)
        pthread_cond_wait(&pool->finished, &pool->lock);
    pthread_mutex_unlock(&pool->lock);
}

void moe_cpu_pool_run(cpu_pool *pool, int threads, void (*work)(void *job), void *job)
{
    cpu_offer offer = {.work = work, .job = job, .places = threads - 1};
    make_offer(pool, &offer);
    work(job);
    withdraw_offer(pool, &offer);
}
