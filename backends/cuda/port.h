/* NVIDIA's port of backends/gpu. docs/porting.md lists what a port supplies. */
#ifndef MOE_CUDA_PORT_H
#define MOE_CUDA_PORT_H

#include "backends/cuda/intrinsics.h"
#include "backends/cuda/runtime.h"

#ifndef MOE_CUDA_NEWEST /* the newest architecture that the kernels are compiled for */
#define MOE_CUDA_NEWEST 0
#endif

#define MOE_PORT_NAME "cuda"
#define MOE_PORT_DRIVER moe_driver_cuda_v1

namespace moe::port
{

constexpr bool has_f64 = true;
constexpr bool checks_itself = false;

enum { tier_sm80 = 1, tier_cutlass = 2, tier_sm90 = 3 };
constexpr const char *tier_names[] = {"portable", "sm80", "cutlass", "sm90"};

/* In tables.cu, as the shared kernels are not told what else is built. */
bool has_cutlass_for(const Device &device);

inline bool runs_tier(const Device &device, int tier)
{
    if (tier == tier_cutlass)
        return has_cutlass_for(device);
    /* Code for sm_90a runs on no later architecture. */
    return tier == tier_sm90 ? device.architecture == 90 : device.architecture >= 80;
}

/* From sm_90 on, a kernel may start while the one before it drains, provided that it then waits:
 * see enter_kernel. Such a device runs code for an older architecture, which cannot wait, exactly
 * when the build has nothing newer. */
inline bool overlaps_launches(const Device &device)
{
    return device.architecture >= 90 && MOE_CUDA_NEWEST >= 90;
}

template <typename Params>
Error launch(const Device &device, void (*kernel)(Params), const Grid &grid, const Params &params,
             void *stream)
{
    const void *function = reinterpret_cast<const void *>(kernel);
    if (grid.shared_bytes > portable_shared_bytes) {
        const Error error = cudaFuncSetAttribute(
            function, cudaFuncAttributeMaxDynamicSharedMemorySize, grid.shared_bytes);
        if (error != success)
            return error;
    }
    cudaLaunchAttribute attributes[2] = {};
    attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[0].val.programmaticStreamSerializationAllowed = overlaps_launches(device);
    attributes[1].id = cudaLaunchAttributeClusterDimension;
    attributes[1].val.clusterDim = {unsigned(grid.cluster), 1, 1};

    cudaLaunchConfig_t config = {};
    config.gridDim = dim3(unsigned(grid.blocks), unsigned(grid.blocks_y));
    config.blockDim = dim3(unsigned(grid.threads));
    config.dynamicSmemBytes = size_t(grid.shared_bytes);
    config.stream = cudaStream_t(stream);
    config.attrs = attributes;
    config.numAttrs = device.architecture < 90 ? 0 : grid.cluster > 1 ? 2 : 1;
    void *arguments[] = {const_cast<Params *>(&params)};
    return cudaLaunchKernelExC(&config, function, arguments);
}

} // namespace moe::port
#endif
