/* Whether strided tensors share bytes. Both tests err only toward "yes", and see through the views
 * that people use: column ranges, halves and alternate rows of one tensor. */
#ifndef MOE_CORE_RUNTIME_ALIASING_H
#define MOE_CORE_RUNTIME_ALIASING_H

#include "core/runtime/tensor.h"

/* `distance` is the bytes from a's first element to b's. Neither is empty. */
bool moe_may_overlap(const moe_tensor *a, const moe_tensor *b, int64_t distance);

bool moe_may_overlap_itself(const moe_tensor *tensor);

#endif
