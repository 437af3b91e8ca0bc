/* Printing a benchmark's results, for people and as JSON. */
#include "bench.h"

#include <math.h>
#include <stdio.h>

enum { BAR_WIDTH = 40 };

static const char *const directions[] = {"forward", "backward"};

static double mebibytes(int64_t bytes)
{
    return (double)bytes / (1 << 20);
}

static bool was_busy(const report *r)
{
    return r->measured.was_busy || r->ceiling.was_busy;
}

static const char busy_warning[] =
    "Warning: the processors were busy, so these times are unreliable and no shares are given.\n";

/* A rate far above its ceiling was not limited by it, as when the operands fit in a cache. */
static void print_share(const report *r, double rate, double ceiling)
{
    if (!was_busy(r))
        printf(rate > 1.5 * ceiling ? " (over)" : " (%3.0f%%)", 100 * rate / ceiling);
}

/* `usual`, or as many more as show two digits of a small rate. */
static int decimals(double rate, int usual)
{
    const int needed = rate > 0 ? 1 - (int)floor(log10(fmin(rate, 1e9))) : 0;
    return needed > usual ? needed : usual;
}

static void print_speed(const report *r, int d)
{
    const timing *t = &r->measured.direction[d];
    printf("%-9s %10.3f ms", directions[d], 1e3 * t->seconds);
    if (r->flops[d] > 0) {
        const double teraflops = 1e-12 * r->flops[d] / t->seconds;
        printf("  %8.*f TFLOP/s", decimals(teraflops, 3), teraflops);
        print_share(r, r->flops[d] / t->seconds, r->ceiling.flops);
    }
    const double gigabytes = 1e-9 * r->bytes[d] / t->seconds;
    printf("  %7.*f GB/s", decimals(gigabytes, 1), gigabytes);
    print_share(r, r->bytes[d] / t->seconds, r->ceiling.bytes);
    printf("  workspace %.1f MiB\n", mebibytes(t->workspace));
}

static void print_ceilings(const report *r)
{
    const double teraflops = 1e-12 * r->ceiling.flops;
    const double gigabytes = 1e-9 * r->ceiling.bytes;
    printf("Shares are of libmoe's own ");
    if (r->ceiling.flops > 0)
        printf("dense GEMM (%.*f TFLOP/s) and ", decimals(teraflops, 3), teraflops);
    printf("copy (%.*f GB/s) here.\n", decimals(gigabytes, 1), gigabytes);
}

static void print_load(const report *r)
{
    const measurement *m = &r->measured;
    printf("\nrows for each expert (the busiest has %.0f; %lld have any)\n", m->busiest,
           (long long)m->experts_used);
    for (int bar = 0; bar < m->bar_count; bar++)
        printf("  %5lld-%-5lld %9.1f %.*s\n", (long long)(bar * r->shape.experts / m->bar_count),
               (long long)((bar + 1) * r->shape.experts / m->bar_count - 1), m->load[bar],
               (int)lround(BAR_WIDTH * m->load[bar] / m->busiest),
               "########################################");
}

void print_report(const report *r)
{
    const measurement *m = &r->measured;
    const int ran = m->direction[1].seconds > 0 ? 2 : 1;
    printf("%s:%d (%s), tiers %s\n", r->device.backend, r->device.index, r->device.name,
           r->device.tiers);
    if (r->threads)
        printf("%d threads; ", r->threads);
    printf("%s %s in %s", r->model, r->operation, suite_dtype_name(r->dtype));
    if (r->weights)
        printf(", with %s weights", r->weights);
    printf(": T %lld, H %lld, I %lld, E %lld, k %d\n\n", (long long)r->shape.tokens,
           (long long)r->shape.hidden, (long long)r->shape.width, (long long)r->shape.experts,
           r->shape.top_k);
    for (int d = 0; d < ran; d++)
        print_speed(r, d);
    if (was_busy(r))
        fputs(busy_warning, stdout);
    else
        print_ceilings(r);
    if (r->is_cold)
        printf("The caches were emptied before each call, so weights came from memory.\n");
    if (m->saved)
        printf("Kept for backward: %.1f MiB.\n", mebibytes(m->saved));

    printf("\ntime for each kernel, its launch and a wait included\n");
    for (int d = 0; d < ran; d++)
        for (int i = 0; i < m->direction[d].kernel_count; i++) {
            const kernel_time *k = &m->direction[d].kernels[i];
            printf("  %-9s %-20s %-32s %10.3f ms\n", directions[d], k->step, k->kernel,
                   1e3 * k->seconds);
        }
    printf("\n%-42s %9s %9s %10s\n", "verified against fp64, on samples", "error", "bound", "norm");
    for (int i = 0; i < m->result_count; i++)
        printf("  %-40s %9.1e %9.0e %10.4g\n", m->results[i].name, m->results[i].error,
               m->results[i].bound, m->results[i].norm);
    if (m->bar_count)
        print_load(r);
}

