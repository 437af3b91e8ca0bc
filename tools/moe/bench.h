/* The parts of `moe bench`. A benchmark is a conformance case whose calls go on being repeated, so
 * what is timed is what was checked. */
#ifndef MOE_TOOLS_BENCH_H
#define MOE_TOOLS_BENCH_H

#include "tests/conformance/cases.h"

enum { MOST_KERNELS = 64, MOST_RESULTS = 32, MOST_SAMPLES = 15, LOAD_BARS = 16 };

/* The name of each is in its head. The list ends with a null name. */
extern const layer_case models[];

typedef struct kernel_time {
    char step[32];
    char kernel[64];
    double seconds;
} kernel_time;

typedef struct timing {
    double seconds; /* the median; zero if this direction did not run */
    int64_t workspace;
    int kernel_count;
    kernel_time kernels[MOST_KERNELS];
} timing;

typedef struct result {
    char name[48];
    double error;
    double bound;
    double norm;
} result;

typedef struct measurement {
    timing direction[2]; /* forward, backward */
    bool was_busy;       /* threads waited for a processor while they were timed */
    int64_t saved;
    int result_count;
    result results[MOST_RESULTS];
    int bar_count;
    double load[LOAD_BARS]; /* the mean rows of equal runs of experts */
    double busiest;
    int64_t experts_used;
} measurement;

typedef struct eviction {
    moe_context context;
    moe_combine_args args;
} eviction;

/* Close it even if opening fails. */
moe_status eviction_open(moe_device *device, int32_t threads, eviction *e);
moe_status evict(const eviction *e);
void eviction_close(const eviction *e);

typedef struct processor_time {
    double running;
    double waiting;
} processor_time;

processor_time processor_time_so_far(void);
bool was_busy_since(processor_time start);

typedef struct conditions {
    moe_device *device;
    bool is_gpu;
    moe_dtype dtype;
    int32_t threads;      /* zero for the default */
    const eviction *cold; /* if set, it runs before each timed call */
} conditions;

/* Runs and times one case. False if it failed, which it has then said on stderr. */
bool measure_case(conditions under, void (*run)(check *c, const void *row), const void *row,
                  measurement *out);

/* The rates of the library's own dense GEMM and of its plain copy of rows, on large operands. */
typedef struct ceilings {
    double flops;
    double bytes;
    bool was_busy;
} ceilings;

bool measure_ceilings(conditions under, bool with_flops, ceilings *out);

typedef struct report {
    moe_device_info device;
    const char *model;
    const char *operation;
    moe_dtype dtype;
    const char *weights; /* their format, if they are quantised */
    model_shape shape;
    int32_t threads;
    bool is_cold;
    double flops[2];
    double bytes[2]; /* that must move */
    ceilings ceiling;
    measurement measured;
} report;

void print_report(const report *r);
void print_json(const report *r);

#endif
