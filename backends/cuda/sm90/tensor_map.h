/* Describing tensors to the copy engine. */
#ifndef MOE_SM90_TENSOR_MAP_H
#define MOE_SM90_TENSOR_MAP_H

#include <cuda.h>

#include "backends/gpu/launch.h"
#include "backends/gpu/operands.h"

namespace moe::sm90
{

inline int bytes_of(moe_dtype dtype)
{
    return dtype == MOE_E4M3 ? 1 : size_of(dtype);
}

/* Whether the engine can walk a tensor of rank 2 or 3 along its last dimension, if it is aligned.
 */
bool can_map(const moe_tensor &tensor);

/* Boxes of 64 lines of 64 elements: swizzled if they have 16 bits, and not if they are FP8 codes.
 * Coordinates start with the last dimension. */
moe_status map_boxes(moe_launch *launch, const moe_tensor &tensor, CUtensorMap *map);

} // namespace moe::sm90
#endif
