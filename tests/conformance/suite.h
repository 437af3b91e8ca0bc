/* Running the conformance suite: what `moe check` and `moe bench` call. */
#ifndef MOE_TESTS_SUITE_H
#define MOE_TESTS_SUITE_H

#include <moe/moe.h>
#include <stdbool.h>

/* Each size includes the ones before it. A small run takes one type of each case. */
typedef enum suite_size { SMALL, NORMAL, LARGE } suite_size;

typedef struct suite_options {
    suite_size size;
    const char *filter; /* comma-separated texts, one of which a case's name must contain */
    int64_t random;     /* how many random cases follow the tables */
    int64_t seed;       /* of the first; the rest count up */
    bool is_unfused;    /* the device was opened with MOE_FUSE_NOTHING */
    bool verbose;       /* print a line for every case */
} suite_options;

typedef struct suite_tally {
    int passed;
    int failed;
    int skipped;
} suite_tally;

/* Prints a line for each failure and a row for each operation. */
suite_tally suite_run(moe_device *device, const suite_options *options);

const char *suite_dtype_name(moe_dtype dtype);
double suite_seconds(void); /* a monotonic clock */

#endif
