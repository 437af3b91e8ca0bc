/* NVFP4: a block is 16 E2M1 codes. */
#ifndef MOE_COMMON_FORMATS_NVFP4_H
#define MOE_COMMON_FORMATS_NVFP4_H

#include "backends/common/formats/decoder.h"

MOE_DECODER moe_floats moe_decode_nvfp4(moe_block block, unsigned i)
{
    return moe_e2m1(moe_fields(block, 0, i, 4));
}

#endif
