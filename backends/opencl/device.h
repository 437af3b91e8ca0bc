/* OpenCL's devices and their memory: the slots of moe_driver that run no kernel. */
#ifndef MOE_OPENCL_DEVICE_H
#define MOE_OPENCL_DEVICE_H

#include "backends/opencl/state.h"

/* The caller's queue, or the device's own. */
moe_status find_queue(const moe_launch *launch, cl_command_queue *queue);

moe_status device_count(void *context, int32_t *devices, moe_message *why);
moe_status device_describe(void *context, int32_t index, moe_device_info *info, moe_message *why);
moe_status device_open(const moe_open_args *args, void **opened, moe_message *why);
void device_close(void *opened);
moe_status device_allocate(void *opened, int64_t bytes, void **memory, moe_message *why);
void device_free(void *opened, void *memory);
moe_status device_upload(moe_launch *launch, void *memory, int64_t offset, const void *host,
                         int64_t bytes);
moe_status device_download(moe_launch *launch, void *host, void *memory, int64_t offset,
                           int64_t bytes);
moe_status device_synchronize(moe_launch *launch);
int32_t device_can_address(void *opened, void *memory, int64_t offset, int64_t bytes);

#endif
