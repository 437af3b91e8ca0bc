/* Device memory, copies and waiting, for programs with no vendor header. */
#include "core/runtime/device.h"
#include "core/runtime/error.h"
#include "core/runtime/tensor.h"

#include <inttypes.h>

static moe_status report(const moe_device *device, moe_status status, const moe_message *why)
{
    return status == MOE_OK ? MOE_OK : moe_fail(status, "%s: %s", device->info.backend, why->text);
}

moe_status moe_device_synchronize(moe_device *device, void *stream)
{
    if (!device)
        return moe_fail(MOE_ERROR_INVALID, "device: missing");
    moe_message why = {{0}};
    moe_launch launch = {.device = device->state, .stream = stream, .why = &why};
    return report(device, device->driver.synchronize(&launch), &why);
}

moe_status moe_memory_allocate(moe_device *device, int64_t bytes, void **memory)
{
    if (!device || !memory)
        return moe_fail(MOE_ERROR_INVALID, "%s: missing", device ? "memory" : "device");
    *memory = NULL;
    if (bytes < 0)
        return moe_fail(MOE_ERROR_INVALID, "bytes: expected 0 or more, got %" PRId64, bytes);
    if (bytes == 0)
        return MOE_OK;
    moe_message why = {{0}};
    return report(device, device->driver.allocate(device->state, bytes, memory, &why), &why);
}

void moe_memory_free(moe_device *device, void *memory)
{
    if (device && memory)
        device->driver.free(device->state, memory);
}

static moe_status check_copy(const moe_device *device, void *memory, int64_t offset,
                             const void *host, int64_t bytes)
{
    if (!device)
        return moe_fail(MOE_ERROR_INVALID, "device: missing");
    if (offset < 0 || bytes < 0 || offset > INT64_MAX - bytes)
        return moe_fail(MOE_ERROR_INVALID,
                        "offset and bytes: %" PRId64 " and %" PRId64 " are no range", offset,
                        bytes);
    if (bytes > 0 && (!memory || !host))
        return moe_fail(MOE_ERROR_INVALID, "%s: missing", memory ? "host" : "memory");
    if (bytes > 0 && device->driver.can_address &&
        !device->driver.can_address(device->state, memory, offset, bytes))
        return moe_fail(MOE_ERROR_INVALID, "memory: %s cannot address it", device->info.backend);
    return MOE_OK;
}

moe_status moe_memory_upload(moe_device *device, void *stream, void *memory, int64_t offset,
                             const void *host, int64_t bytes)
{
    const moe_status status = check_copy(device, memory, offset, host, bytes);
    if (status != MOE_OK || bytes == 0)
        return status;
    moe_message why = {{0}};
    moe_launch launch = {.device = device->state, .stream = stream, .why = &why};
    return report(device, device->driver.upload(&launch, memory, offset, host, bytes), &why);
}

moe_status moe_memory_download(moe_device *device, void *stream, void *host, void *memory,
                               int64_t offset, int64_t bytes)
{
    const moe_status status = check_copy(device, memory, offset, host, bytes);
    if (status != MOE_OK || bytes == 0)
        return status;
    moe_message why = {{0}};
    moe_launch launch = {.device = device->state, .stream = stream, .why = &why};
    return report(device, device->driver.download(&launch, host, memory, offset, bytes), &why);
}

int32_t moe_dtype_bits(moe_dtype dtype)
{
    if (dtype < MOE_F32 || dtype > MOE_U8)
        return 0;
    return dtype == MOE_E2M1 ? 4 : 8 * (int32_t)moe_dtype_bytes(dtype);
}

int64_t moe_tensor_bytes(const moe_tensor *tensor)
{
    if (!tensor || !moe_present(tensor))
        return tensor ? 0 : -1;
    if (!moe_dtype_bits(tensor->dtype) || tensor->rank < 0 || tensor->rank > MOE_MAX_RANK ||
        moe_is_too_large(tensor))
        return -1;
    for (int i = 0; i < tensor->rank; i++)
        if (tensor->shape[i] < 0 || (tensor->shape[i] > 1 && tensor->stride[i] < 0))
            return -1;
    return moe_elements(tensor) ? moe_span_bytes(tensor) : 0;
}

moe_status moe_tensor_allocate(moe_device *device, void *stream, moe_tensor *tensor,
                               const void *host)
{
    const int64_t bytes = moe_tensor_bytes(tensor);
    if (bytes < 0)
        return moe_fail(MOE_ERROR_INVALID, "tensor: %s",
                        tensor ? "expected a known type, and a rank, lengths and strides in range"
                               : "missing");
    void *memory = NULL;
    moe_status status = moe_memory_allocate(device, bytes, &memory);
    if (status == MOE_OK && host)
        status = moe_memory_upload(device, stream, memory, 0, host, bytes);
    if (status != MOE_OK) {
        moe_memory_free(device, memory);
        return status;
    }
    tensor->memory = memory;
    tensor->offset = 0;
    return MOE_OK;
}
