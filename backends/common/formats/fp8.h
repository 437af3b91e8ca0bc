/* FP8: an E4M3 code in each byte. */
#ifndef MOE_COMMON_FORMATS_FP8_H
#define MOE_COMMON_FORMATS_FP8_H

#include "backends/common/formats/decoder.h"

MOE_DECODER moe_floats moe_decode_fp8(moe_block block, unsigned i)
{
    const moe_ints top = moe_bytes(block, i) << 8;
    return moe_from_halves(MOE_E4M3_AS_HALF(top)) * MOE_E4M3_HALF_FACTOR;
}

#endif
