/* Timing the calls of a case. Each is made once to warm up, then in batches between two waits on
 * the host's clock, and last a few times with a wait after every kernel. A call whose weights
 * must come from memory is timed alone, after an eviction. */
#include "bench.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { FEWEST_SAMPLES = 3, TRACED_CALLS = 3 };
static const double batch_seconds = 0.003; /* long enough to hide the wait at its end */
static const double budget_seconds = 1.5;

typedef struct timer {
    conditions under;
    measurement *out;
    check *c;
    timing *current; /* null between two calls' timings */
    int64_t batch;   /* calls in a sample; zero while warming up */
    int64_t calls;
    int sample_count;
    double samples[MOST_SAMPLES];
    int traced_calls;
    double first_start;
    double start;
    double overhead; /* of the lap that is running, which is not the call's */
    processor_time first_processor_time;
} timer;

static void show_progress(const char *name, const char *activity)
{
    if (isatty(STDERR_FILENO))
        fprintf(stderr, "\r\033[K%s%s%s", name, *name ? ": " : "", activity);
}

/* Waits for the device, and gives the seconds since the last lap. */
static double lap(timer *t)
{
    const double previous = t->start;
    check_status(t->c, "moe_device_synchronize", moe_device_synchronize(t->c->device, NULL));
    t->start = suite_seconds();
    return t->start - previous;
}

static void evict_weights(timer *t)
{
    if (t->under.cold)
        check_status(t->c, "the eviction", evict(t->under.cold));
}

/* On a GPU a wait takes as long as a short call. So there the call queues behind a second eviction,
 * and the time of the first is taken off. */
static void start_sample(timer *t)
{
    if (!t->under.cold)
        return;
    evict_weights(t);
    const double seconds = lap(t);
    t->overhead = t->under.is_gpu ? seconds : 0;
    if (t->under.is_gpu)
        evict_weights(t);
}

static void time_kernel(void *user, const char *step, const char *kernel)
{
    timer *t = user;
    moe_device_synchronize(t->c->device, NULL); /* a failure shows again in the next lap */
    const double seconds = suite_seconds() - t->start;
    if (t->current->kernel_count < MOST_KERNELS) {
        kernel_time *entry = &t->current->kernels[t->current->kernel_count++];
        snprintf(entry->step, sizeof entry->step, "%s", step);
        snprintf(entry->kernel, sizeof entry->kernel, "%s", kernel);
        entry->seconds = t->traced_calls == 1 ? seconds : fmin(entry->seconds, seconds);
    }
    t->start = suite_seconds();
}

static int compare_doubles(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* True once there are enough. */
static bool take_sample(timer *t)
{
    if (++t->calls < t->batch)
        return false;
    const double seconds = fmax(lap(t) - t->overhead, 1e-9) / (double)t->calls;
    if (t->batch)
        t->samples[t->sample_count++] = seconds;
    else
        t->batch = t->under.cold ? 1 : (int64_t)ceil(batch_seconds / seconds);
    t->calls = 0;
    return t->sample_count == MOST_SAMPLES ||
           (t->sample_count >= FEWEST_SAMPLES && t->start - t->first_start > budget_seconds);
}

static bool repeat(void *user, check *c, bool backward)
{
    timer *t = user;
    if (!t->current) {
        show_progress(c->name, backward ? "timing backward" : "timing forward");
        *t = (timer){t->under, t->out, c, &t->out->direction[backward]};
        t->first_processor_time = processor_time_so_far();
        t->current->workspace = c->sizes.workspace;
        t->first_start = t->start = suite_seconds();
        if (!backward)
            t->out->saved = c->sizes.saved;
        return true;
    }
    if (t->traced_calls == 0 && !take_sample(t)) {
        start_sample(t);
        return true;
    }
    if (t->traced_calls++ < TRACED_CALLS) {
        c->context.trace = time_kernel;
        c->context.trace_user = t;
        t->current->kernel_count = 0;
        evict_weights(t);
        lap(t);
        return true;
    }
    qsort(t->samples, (size_t)t->sample_count, sizeof(double), compare_doubles);
    t->current->seconds = t->samples[t->sample_count / 2];
    t->out->was_busy |= was_busy_since(t->first_processor_time);
    t->current = NULL;
    c->context.trace = NULL;
    show_progress(c->name, "comparing with the oracle");
    return false;
}

static void note_result(void *user, const char *name, double error, double bound, double norm)
{
    measurement *m = ((timer *)user)->out;
    if (m->result_count == MOST_RESULTS)
        return;
    result *entry = &m->results[m->result_count++];
    *entry = (result){.error = error, .bound = bound, .norm = norm};
    snprintf(entry->name, sizeof entry->name, "%s", name);
}

static void note_load(void *user, ref_matrix counts)
{
    measurement *m = ((timer *)user)->out;
    const int64_t experts = counts.columns;
    m->bar_count = experts < LOAD_BARS ? (int)experts : LOAD_BARS;
    for (int bar = 0; bar < m->bar_count; bar++) {
        const int64_t first = bar * experts / m->bar_count;
        const int64_t end = (bar + 1) * experts / m->bar_count;
        for (int64_t e = first; e < end; e++) {
            m->load[bar] += counts.value[e] / (double)(end - first);
            m->busiest = fmax(m->busiest, counts.value[e]);
            m->experts_used += counts.value[e] > 0;
        }
    }
}

bool measure_case(conditions under, void (*run)(check *c, const void *row), const void *row,
                  measurement *out)
{
    timer t = {under, out};
    const check_observer observer = {repeat, note_result, note_load, &t};
    check c = {.device = under.device, .observer = &observer, .dtype = under.dtype};
    c.context.threads = under.threads;
    *out = (measurement){0};
    snprintf(c.name, sizeof c.name, "%s", ((const case_head *)row)->name);
    show_progress(c.name, "drawing inputs");
    check_case(&c, run, row);
    show_progress("", "");
    return !c.failed;
}
