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

int check_command(char **arguments)
{
    static const char *const fusions[] = {"all", "no-epilogue", "nothing", NULL};
    static const char *const sizes[] = {"small", "normal", "large", NULL};
    const char *backend = NULL;
    const char *fusion = "all";
    const char *size = "normal";
    const char *random = NULL;
    const char *seed = NULL;
    bool if_present = false;
    moe_device_options open = {.size = sizeof open};
    suite_options suite = {0};
    /* clang-format off */
    const option options[] = {
        DEVICE_OPTIONS(&backend, &open.tier),
        {"--fusion LEVEL", "what the GEMMs may fuse: all (the default), no-epilogue or nothing", &fusion},
        {"--filter TEXT,...", "runs only the cases whose names contain one of these", &suite.filter},
        {"--size SIZE", "small, normal (the default), or large for full model shapes", &size},
        {"--random COUNT", "how many random cases follow the fixed ones; default: 24", &random},
        {"--seed FIRST", "the seed of the first random case; default: 1", &seed},
        {"--verbose", "prints every case, and not only those that fail", .flag = &suite.verbose},
        {"--if-present", "exits with 77 if the backend is absent and not in MOE_REQUIRE", .flag = &if_present},
        {0}};
    /* clang-format on */
    if (!parse_options(arguments, "moe check compares a device's results with an fp64 reference.",
                       options))
        return EXIT_SUCCESS;
    open.fusion = parse_choice("--fusion", fusion, fusions);
    suite.size = (suite_size)parse_choice("--size", size, sizes);
    suite.random = parse_count("--random", random, 24);
    suite.seed = parse_count("--seed", seed, 1);

    moe_device *device;
    moe_device_info info = {.size = sizeof info};
    const moe_status status = moe_device_open(backend, &open, &device);
    if (status == MOE_ERROR_UNAVAILABLE && if_present && backend && !is_required(backend)) {
        printf("skipped: %s\n", moe_error_get());
        return EXIT_SKIPPED;
    }
    if (status != MOE_OK || moe_device_describe(device, &info) != MOE_OK) {
        fprintf(stderr, "moe: %s\n", moe_error_get());
        return EXIT_FAILURE;
    }
    printf("libmoe %s on %s:%d (%s), tiers %s, fusion %s, size %s\n", moe_version_get(),
           info.backend, info.index, info.name, info.tiers, fusion, size);
    const suite_tally tally = suite_run(device, &suite);
    moe_device_close(device);
    printf("%d passed, %d failed, %d skipped\n", tally.passed, tally.failed, tally.skipped);
    if (tally.passed + tally.failed == 0)
        fputs("moe: no case ran\n", stderr);
    return tally.failed || !tally.passed ? EXIT_FAILURE : EXIT_SUCCESS;
}
