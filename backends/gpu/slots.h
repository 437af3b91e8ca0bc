/* The driver's kernel slots, which driver.cu calls with the device made current. One that uses
 * scratch has a function here that says how much. */
#ifndef MOE_GPU_SLOTS_H
#define MOE_GPU_SLOTS_H

#include "backends/gpu/support/launch.h"

namespace moe
{

bool query_row_gemm(const Device &device, const moe_row_gemm_desc &desc, moe_answer *answer);
bool query_reduce_gemm(const Device &device, const moe_reduce_gemm_desc &desc, moe_answer *answer);
moe_status row_gemm(moe_launch *launch, const moe_row_gemm_desc &desc);
moe_status reduce_gemm(moe_launch *launch, const moe_reduce_gemm_desc &desc);

/* Bit t is set if tier t has a kernel that the device can run. */
unsigned tiers_of(const Device &device);

/* Fails if the device's warps are not what the kernels expect, and takes away any matrix tier that
 * disagrees with the portable one. */
moe_status check_device(Device *device, bool log, moe_message *why);

int64_t route_scratch(const moe_route_desc &desc);
moe_status route(moe_launch *launch, const moe_route_desc &desc);
moe_status route_grad(moe_launch *launch, const moe_route_desc &desc);

int64_t losses_scratch(const moe_losses_desc &desc);
moe_status losses(moe_launch *launch, const moe_losses_desc &desc);
moe_status losses_grad(moe_launch *launch, const moe_losses_desc &desc);
moe_status update_bias(moe_launch *launch, const moe_bias_desc &desc);

int64_t plan_scratch(const moe_plan_desc &desc);
moe_status plan(moe_launch *launch, const moe_plan_desc &desc);
moe_status tiles(moe_launch *launch, const moe_tiles_desc &desc);
moe_status blocks(moe_launch *launch, const moe_blocks_desc &desc);
moe_status homes(moe_launch *launch, const moe_homes_desc &desc);

moe_status gather(moe_launch *launch, const moe_gather_desc &desc);
moe_status dispatch(moe_launch *launch, const moe_dispatch_desc &desc);
moe_status fill(moe_launch *launch, const moe_fill_desc &desc);
moe_status dequantise_weights(moe_launch *launch, const moe_widen_desc &desc);

moe_status combine(moe_launch *launch, const moe_combine_desc &desc);
int64_t combine_grad_scratch(const moe_combine_grad_desc &desc);
moe_status combine_grad(moe_launch *launch, const moe_combine_grad_desc &desc);

moe_status row_dot(moe_launch *launch, const moe_row_dot_desc &desc);
int64_t column_sum_scratch(const Device &device, const moe_column_sum_desc &desc);
moe_status column_sum(moe_launch *launch, const moe_column_sum_desc &desc);

moe_status activation(moe_launch *launch, const moe_activation_desc &desc);
moe_status activation_grad(moe_launch *launch, const moe_activation_grad_desc &desc);

} // namespace moe
#endif
