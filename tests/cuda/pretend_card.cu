/* It stops at whatever would end a graph's capture on another stream. */
#include "tests/cuda/pretend_card.h"

#include <string.h>

#include <cuda.h>

Card card;

namespace
{

constexpr int shared_limit = 227 * 1024;

struct {
    const void *kernel;
    int bytes;
} allowed;

/* Each descriptor starts with the mark, and has the bit that some drivers wrongly set. */
constexpr uint64_t mark = 0x6d61726b6d61726b, wrong_bit = 1 << 21;
int descriptors; /* made since the last launch */

CUresult encode(CUtensorMap *map, CUtensorMapDataType, cuuint32_t, void *address)
{
    EXPECT(reinterpret_cast<uintptr_t>(address) % 16 == 0);
    *map = {{mark, wrong_bit}};
    descriptors++;
    return CUDA_SUCCESS;
}

void expect_descriptors_mended(const void *params)
{
    for (auto word = static_cast<const uint64_t *>(params); descriptors > 0; word++) {
        descriptors -= word[0] == mark;
        EXPECT(word[0] != mark || word[1] == 0);
    }
}

cudaError_t count(int objects)
{
    EXPECT(card.mode == cudaStreamCaptureModeRelaxed);
    card.objects += objects;
    return cudaSuccess;
}

} // namespace

extern "C" {

cudaError_t __wrap_cudaGetDevice(int *index)
{
    *index = 0;
    return cudaSuccess;
}

cudaError_t __wrap_cudaGetDeviceProperties(cudaDeviceProp *properties, int)
{
    *properties = {};
    properties->major = card.architecture / 10;
    properties->minor = card.architecture % 10;
    properties->multiProcessorCount = card.multiprocessors;
    properties->warpSize = 32;
    properties->sharedMemPerBlockOptin = shared_limit;
    return cudaSuccess;
}

cudaError_t __wrap_cudaGetDeviceProperties_v2(cudaDeviceProp *properties, int index)
{
    return __wrap_cudaGetDeviceProperties(properties, index);
}

/* One for which CUTLASS does not clear that bit. */
cudaError_t __wrap_cudaDriverGetVersion(int *version)
{
    *version = 13020;
    return cudaSuccess;
}

cudaError_t __wrap_cudaGetLastError()
{
    return cudaSuccess;
}

cudaError_t __wrap_cudaFuncSetAttribute(const void *kernel, cudaFuncAttribute attribute, int value)
{
    if (attribute == cudaFuncAttributeMaxDynamicSharedMemorySize)
        allowed = {kernel, value};
    EXPECT(allowed.bytes <= shared_limit);
    return cudaSuccess;
}

cudaError_t __wrap_cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *kernel,
                                       void **arguments)
{
    if (card.architecture == 100)
        expect_descriptors_mended(arguments[0]);
    descriptors = 0;
    const dim3 grid = config->gridDim;
    card.launches++;
    card.last = {kernel, config->stream, int(grid.x * grid.y * grid.z), 1, false};
    for (unsigned i = 0; i < config->numAttrs; i++) {
        const cudaLaunchAttribute &attribute = config->attrs[i];
        if (attribute.id == cudaLaunchAttributeProgrammaticStreamSerialization)
            card.last.overlaps = attribute.val.programmaticStreamSerializationAllowed;
        if (attribute.id == cudaLaunchAttributeClusterDimension)
            card.last.cluster = int(attribute.val.clusterDim.x);
    }
    EXPECT(config->stream && card.last.blocks > 0 && grid.x % card.last.cluster == 0);
    EXPECT(int(config->dynamicSmemBytes) <= (kernel == allowed.kernel ? allowed.bytes : 48 * 1024));
    return cudaSuccess;
}

/* CUTLASS launches a kernel that has no cluster with <<<>>>. That becomes this call, or from CUDA
 * 13 on the next two. */
cudaError_t __wrap_cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments,
                                    size_t shared, cudaStream_t stream)
{
    const cudaLaunchConfig_t config = {grid, block, shared, stream, nullptr, 0};
    return __wrap_cudaLaunchKernelExC(&config, kernel, arguments);
}

cudaError_t __wrap___cudaGetKernel(const void **handle, const void *kernel)
{
    *handle = kernel;
    return cudaSuccess;
}

cudaError_t __wrap___cudaLaunchKernel(const void *handle, dim3 grid, dim3 block, void **arguments,
                                      size_t shared, cudaStream_t stream)
{
    return __wrap_cudaLaunchKernel(handle, grid, block, arguments, shared, stream);
}

cudaError_t __wrap_cudaGetDriverEntryPoint(const char *name, void **function, unsigned long long,
                                           cudaDriverEntryPointQueryResult *result)
{
    EXPECT(strcmp(name, "cuTensorMapEncodeTiled") == 0);
    *function = reinterpret_cast<void *>(encode);
    if (result)
        *result = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}

cudaError_t __wrap_cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned,
                                                    unsigned long long flags,
                                                    cudaDriverEntryPointQueryResult *result)
{
    return __wrap_cudaGetDriverEntryPoint(name, function, flags, result);
}

cudaError_t __wrap_cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode *mode)
{
    const cudaStreamCaptureMode previous = card.mode;
    card.mode = *mode;
    *mode = previous;
    return cudaSuccess;
}

cudaError_t __wrap_cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags)
{
    EXPECT(flags == cudaStreamNonBlocking);
    *stream = cudaStream_t(on_card(1));
    return count(1);
}

cudaError_t __wrap_cudaStreamSynchronize(cudaStream_t stream)
{
    EXPECT(stream);
    return count(0);
}

cudaError_t __wrap_cudaStreamDestroy(cudaStream_t)
{
    return count(-1);
}

cudaError_t __wrap_cudaMalloc(void **memory, size_t)
{
    EXPECT(!card.has_pool);
    *memory = on_card(1);
    return count(1);
}

cudaError_t __wrap_cudaFree(void *)
{
    EXPECT(!card.has_pool);
    return count(-1);
}

cudaError_t __wrap_cudaMallocAsync(void **memory, size_t, cudaStream_t stream)
{
    EXPECT(stream);
    if (!card.has_pool)
        return cudaErrorNotSupported;
    *memory = on_card(1);
    return count(1);
}

cudaError_t __wrap_cudaFreeAsync(void *, cudaStream_t stream)
{
    EXPECT(stream && card.has_pool);
    return count(-1);
}

cudaError_t __wrap_cudaMemcpyAsync(void *to, const void *, size_t bytes, cudaMemcpyKind kind,
                                   cudaStream_t stream)
{
    EXPECT(stream);
    for (size_t i = 0; card.gives_noise && kind == cudaMemcpyDeviceToHost && i < bytes; i++)
        static_cast<char *>(to)[i] = char(i % 251);
    return cudaSuccess;
}
}
