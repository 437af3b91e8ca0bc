/* Choosing and opening a device. */
#include "core/runtime/device.h"

#include "core/runtime/error.h"
#include "core/runtime/registry.h"
#include "core/runtime/settings.h"
#include "core/runtime/structs.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* What the caller asked for, and the environment where it did not. */
typedef struct request {
    moe_device_options options;
    const moe_settings *settings;
} request;

/* MOE_KERNELS speaks to every backend at once, so a tier that this one lacks is no error there. */
static moe_status cap_tiers(moe_device_info *info, const request *asked)
{
    const char *option = asked->options.tier;
    const int best = moe_tier_find(info->tiers, option ? option : asked->settings->tiers);
    if (best >= 0)
        memmove(info->tiers, info->tiers + best, strlen(info->tiers + best) + 1);
    else if (option)
        return moe_fail(MOE_ERROR_UNAVAILABLE, "options.tier: %s has %s, not \"%s\"", info->backend,
                        info->tiers, option);
    return MOE_OK;
}

static moe_status unavailable(const char *backend, const moe_message *why)
{
    return moe_fail(MOE_ERROR_UNAVAILABLE, "backend \"%s\": %s", backend, why->text);
}

/* Fills in the driver and the description, without opening anything. */
static moe_status identify(moe_device *device, const char *backend, int32_t index, void *native)
{
    moe_message why = {{0}};
    int32_t count = 0;
    if (!moe_driver_find(backend, &device->driver, &why) ||
        device->driver.count(native, &count, &why) != MOE_OK)
        return unavailable(backend, &why);
    if (index >= count)
        return moe_fail(MOE_ERROR_UNAVAILABLE, "backend \"%s\": no device %d, as it has only %d",
                        backend, index, count);
    device->info = (moe_device_info){.size = sizeof device->info};
    if (device->driver.describe(native, index, &device->info, &why) != MOE_OK)
        return unavailable(backend, &why);
    device->info.index = index;
    (void)snprintf(device->info.backend, sizeof device->info.backend, "%s", backend);
    return MOE_OK;
}

static moe_status start(moe_device *device, const request *asked)
{
    moe_status status = cap_tiers(&device->info, asked);
    if (status != MOE_OK)
        return status;
    char tier[sizeof device->info.tiers];
    (void)snprintf(tier, sizeof tier, "%.*s", (int)strcspn(device->info.tiers, ","),
                   device->info.tiers);
    const moe_open_args args = {device->info.index, device->log, tier,
                                asked->options.native_context, &device->info};
    moe_message why = {{0}};
    status = device->driver.open(&args, &device->state, &why);
    if (status != MOE_OK)
        return moe_fail(status, "backend \"%s\": %s", device->info.backend, why.text);
    return MOE_OK;
}

static moe_status start_named(moe_device *device, const char *name, const request *asked)
{
    const size_t length = strcspn(name, ":");
    const char *digits = name[length] ? name + length + 1 : "0";
    const size_t places = strspn(digits, "0123456789");
    if (length == 0 || length >= MOE_NAME_BYTES || places == 0 || places > 6 || digits[places])
        return moe_fail(MOE_ERROR_INVALID,
                        "backend \"%.64s\": expected a name such as \"cpu\" or \"cuda:1\"", name);
    char backend[MOE_NAME_BYTES] = {0};
    memcpy(backend, name, length);
    const moe_status status =
        identify(device, backend, (int32_t)strtol(digits, NULL, 10), asked->options.native_context);
    return status == MOE_OK ? start(device, asked) : status;
}

/* The first GPU that opens. OpenCL's CPU devices would only be slower than our own driver. */
static moe_status start_best(moe_device *device, const request *asked)
{
    const char *name;
    for (int32_t rank = 0; (name = moe_backend_ranked(rank)); rank++)
        for (int32_t i = 0; identify(device, name, i, NULL) == MOE_OK; i++)
            if (device->info.is_gpu && start(device, asked) == MOE_OK)
                return MOE_OK;
    return start_named(device, "cpu", asked);
}

static moe_status open_device(const char *name, const request *asked, moe_device **result)
{
    moe_device *device = calloc(1, sizeof *device);
    if (!device)
        return moe_fail(MOE_ERROR_MEMORY, "out of host memory");
    device->log = asked->settings->log;
    device->multiprocessors = asked->settings->multiprocessors;
    device->fusion = asked->options.fusion;
    const moe_status status = name ? start_named(device, name, asked) : start_best(device, asked);
    if (status == MOE_OK)
        *result = device;
    else
        free(device);
    return status;
}

moe_status moe_device_open(const char *name, const moe_device_options *options, moe_device **device)
{
    if (!device)
        return moe_fail(MOE_ERROR_INVALID, "device: missing");
    *device = NULL;
    moe_device_options own;
    moe_status status = moe_struct_read("options", &own, sizeof own, options);
    if (status != MOE_OK)
        return status;
    if (own.fusion < MOE_FUSE_ALL || own.fusion > MOE_FUSE_NOTHING)
        return moe_fail(MOE_ERROR_INVALID, "options.fusion: unknown value %d", own.fusion);
    if (own.reserved)
        return moe_fail(MOE_ERROR_INVALID, "options.reserved: expected 0, got %d", own.reserved);
    moe_settings settings;
    status = moe_settings_read(&settings);
    if (status != MOE_OK)
        return status;
    name = name || !*settings.backend ? name : settings.backend;
    if (own.native_context && !name)
        return moe_fail(MOE_ERROR_INVALID, "options.native_context: needs a backend's name");

    status = open_device(name, &(request){own, &settings}, device);
    if (*device && strcmp((*device)->info.backend, "cpu") != 0)
        status = open_device("cpu", &(request){.settings = &settings}, &(*device)->host);
    if (status != MOE_OK) {
        moe_device_close(*device);
        *device = NULL;
    }
    return status;
}

void moe_device_close(moe_device *device)
{
    while (device) {
        moe_device *host = device->host;
        device->driver.close(device->state);
        free(device);
        device = host;
    }
}

moe_status moe_device_describe(const moe_device *device, moe_device_info *info)
{
    if (!device)
        return moe_fail(MOE_ERROR_INVALID, "device: missing");
    return moe_struct_write("info", info, &device->info, sizeof device->info);
}
