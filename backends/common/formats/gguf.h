/* GGUF's blocks of 32 values, and IQ4_XS, which is eight of them. Each comment gives a block's
 * parts in order. d is an fp16 scale, and m an fp16 that is added. */
#ifndef MOE_COMMON_FORMATS_GGUF_H
#define MOE_COMMON_FORMATS_GGUF_H

#include "backends/common/formats/decoder.h"

/* 32 codes in 16 bytes: the low halves of the bytes, and then the high ones. */
MOE_DECODER moe_ints moe_gguf_nibbles(moe_block block, unsigned offset, unsigned i)
{
    return moe_bytes(block, offset + i % 16) >> (i / 16 % 2 * 4) & 15;
}

/* Those, after a fifth bit for each. */
MOE_DECODER moe_ints moe_gguf_five_bits(moe_block block, unsigned offset, unsigned i)
{
    return moe_gguf_nibbles(block, offset + 4, i) | moe_fields(block, offset, i, 1) << 4;
}

/* The values of IQ4_NL's and IQ4_XS's codes. */
#define MOE_GGUF_LEVELS                                                                            \
    {                                                                                              \
        -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113                   \
    }

MOE_DECODER moe_floats moe_gguf_levels(moe_ints codes)
{
    const signed char levels[16] = MOE_GGUF_LEVELS;
    return moe_look_up(levels, codes);
}

/* d, codes. */
MOE_DECODER moe_floats moe_decode_q4_0(moe_block block, unsigned i)
{
    return moe_to_floats(moe_gguf_nibbles(block, 2, i) - 8) * moe_half(block, 0);
}

/* d, m, codes. */
MOE_DECODER moe_floats moe_decode_q4_1(moe_block block, unsigned i)
{
    return moe_to_floats(moe_gguf_nibbles(block, 4, i)) * moe_half(block, 0) + moe_half(block, 2);
}

/* d, codes. */
MOE_DECODER moe_floats moe_decode_q5_0(moe_block block, unsigned i)
{
    return moe_to_floats(moe_gguf_five_bits(block, 2, i) - 16) * moe_half(block, 0);
}

/* d, m, codes. */
MOE_DECODER moe_floats moe_decode_q5_1(moe_block block, unsigned i)
{
    return moe_to_floats(moe_gguf_five_bits(block, 4, i)) * moe_half(block, 0) + moe_half(block, 2);
}

/* d, signed bytes. */
MOE_DECODER moe_floats moe_decode_q8_0(moe_block block, unsigned i)
{
    return moe_to_floats((moe_bytes(block, 2 + i) ^ 128) - 128) * moe_half(block, 0);
}

/* d, codes. */
MOE_DECODER moe_floats moe_decode_iq4_nl(moe_block block, unsigned i)
{
    return moe_gguf_levels(moe_gguf_nibbles(block, 2, i)) * moe_half(block, 0);
}

/* d, the high two bits of a scale for each 32 codes, their low four bits, codes. */
MOE_DECODER moe_floats moe_decode_iq4_xs(moe_block block, unsigned i)
{
    const unsigned j = i / 32;
    const int high = block.bytes[2 + j / 4] >> (j % 4 * 2) & 3;
    const int low = block.bytes[4 + j / 2] >> (j % 2 * 4) & 15;
    return moe_gguf_levels(moe_gguf_nibbles(block, 8 + 16 * j, i)) *
           (moe_half(block, 0) * (float)(16 * high + low - 32));
}

/* An E8M0 scale, E2M1 codes. GGUF takes a scale of 255 for 2^128, not NaN, so half of it is made.
 */
MOE_DECODER moe_floats moe_decode_gguf_mxfp4(moe_block block, unsigned i)
{
    const unsigned scale = block.bytes[0];
    return moe_e2m1(moe_gguf_nibbles(block, 1, i)) * 2.0F *
           moe_from_bits(scale < 2 ? 0x200000U << scale : (scale - 1) << 23);
}

#endif
