/* Enqueuing a kernel from a driver slot. */
#ifndef MOE_GPU_SUPPORT_LAUNCH_H
#define MOE_GPU_SUPPORT_LAUNCH_H

#include <stdio.h>

#include "backends/gpu/support/types.h"

namespace moe
{

inline const Device &device_of(const moe_launch *launch)
{
    return *static_cast<const Device *>(launch->device);
}

/* How many clusters a persistent kernel has, with a block on each multiprocessor that it may hold.
 * Nothing that decides the order of a sum may depend on this. */
inline int persistent_clusters(const moe_launch *launch, int cluster_size)
{
    const int64_t all = device_of(launch).multiprocessors, cap = launch->multiprocessors;
    return greater(int(cap > 0 ? lesser(cap, all) : all) / cluster_size, 1);
}

template <typename T = char>
T *scratch_of(const moe_launch *launch)
{
    if (!launch->scratch.memory)
        return nullptr;
    return reinterpret_cast<T *>(port::address(launch->scratch.memory) + launch->scratch.offset);
}

/* Turns the runtime's answer into a status, saying what failed. */
inline moe_status check(port::Error error, const char *what, moe_message *why)
{
    if (error == port::success)
        return MOE_OK;
    snprintf(why->text, sizeof why->text, "%s: %s", what, port::take_error(error));
    return MOE_ERROR_DEVICE;
}

/* A kernel takes one struct, and starts with port::enter_kernel(). */
template <typename Params>
moe_status enqueue(moe_launch *launch, void (*kernel)(Params), const Grid &grid,
                   const Params &params)
{
    return check(port::launch(device_of(launch), kernel, grid, params, launch->stream),
                 launch->kernel ? launch->kernel : "launch", launch->why);
}

} // namespace moe
#endif
