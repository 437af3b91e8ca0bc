/* Integers, less a zero point that by default is the middle of their range. */
#ifndef MOE_COMMON_FORMATS_INTEGERS_H
#define MOE_COMMON_FORMATS_INTEGERS_H

#include "backends/common/formats/decoder.h"

MOE_DECODER moe_floats moe_decode_uint4(moe_block block, unsigned i)
{
    return moe_to_floats(moe_fields(block, 0, i, 4) - (block.zero < 0 ? 8 : block.zero));
}

MOE_DECODER moe_floats moe_decode_uint8(moe_block block, unsigned i)
{
    return moe_to_floats(moe_bytes(block, i) - (block.zero < 0 ? 128 : block.zero));
}

/* With its top bit flipped, a signed byte reads as its value plus 128. */
MOE_DECODER moe_floats moe_decode_int8(moe_block block, unsigned i)
{
    return moe_to_floats((moe_bytes(block, i) ^ 128) - (block.zero < 0 ? 128 : block.zero ^ 128));
}

#endif
