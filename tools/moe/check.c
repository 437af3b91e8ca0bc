/* moe check: the conformance suite on one device. */
#include "commands.h"
#include "tests/conformance/suite.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Whether MOE_REQUIRE, a comma-separated list of backends, names the device's. */
static bool is_required(const char *device)
{
    const size_t length = strcspn(device, ":");
    for (const char *list = getenv("MOE_REQUIRE"); list && *list; list += *list == ',') {
        const size_t entry = strcspn(list, ",");
        if (entry == length && strncmp(list, device, length) == 0)
            return true;
        list += entry;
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
    parse_options(arguments, (const option[]){{"--backend", &backend, NULL},
                                              {"--tier", &open.tier, NULL},
                                              {"--fusion", &fusion, NULL},
                                              {"--filter", &suite.filter, NULL},
                                              {"--size", &size, NULL},
                                              {"--random", &random, NULL},
                                              {"--seed", &seed, NULL},
                                              {"--verbose", NULL, &suite.verbose},
                                              {"--if-present", NULL, &if_present},
                                              {0}});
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
