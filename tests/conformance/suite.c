/* Walking the tables. */
#include "cases.h"

#include <stdio.h>
#include <string.h>
#include <time.h>

static const case_table random_cases = {"random", random_run};

static const case_table *const tables[] = {&route_cases,
                                           &losses_cases,
                                           &bias_cases,
                                           &plan_cases,
                                           &tiles_cases,
                                           &blocks_cases,
                                           &combine_cases,
                                           &activation_cases,
                                           &gemm_cases,
                                           &experts_cases,
                                           &layer_cases,
                                           &quantised_experts_cases,
                                           &quantised_layer_cases,
                                           &quantised_code_cases,
                                           &fp8_weight_cases,
                                           &format_cases,
                                           &format_value_cases,
                                           &adapter_cases,
                                           &fast_format_cases,
                                           &fast_value_cases,
                                           &int8_gemm_cases,
                                           &int8_experts_cases,
                                           &exchange_cases,
                                           &hard_routing_cases,
                                           &hard_toy_cases,
                                           &hard_cases,
                                           &hard_call_cases,
                                           &long_sum_cases,
                                           &fp16_range_cases,
                                           &sizes_cases,
                                           &huge_cases,
                                           &random_cases};

static const moe_dtype dtypes[] = {MOE_BF16, MOE_F32, MOE_F16, MOE_F64};

const char *suite_dtype_name(moe_dtype dtype)
{
    return dtype == MOE_F64   ? "fp64"
           : dtype == MOE_F32 ? "fp32"
           : dtype == MOE_F16 ? "fp16"
                              : "bf16";
}

double suite_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static bool matches(const char *name, const char *filter)
{
    if (!filter)
        return true;
    for (const char *part = filter;; part++) {
        const size_t length = strcspn(part, ",");
        for (const char *at = name; *at; at++)
            if (strncmp(at, part, length) == 0)
                return true;
        part += length;
        if (!*part)
            return false;
    }
}

/* The one type that a small run takes of a row; neighbouring rows take different ones. */
static moe_dtype small_dtype(const case_head *head, size_t row)
{
    while (!(head->types >> dtypes[row % COUNT(dtypes)] & 1))
        row++;
    return dtypes[row % COUNT(dtypes)];
}

typedef struct progress {
    moe_device *device;
    const suite_options *options;
    uint64_t device_dtypes;
    suite_tally tally;
    double worst;
} progress;

static void run_case(progress *p, const case_table *table, const case_head *head, moe_dtype dtype)
{
    check c = {.device = p->device, .dtype = dtype, .lacking = ALL & ~p->device_dtypes};
    c.is_unfused = p->options->is_unfused;
    c.skipped = c.lacking >> dtype & 1;
    snprintf(c.name, sizeof c.name, "%s/%s/%s", table->operation, head->name,
             suite_dtype_name(dtype));
    if (!matches(c.name, p->options->filter))
        return;
    const double start = suite_seconds();
    if (p->options->verbose) {
        printf("run  %s\n", c.name);
        fflush(stdout);
    }
    if (!c.skipped)
        check_case(&c, table->run, head);
    if (c.failed)
        p->tally.failed++;
    else if (c.skipped)
        p->tally.skipped++;
    else
        p->tally.passed++;
    p->worst = c.worst > p->worst ? c.worst : p->worst;
    if (p->options->verbose && !c.failed)
        printf("%s %s: %.2f of the bound, %.2f s\n", c.skipped ? "skip" : "ok  ", c.name, c.worst,
               suite_seconds() - start);
}

static void run_rows(progress *p, const case_table *table)
{
    for (size_t row = 0; row < table->count; row++) {
        const case_head *head = (const void *)((const char *)table->rows + row * table->row_bytes);
        for (size_t d = 0; d < COUNT(dtypes); d++)
            if (head->size <= p->options->size && head->types >> dtypes[d] & 1 &&
                (p->options->size != SMALL || dtypes[d] == small_dtype(head, row)))
                run_case(p, table, head, dtypes[d]);
    }
}

static void run_seeds(progress *p, const case_table *table)
{
    static const moe_dtype by_seed[] = {MOE_BF16, MOE_F32, MOE_F16, MOE_BF16, MOE_F32, MOE_F64};
    for (int64_t seed = p->options->seed; seed < p->options->seed + p->options->random; seed++) {
        char name[24];
        snprintf(name, sizeof name, "%lld", (long long)seed);
        run_case(p, table, &(case_head){name, ALL, p->options->size},
                 by_seed[(size_t)seed % COUNT(by_seed)]);
    }
}

suite_tally suite_run(moe_device *device, const suite_options *options)
{
    moe_device_info info = {.size = sizeof info};
    suite_tally total = {0};
    total.failed = moe_device_describe(device, &info) != MOE_OK;
    printf("%-12s %7s %7s %8s %12s %8s\n", "operation", "passed", "failed", "skipped",
           "error/bound", "seconds");
    for (size_t t = 0; t < COUNT(tables); t++) {
        const double start = suite_seconds();
        progress p = {.device = device, .options = options, .device_dtypes = info.dtypes};
        (tables[t]->rows ? run_rows : run_seeds)(&p, tables[t]);
        if (p.tally.passed + p.tally.failed + p.tally.skipped)
            printf("%-12s %7d %7d %8d %12.2f %8.1f\n", tables[t]->operation, p.tally.passed,
                   p.tally.failed, p.tally.skipped, p.worst, suite_seconds() - start);
        fflush(stdout);
        total.passed += p.tally.passed;
        total.failed += p.tally.failed;
        total.skipped += p.tally.skipped;
    }
    return total;
}
