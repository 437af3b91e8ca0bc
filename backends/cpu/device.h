/* The CPU driver's device and memory slots. driver.h describes each. */
#ifndef MOE_CPU_DEVICE_H
#define MOE_CPU_DEVICE_H

#include "backends/cpu/cpu.h"

moe_status moe_cpu_count(void *native_context, int32_t *devices, moe_message *why);
moe_status moe_cpu_describe(void *native_context, int32_t index, moe_device_info *info,
                            moe_message *why);
moe_status moe_cpu_open(const moe_open_args *args, void **device, moe_message *why);
void moe_cpu_close(void *device);
moe_status moe_cpu_allocate(void *device, int64_t bytes, void **memory, moe_message *why);
void moe_cpu_free(void *device, void *memory);
moe_status moe_cpu_upload(moe_launch *launch, void *memory, int64_t offset, const void *host,
                          int64_t bytes);
moe_status moe_cpu_download(moe_launch *launch, void *host, void *memory, int64_t offset,
                            int64_t bytes);
moe_status moe_cpu_synchronize(moe_launch *launch);

#endif
