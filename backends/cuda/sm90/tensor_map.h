/* Describing tensors to the copy engine. */
#ifndef MOE_SM90_TENSOR_MAP_H
#define MOE_SM90_TENSOR_MAP_H

#include <cuda.h>

#include "backends/cuda/sm90/swizzle.h"
#include "backends/gpu/support/launch.h"
#include "backends/gpu/support/operands.h"

namespace moe::sm90
{

/* Whether the engine can walk an aligned tensor of rank 2 or 3 along its last dimension. */
bool can_map(const moe_tensor &tensor);

/* Boxes of `lines` lines of `line_length` elements, under a swizzle as wide as a line: 32, 64 or
 * 128 bytes. Coordinates start with the last dimension. */
moe_status map_boxes(moe_launch *launch, const moe_tensor &tensor, CUtensorMap *map,
                     int line_length = box, int lines = box);

} // namespace moe::sm90
#endif
