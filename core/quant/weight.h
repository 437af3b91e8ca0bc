/* A projection's quantised weight: its checks, and views of it. All go by the list of formats. */
#ifndef MOE_CORE_QUANT_WEIGHT_H
#define MOE_CORE_QUANT_WEIGHT_H

#include "core/runtime/check.h"

/* Checks the weight, against `shape` in values, and all that scales it. Afterwards the format and
 * the blocks are filled in, and the weight is as a row GEMM's descriptor has it. */
void moe_check_quantised(moe_call *call, moe_projection *own, moe_shape shape);

/* Refuses the fields that only a quantised weight has. */
void moe_check_not_quantised(moe_call *call, const moe_projection *own);

/* A checked weight from input `first` on, which starts a block of scales. */
moe_projection moe_quantised_inputs(moe_projection whole, int64_t first, int64_t count);

/* A checked weight with the shape that it has in memory. */
moe_tensor moe_as_stored(moe_tensor weight, moe_format format);

/* MOE_EXTRA_ENCODING if a driver that ignored the encoding would misread the weight, and else 0. */
uint32_t moe_encoding_extra(const moe_tensor *weight, const moe_scaling *scaling,
                            const moe_encoding *encoding);

#endif
