/* Sums of any number of spans, whose error does not grow with that number. */
#ifndef MOE_CPU_KERNELS_LONG_SUM_H
#define MOE_CPU_KERNELS_LONG_SUM_H

#include "backends/cpu/kernels/exponential.h"

static inline void span_carry(moe_real *total, moe_real *run, int64_t count)
{
    for (int64_t i = 0; i < count; i++)
        run[i] = moe_carry(&total[i], run[i]);
}

/* Add each term to `run`, and then call long_sum_count. */
typedef struct long_sum {
    moe_real run[SPAN];
    moe_real total[SPAN]; /* set once the first run is over */
    int64_t length;
    int64_t terms;
} long_sum;

static inline void long_sum_begin(long_sum *sum, int64_t length)
{
    span_zero(sum->run, length);
    sum->length = length;
    sum->terms = 0;
}

static inline void long_sum_count(long_sum *sum)
{
    if (++sum->terms == MOE_RUN_TERMS)
        span_zero(sum->total, sum->length);
    if (sum->terms % MOE_RUN_TERMS == 0)
        span_carry(sum->total, sum->run, sum->length);
}

static inline moe_real *long_sum_end(long_sum *sum)
{
    for (int64_t i = 0; sum->terms >= MOE_RUN_TERMS && i < sum->length; i++)
        sum->run[i] += sum->total[i];
    return sum->run;
}

#endif
