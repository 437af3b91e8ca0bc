/* Prints how a kernel would be launched on an H100. The runtime's launch is replaced by the linker.
 */
#include <stdio.h>

#include "backends/cuda/port.h"

extern "C" cudaError_t __wrap_cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *,
                                                  void **)
{
    bool overlaps = false;
    for (unsigned i = 0; i < config->numAttrs; i++) {
        const cudaLaunchAttribute &attribute = config->attrs[i];
        if (attribute.id == cudaLaunchAttributeProgrammaticStreamSerialization)
            overlaps = attribute.val.programmaticStreamSerializationAllowed;
    }
    puts(overlaps ? "overlaps" : "serial");
    return cudaSuccess;
}

namespace
{

__global__ void kernel(int *out)
{
    moe::port::enter_kernel();
    *out = 1;
}

} // namespace

int main()
{
    moe::Device device = {};
    device.architecture = 90;
    return moe::port::launch(device, kernel, {1, 32}, static_cast<int *>(nullptr), nullptr);
}
