/* moe check: the conformance suite on one device. */
#include "commands.h"
#include "tests/conformance/suite.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

static bool is_named(const char *word, size_t length, const char *device)
{
    return strcspn(device, ":") == length && strncasecmp(word, device, length) == 0;
}

static bool is_backend(const char *word, size_t length)
{
    moe_backend_info info = {.size = sizeof info};
    for (int32_t b = 0; b < moe_backend_count(); b++)
        if (moe_backend_describe(b, &info) == MOE_OK && is_named(word, length, info.name))
            return true;
    return false;
}

/* Whether MOE_REQUIRE, a comma-separated list of backends, names the device's. */
static bool is_required(const char *device)
{
    static const char gaps[] = ", \t\r\n";
    for (const char *list = getenv("MOE_REQUIRE"); list && *(list += strspn(list, gaps));) {
        const size_t length = strcspn(list, gaps);
        if (is_named(list, length, device))
            return true;
        if (!is_backend(list, length))
            usage_error("MOE_REQUIRE names %.*s, which is no backend", (int)length, list);
        list += length;
    }
    return false;
}

static const char *const fusions[] = {"all", "no-epilogue", "nothing", NULL};
static const char *const sizes[] = {"small", "normal", "large", NULL};

typedef struct request {
    const char *backend;
    bool if_present;
    moe_device_options open;
    suite_options suite;
} request;

/* Returns the exit status. `info` is filled in if the device opens. */
static int check_device(const request *r, moe_device_info *info)
{
    moe_device *device;
    info->size = sizeof *info;
    const moe_status status = moe_device_open(r->backend, &r->open, &device);
    if (status == MOE_ERROR_UNAVAILABLE && r->if_present && r->backend &&
        !is_required(r->backend)) {
        printf("skipped: %s\n", moe_error_get());
        return EXIT_SKIPPED;
    }
    if (status != MOE_OK || moe_device_describe(device, info) != MOE_OK) {
        fprintf(stderr, "moe: %s\n", moe_error_get());
        return EXIT_FAILURE;
    }
    printf("libmoe %s on %s:%d (%s), tiers %s, fusion %s, size %s\n", moe_version_get(),
           info->backend, info->index, info->name, info->tiers, fusions[r->open.fusion],
           sizes[r->suite.size]);
    const suite_tally tally = suite_run(device, &r->suite);
    moe_device_close(device);
    printf("%d passed, %d failed, %d skipped\n", tally.passed, tally.failed, tally.skipped);
    if (tally.passed + tally.failed == 0)
        fputs("moe: no case ran\n", stderr);
    return tally.failed || !tally.passed ? EXIT_FAILURE : EXIT_SUCCESS;
}

/* A training step on the device's best tier: of bench's own model, or of a toy. */
static bool benchmark(const moe_device_info *info, suite_size size)
{
    char backend[sizeof info->backend + 32], tier[sizeof info->tiers + 16];
    snprintf(backend, sizeof backend, "--backend=%s:%d", info->backend, info->index);
    snprintf(tier, sizeof tier, "--tier=%.*s", (int)strcspn(info->tiers, ","), info->tiers);
    char *usual[] = {backend, tier, NULL};
    char *toy[] = {backend, tier, "--tokens=64", "--hidden=128", "--intermediate=64", NULL};
    record_section("benchmark", "");
    return bench_command(size == SMALL ? toy : usual) == EXIT_SUCCESS;
}

/* The suite runs on each tier in turn, which tells a fault in one from a fault in all. */
static int write_report(request *r, const char *path)
{
    moe_device_info best = {0};
    if (!record_start(path))
        return EXIT_FAILURE;
    r->suite.verbose = true; /* so that a crash names its case */
    record_section("check", "");
    int status = check_device(r, &best);
    for (const char *rest = best.tiers; (rest = strchr(rest, ','));) {
        char tier[sizeof best.tiers];
        rest++;
        snprintf(tier, sizeof tier, "%.*s", (int)strcspn(rest, ","), rest);
        request lower = *r;
        lower.open.tier = tier;
        record_section("check on tier ", tier);
        if (check_device(&lower, &(moe_device_info){0}) != EXIT_SUCCESS)
            status = EXIT_FAILURE;
    }
    if (*best.tiers && !benchmark(&best, r->suite.size))
        status = EXIT_FAILURE;
    record_end(path, status == EXIT_SUCCESS);
    return status;
}

int check_command(char **arguments)
{
    request r = {.open.size = sizeof r.open};
    const char *report = NULL;
    const char *fusion = "all";
    const char *size = "normal";
    const char *random = NULL;
    const char *seed = NULL;
    /* clang-format off */
    const option options[] = {
        DEVICE_OPTIONS(&r.backend, &r.open.tier),
        {"--fusion LEVEL", "what the GEMMs may fuse: all (the default), no-epilogue or nothing", &fusion},
        {"--filter TEXT,...", "runs only the cases whose names contain one of these", &r.suite.filter},
        {"--size SIZE", "small, normal (the default), or large for full model shapes", &size},
        {"--random COUNT", "how many random cases follow the fixed ones; default: 24", &random},
        {"--seed FIRST", "the seed of the first random case; default: 1", &seed},
        {"--verbose", "prints every case, and not only those that fail", .flag = &r.suite.verbose},
        {"--if-present", "exits with 77 if the backend is absent and not in MOE_REQUIRE", .flag = &r.if_present},
        {"--report FILE", "checks every tier, and writes the results, versions and a benchmark", &report},
        {0}};
    /* clang-format on */
    if (!parse_options(arguments, "moe check compares a device's results with an fp64 reference.",
                       options))
        return EXIT_SUCCESS;
    r.open.fusion = parse_choice("--fusion", fusion, fusions);
    r.suite.is_unfused = r.open.fusion == MOE_FUSE_NOTHING;
    r.suite.size = (suite_size)parse_choice("--size", size, sizes);
    r.suite.random = parse_count("--random", random, 24);
    r.suite.seed = parse_count("--seed", seed, 1);

    return report ? write_report(&r, report) : check_device(&r, &(moe_device_info){0});
}
