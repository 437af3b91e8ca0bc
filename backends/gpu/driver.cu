/* The vtable: devices, memory, `query`, and the way into each kernel slot. */
#include <stdlib.h>
#include <string.h>

#include "backends/common/formats/traits.h"
#include "backends/gpu/gemm/gemm_table.h"
#include "backends/gpu/slots.h"

/* Clang's device pass would carry the vtable, as a constant, to the device. */
#ifndef MOE_PORT_DEVICE_PASS

namespace moe
{
namespace
{

constexpr int tier_count = sizeof port::tier_names / sizeof *port::tier_names;

/* Runs `body` with the device current, and leaves the caller's as it was. */
template <typename Body>
moe_status on_device(const Device &device, moe_message *why, Body body)
{
    int previous = device.index;
    moe_status status = check(port::get_device(&previous), "finding the current device", why);
    if (status == MOE_OK && previous != device.index)
        status = check(port::set_device(device.index), "selecting the device", why);
    if (status != MOE_OK)
        return status;
    status = body();
    if (previous != device.index)
        (void)port::set_device(previous);
    return status;
}

moe_status count(void *, int32_t *devices, moe_message *why)
{
    int found = 0;
    const moe_status status = check(port::count_devices(&found), "looking for devices", why);
    *devices = status == MOE_OK ? found : 0;
    if (status == MOE_OK && found == 0)
        snprintf(why->text, sizeof why->text, "no device was found");
    return *devices > 0 ? MOE_OK : MOE_ERROR_UNAVAILABLE;
}

moe_status read_device(int index, Device *device, moe_message *why)
{
    *device = {};
    device->index = index;
    const moe_status status = check(port::read_properties(device), "describing the device", why);
    device->tiers = tiers_of(*device);
    return status;
}

void list_tiers(const Device &device, moe_device_info *info)
{
    int length = 0;
    for (int tier = tier_count - 1; tier >= 0; tier--) {
        if (device.tiers >> tier & 1)
            length += snprintf(info->tiers + length, sizeof info->tiers - length, "%s%s",
                               length ? "," : "", port::tier_names[tier]);
    }
}

moe_status describe(void *, int32_t index, moe_device_info *info, moe_message *why)
{
    Device device;
    const moe_status status = read_device(index, &device, why);
    if (status != MOE_OK)
        return status;
    info->memory_bytes = device.memory_bytes;
    info->dtypes = 1 << MOE_F32 | 1 << MOE_F16 | 1 << MOE_BF16 | 1 << MOE_I32 | 1 << MOE_I64 |
                   (port::has_f64 ? 1 << MOE_F64 : 0);
    info->is_gpu = 1;
    info->compute_units = device.multiprocessors;
    info->warp_width = device.warp;
    snprintf(info->name, sizeof info->name, "%s", device.name);
    list_tiers(device, info);
    return MOE_OK;
}

moe_status open(const moe_open_args *args, void **opened, moe_message *why)
{
    Device device;
    moe_status status = read_device(args->index, &device, why);
    for (int tier = 0; args->tier && tier < tier_count; tier++) {
        if (strcmp(args->tier, port::tier_names[tier]) == 0)
            device.tiers &= (2u << tier) - 1;
    }
    if (status == MOE_OK && port::checks_itself)
        status = on_device(device, why, [&] { return check_device(&device, args->log, why); });
    for (auto table = port_row_gemms(); status == MOE_OK && *table; table++) {
        const auto check_tier = (*table)->check_tier;
        if (check_tier && (*table)->tier == best_tier(device))
            status = on_device(device, why, [&] { return check_tier(&device, args->log, why); });
    }
    if (status != MOE_OK)
        return status;
    list_tiers(device, args->info);
    *opened = malloc(sizeof device);
    if (!*opened) {
        snprintf(why->text, sizeof why->text, "out of host memory");
        return MOE_ERROR_MEMORY;
    }
    memcpy(*opened, &device, sizeof device);
    return MOE_OK;
}

moe_status allocate(void *device, int64_t bytes, void **memory, moe_message *why)
{
    return on_device(*static_cast<Device *>(device), why, [&]() -> moe_status {
        const moe_status status = check(port::allocate(memory, bytes), "allocating memory", why);
        return status == MOE_OK ? MOE_OK : MOE_ERROR_MEMORY;
    });
}

void release(void *device, void *memory)
{
    moe_message unheard;
    on_device(*static_cast<Device *>(device), &unheard,
              [&] { return check(port::release(memory), "freeing memory", &unheard); });
}

/* Waits for the stream, after whatever `start` puts on it. */
template <typename Start>
moe_status complete(moe_launch *launch, const char *what, Start start)
{
    return on_device(device_of(launch), launch->why, [&] {
        const port::Error error = start();
        return check(error != port::success ? error : port::synchronize(launch->stream), what,
                     launch->why);
    });
}

moe_status upload(moe_launch *launch, void *memory, int64_t offset, const void *host, int64_t bytes)
{
    return complete(launch, "copying to the device", [&] {
        return port::upload(port::address(memory) + offset, host, bytes, launch->stream);
    });
}

moe_status download(moe_launch *launch, void *host, void *memory, int64_t offset, int64_t bytes)
{
    return complete(launch, "copying from the device", [&] {
        return port::download(host, port::address(memory) + offset, bytes, launch->stream);
    });
}

moe_status synchronize(moe_launch *launch)
{
    return complete(launch, "waiting for the stream", [] { return port::success; });
}

int32_t can_address(void *device, void *memory, int64_t offset, int64_t bytes)
{
    return port::can_address(*static_cast<Device *>(device), memory, offset, bytes);
}

template <typename Desc>
const Desc &as(const moe_desc *head)
{
    return *reinterpret_cast<const Desc *>(head);
}

int64_t scratch_for(const Device &device, moe_op op, const moe_desc *desc)
{
    switch (op) {
    case MOE_OP_ROUTE:
        return route_scratch(as<moe_route_desc>(desc));
    case MOE_OP_LOSSES:
        return losses_scratch(as<moe_losses_desc>(desc));
    case MOE_OP_PLAN:
        return plan_scratch(as<moe_plan_desc>(desc));
    case MOE_OP_COMBINE_GRAD:
        return combine_grad_scratch(as<moe_combine_grad_desc>(desc));
    case MOE_OP_COLUMN_SUM:
        return column_sum_scratch(device, as<moe_column_sum_desc>(desc));
    default:
        return 0;
    }
}

#define NAME(op, slot, kernel, descriptor)                                                         \
    case op:                                                                                       \
        return "portable/" #kernel;

const char *kernel_for(moe_op op)
{
    switch (op) {
        MOE_EACH_SLOT(NAME)
    default:
        return nullptr;
    }
}

int32_t query(void *opened, moe_op op, const moe_desc *desc, moe_answer *answer)
{
    const Device &device = *static_cast<Device *>(opened);
    if (desc->extras & ~(known_extras | MOE_EXTRA_QUANTIZED | MOE_EXTRA_ENCODING | MOE_EXTRA_FP8 |
                         MOE_EXTRA_ADAPTER) ||
        !moe_knows_formats(op, desc))
        return 0;
    if (op == MOE_OP_ROW_GEMM)
        return query_row_gemm(device, as<moe_row_gemm_desc>(desc), answer);
    if (op == MOE_OP_REDUCE_GEMM)
        return query_reduce_gemm(device, as<moe_reduce_gemm_desc>(desc), answer);
    *answer = {kernel_for(op), scratch_for(device, op, desc)};
    return answer->kernel != nullptr;
}

template <auto Run, typename Desc>
moe_status enter(moe_launch *launch, const Desc *desc)
{
    return on_device(device_of(launch), launch->why, [&] { return Run(launch, *desc); });
}

#define FILL(op, slot, kernel, descriptor) driver.slot = enter<kernel>;

constexpr moe_driver make_driver()
{
    moe_driver driver = {};
    driver.size = sizeof driver;
    driver.name = MOE_PORT_NAME;
    driver.flags = port::driver_flags;
    driver.count = count;
    driver.describe = describe;
    driver.open = open;
    driver.close = free;
    driver.allocate = allocate;
    driver.free = release;
    driver.upload = upload;
    driver.download = download;
    driver.synchronize = synchronize;
    driver.query = query;
    driver.can_address = can_address;
    MOE_EACH_SLOT(FILL)
    return driver;
}

} // namespace
} // namespace moe

extern "C" MOE_API const moe_driver MOE_PORT_DRIVER = moe::make_driver();
#endif