static void print_text(const char *key, const char *text)
{
    printf("\"%s\": \"", key);
    for (; *text; text++)
        if (*text == '"' || *text == '\\' || (unsigned char)*text < ' ')
            printf("\\u%04x", *text);
        else
            putchar(*text);
    printf("\", ");
}

static void print_json_direction(const report *r, int d)
{
    const timing *t = &r->measured.direction[d];
    const char *name = directions[d];
    if (t->seconds == 0) {
        printf("\"%s_ms\": null, ", name);
        return;
    }
    printf("\"%s_ms\": %.6g, \"%s_tflops\": %.6g, \"%s_gbps\": %.6g, ", name, 1e3 * t->seconds,
           name, 1e-12 * r->flops[d] / t->seconds, name, 1e-9 * r->bytes[d] / t->seconds);
    printf("\"%s_workspace_bytes\": %lld, \"%s_kernels\": [", name, (long long)t->workspace, name);
    for (int i = 0; i < t->kernel_count; i++) {
        printf("%s{", i ? ", " : "");
        print_text("step", t->kernels[i].step);
        print_text("kernel", t->kernels[i].kernel);
        printf("\"ms\": %.6g}", 1e3 * t->kernels[i].seconds);
    }
    printf("], ");
}

void print_json(const report *r)
{
    const measurement *m = &r->measured;
    printf("{");
    print_text("backend", r->device.backend);
    print_text("device", r->device.name);
    print_text("tiers", r->device.tiers);
    print_text("model", r->model);
    print_text("op", r->operation);
    print_text("dtype", suite_dtype_name(r->dtype));
    print_text("weights", r->weights ? r->weights : suite_dtype_name(r->dtype));
    printf("\"tokens\": %lld, \"hidden\": %lld, \"intermediate\": %lld, \"experts\": %lld, "
           "\"top_k\": %d, ",
           (long long)r->shape.tokens, (long long)r->shape.hidden, (long long)r->shape.width,
           (long long)r->shape.experts, r->shape.top_k);
    printf("\"threads\": %d, \"cold\": %s, \"busy\": %s, ", r->threads,
           r->is_cold ? "true" : "false", was_busy(r) ? "true" : "false");
    for (int d = 0; d < 2; d++)
        print_json_direction(r, d);
    printf(
        "\"ceiling_tflops\": %.6g, \"ceiling_gbps\": %.6g, \"saved_bytes\": %lld, \"results\": [",
        1e-12 * r->ceiling.flops, 1e-9 * r->ceiling.bytes, (long long)m->saved);
    for (int i = 0; i < m->result_count; i++) {
        printf("%s{", i ? ", " : "");
        print_text("name", m->results[i].name);
        printf("\"error\": %.3g, \"bound\": %g, \"norm\": %.6g}", m->results[i].error,
               m->results[i].bound, m->results[i].norm);
    }
    printf("], \"load\": [");
    for (int bar = 0; bar < m->bar_count; bar++)
        printf("%s%.6g", bar ? ", " : "", m->load[bar]);
    printf("]}\n");
}
