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
    int64_t saved;
    int result_count;
    result results[MOST_RESULTS];
    int bar_count;
    double load[LOAD_BARS]; /* the mean rows of equal runs of experts */
    double busiest;
    int64_t experts_used;
} measurement;

/* Runs and times one case. False if it failed, which it has then said on stderr. */
bool measure_case(moe_device *device, moe_dtype dtype, void (*run)(check *c, const void *row),
                  const void *row, measurement *out);

/* The rates of the library's own dense GEMM and of its plain copy of rows, on large operands. */
typedef struct ceilings {
    double flops;
    double bytes;
} ceilings;

bool measure_ceilings(moe_device *device, moe_dtype dtype, bool with_flops, ceilings *out);

typedef struct report {
    moe_device_info device;
    const char *model;
    const char *operation;
    moe_dtype dtype;
    const char *weights; /* their format, if they are quantised */
    model_shape shape;
    double flops[2];
    double bytes[2]; /* that must move */
    ceilings ceiling;
    measurement measured;
} report;

void print_report(const report *r);
void print_json(const report *r);

#endif
