/* The host half of a port, over the HIP runtime. */
#ifndef MOE_HIP_RUNTIME_H
#define MOE_HIP_RUNTIME_H

#include <hip/hip_runtime.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backends/gpu/device.h"

#define MOE_PORT_NAME "hip"
#define MOE_PORT_DRIVER moe_driver_hip_v1

namespace moe::port
{

constexpr bool has_f64 = true;
constexpr bool checks_itself = true;
constexpr uint64_t driver_flags = MOE_DRIVER_ADDRESSES;

enum { tier_wmma = 1, tier_mfma = 2 };
constexpr const char *tier_names[] = {"portable", "wmma", "mfma"};

/* The architecture is the target's name read as a hexadecimal number. */
inline bool runs_tier(const Device &device, int tier)
{
    const int target = device.architecture;
    if (tier == tier_mfma)
        return target == 0x90a || target == 0x942 || target == 0x950;
    return (target >= 0x1100 && target <= 0x1103) || (target >= 0x1150 && target <= 0x1153) ||
           target == 0x1200 || target == 0x1201;
}

using Error = hipError_t;
constexpr Error success = hipSuccess;

/* Also clears the error, which would otherwise fail the application's next check. */
inline const char *take_error(Error error)
{
    (void)hipGetLastError();
    return hipGetErrorString(error);
}

inline Error count_devices(int *count)
{
    return hipGetDeviceCount(count);
}

inline Error get_device(int *index)
{
    return hipGetDevice(index);
}

inline Error set_device(int index)
{
    return hipSetDevice(index);
}

inline Error read_properties(Device *device)
{
    hipDeviceProp_t properties = {};
    const Error error = hipGetDeviceProperties(&properties, device->index);
    if (error != success)
        return error;
    device->multiprocessors = properties.multiProcessorCount;
    device->warp = properties.warpSize;
    device->shared_limit = int(properties.sharedMemPerBlock);
    if (strncmp(properties.gcnArchName, "gfx", 3) == 0)
        device->architecture = int(strtol(properties.gcnArchName + 3, nullptr, 16));
    device->memory_bytes = int64_t(properties.totalGlobalMem);
    snprintf(device->name, sizeof device->name, "%.90s %.36s", properties.name,
             properties.gcnArchName);
    return success;
}

inline Error allocate(void **memory, int64_t bytes)
{
    return hipMalloc(memory, size_t(bytes));
}

inline Error release(void *memory)
{
    return hipFree(memory);
}

inline char *address(void *memory)
{
    return static_cast<char *>(memory);
}

inline Error upload(void *to, const void *host, int64_t bytes, void *stream)
{
    return hipMemcpyAsync(to, host, size_t(bytes), hipMemcpyHostToDevice, hipStream_t(stream));
}

inline Error download(void *host, const void *from, int64_t bytes, void *stream)
{
    return hipMemcpyAsync(host, from, size_t(bytes), hipMemcpyDeviceToHost, hipStream_t(stream));
}

inline Error synchronize(void *stream)
{
    return hipStreamSynchronize(hipStream_t(stream));
}

/* Ordinary host memory is an error before ROCm 6, and belongs to no device from then on. The device
 * address does not tell, as a thread that has not used the device yet may be given none. */
inline bool can_address(const Device &device, void *memory, int64_t offset, int64_t)
{
    hipPointerAttribute_t attributes = {};
    if (hipPointerGetAttributes(&attributes, address(memory) + offset) == success &&
        attributes.device >= 0)
        return true;
    int pageable = 0;
    (void)hipDeviceGetAttribute(&pageable, hipDeviceAttributePageableMemoryAccess, device.index);
    (void)hipGetLastError();
    return pageable != 0;
}

template <typename Params>
Error launch(const Device &, void (*kernel)(Params), const Grid &grid, const Params &params,
             void *stream)
{
    void *arguments[] = {const_cast<Params *>(&params)};
    return hipLaunchKernel(reinterpret_cast<const void *>(kernel),
                           dim3(unsigned(grid.blocks), unsigned(grid.blocks_y)),
                           dim3(unsigned(grid.threads)), arguments, size_t(grid.shared_bytes),
                           hipStream_t(stream));
}

} // namespace moe::port
#endif
