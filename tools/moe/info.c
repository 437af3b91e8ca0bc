/* moe info: the drivers and their devices. */
#include "commands.h"
#include "tests/conformance/suite.h"

#include <stdio.h>
#include <stdlib.h>

static void print_device(const char *name, const moe_device_info *info)
{
    printf("  %s  %s\n    %d compute units", name, info->name, info->compute_units);
    if (info->warp_width)
        printf(", warps of %d", info->warp_width);
    printf(", %.1f GiB\n    types", (double)info->memory_bytes / (1 << 30));
    for (moe_dtype dtype = MOE_F32; dtype <= MOE_BF16; dtype++)
        if (info->dtypes >> dtype & 1)
            printf(" %s", suite_dtype_name(dtype));
    printf("\n    tiers %s\n", info->tiers);
}

static bool describe(const char *name, moe_device_info *info)
{
    moe_device *device;
    *info = (moe_device_info){.size = sizeof *info};
    if (moe_device_open(name, NULL, &device) != MOE_OK)
        return false;
    const moe_status status = moe_device_describe(device, info);
    moe_device_close(device);
    return status == MOE_OK;
}

int64_t host_memory_bytes(void)
{
    moe_device_info info;
    return describe("cpu", &info) && info.memory_bytes ? info.memory_bytes : INT64_MAX;
}

int info_command(char **arguments)
{
    bool targets = false;
    moe_device_info info;
    const option options[] = {{"--targets",
                               "prints only a line for each device, with its tiers, for scripts",
                               .flag = &targets},
                              {0}};
    if (!parse_options(arguments, "moe info lists the backends and their devices.", options))
        return EXIT_SUCCESS;
    if (!targets)
        printf("libmoe %s\n", moe_version_get());
    for (int32_t b = 0; b < moe_backend_count(); b++) {
        moe_backend_info backend = {.size = sizeof backend};
        if (moe_backend_describe(b, &backend) != MOE_OK) {
            fprintf(stderr, "moe: %s\n", moe_error_get());
            return EXIT_FAILURE;
        }
        if (!targets)
            printf("%s%s%s\n", backend.name, backend.devices ? "" : ": ", backend.reason);
        for (int index = 0; index < backend.devices; index++) {
            char name[sizeof backend.name + 16];
            snprintf(name, sizeof name, "%s:%d", backend.name, index);
            const bool opened = describe(name, &info);
            if (opened && targets)
                printf("%s %s\n", name, info.tiers);
            else if (opened)
                print_device(name, &info);
            else if (!targets)
                printf("  %s  cannot be opened: %s\n", name, moe_error_get());
        }
    }
    if (!targets && describe(NULL, &info))
        printf("default: %s:%d\n", info.backend, info.index);
    else if (!targets)
        printf("default: none, as %s\n", moe_error_get());
    return EXIT_SUCCESS;
}
