/* The driver's kernel slots, which driver.cu calls with the device made current. One that uses
 * scratch has a function here that says how much. */
#ifndef MOE_GPU_SLOTS_H
#define MOE_GPU_SLOTS_H

#include "backends/common/slots.h"
#include "backends/gpu/support/launch.h"

namespace moe
{

#define MOE_DECLARE_SLOT(op, slot, kernel, descriptor)                                             \
    moe_status kernel(moe_launch *launch, const descriptor &desc);
MOE_EACH_SLOT(MOE_DECLARE_SLOT)
#undef MOE_DECLARE_SLOT

bool query_row_gemm(const Device &device, const moe_row_gemm_desc &desc, moe_answer *answer);
bool query_reduce_gemm(const Device &device, const moe_reduce_gemm_desc &desc, moe_answer *answer);

/* Bit t is set if tier t has a kernel that the device can run. */
unsigned tiers_of(const Device &device);

/* Fails if the device's warps are not what the kernels expect, and takes away any matrix tier that
 * disagrees with the portable one. */
moe_status check_device(Device *device, bool log, moe_message *why);

int64_t route_scratch(const moe_route_desc &desc);
int64_t losses_scratch(const moe_losses_desc &desc);
int64_t plan_scratch(const moe_plan_desc &desc);
int64_t combine_grad_scratch(const moe_combine_grad_desc &desc);
int64_t column_sum_scratch(const Device &device, const moe_column_sum_desc &desc);

} // namespace moe
#endif
