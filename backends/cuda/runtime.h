/* The host half of a port, over the CUDA runtime as of version 10.2. CoreX shares it. */
#ifndef MOE_CUDA_RUNTIME_H
#define MOE_CUDA_RUNTIME_H

#include <cuda_runtime.h>
#include <stdio.h>

#include "backends/gpu/device.h"

namespace moe::port
{

using Error = cudaError_t;
constexpr Error success = cudaSuccess;
constexpr uint64_t driver_flags = MOE_DRIVER_ADDRESSES;

/* Also clears the error, which would otherwise fail the application's next check. */
inline const char *take_error(Error error)
{
    (void)cudaGetLastError();
    return cudaGetErrorString(error);
}

inline Error count_devices(int *count)
{
    return cudaGetDeviceCount(count);
}

inline Error get_device(int *index)
{
    return cudaGetDevice(index);
}

inline Error set_device(int index)
{
    return cudaSetDevice(index);
}

/* Fills all but `index` and `tiers`. */
inline Error read_properties(Device *device)
{
    cudaDeviceProp properties;
    const Error error = cudaGetDeviceProperties(&properties, device->index);
    if (error != success)
        return error;
    device->multiprocessors = properties.multiProcessorCount;
    device->warp = properties.warpSize;
    device->shared_limit = int(properties.sharedMemPerBlockOptin);
    device->architecture = 10 * properties.major + properties.minor;
    device->memory_bytes = int64_t(properties.totalGlobalMem);
    snprintf(device->name, sizeof device->name, "%.127s", properties.name);
    return success;
}

inline Error allocate(void **memory, int64_t bytes)
{
    return cudaMalloc(memory, size_t(bytes));
}

inline Error release(void *memory)
{
    return cudaFree(memory);
}

/* The device address of a memory handle. */
inline char *address(void *memory)
{
    return static_cast<char *>(memory);
}

inline Error upload(void *to, const void *host, int64_t bytes, void *stream)
{
    return cudaMemcpyAsync(to, host, size_t(bytes), cudaMemcpyHostToDevice, cudaStream_t(stream));
}

inline Error download(void *host, const void *from, int64_t bytes, void *stream)
{
    return cudaMemcpyAsync(host, from, size_t(bytes), cudaMemcpyDeviceToHost, cudaStream_t(stream));
}

inline Error synchronize(void *stream)
{
    return cudaStreamSynchronize(cudaStream_t(stream));
}

/* False for ordinary host memory, unless the device reads that too. */
inline bool can_address(const Device &device, void *memory, int64_t offset, int64_t)
{
    cudaPointerAttributes attributes;
    if (cudaPointerGetAttributes(&attributes, address(memory) + offset) != success)
        (void)cudaGetLastError(); /* before CUDA 11, this is how host memory shows */
    else if (attributes.type != cudaMemoryTypeUnregistered)
        return true;
    int pageable = 0;
    (void)cudaDeviceGetAttribute(&pageable, cudaDevAttrPageableMemoryAccess, device.index);
    return pageable != 0;
}

} // namespace moe::port
#endif
