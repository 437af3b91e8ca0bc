/* What a format's decoder is written with. A decoder is valid C, CUDA C++ and OpenCL C:
 *
 *     MOE_DECODER moe_floats moe_decode_name(moe_block block, unsigned i)
 *
 * returns the values of codes i, i + 1 and so on of one block, before any scale that lies outside
 * the block. It makes one for each of the driver's lanes, of which there are 1, 4, 8 or 16, and i
 * is a multiple of that number. So all that it works out from i alone must hold for 16 codes.
 *
 * A driver defines these, before it includes line.h:
 *
 *   MOE_DECODER, MOE_GLOBAL       what precedes a function, and the weights' address space
 *   moe_ints, moe_floats          an int and a float for each lane, with C's arithmetic operators
 *   moe_to_floats(ints)           each as a number
 *   moe_from_halves(ints)         each as the bits of an fp16
 *   moe_look_up(table, ints)      each as an index into 16 signed chars, giving floats
 *   moe_from_half(bits)           one float, from an fp16's bits
 *   moe_from_bits(bits)           one float, from an fp32's bits
 *   moe_load_bytes(at, count)     a byte for each lane; lanes from `count` on get 0, unread
 *   moe_load_fields(at, i, bits)  what moe_fields below needs
 *   MOE_LOOKS_UP_FAST             optionally, if moe_look_up is quicker than moe_from_halves */
#ifndef MOE_COMMON_FORMATS_DECODER_H
#define MOE_COMMON_FORMATS_DECODER_H

#include "backends/common/formats/small_floats.h"

typedef struct moe_block {
    MOE_GLOBAL const unsigned char *bytes;
    int left; /* the codes from i to the end of the line, or at least as many as there are lanes */
    int zero; /* the byte that is its zero point, or -1 */
} moe_block;

/* The bytes from `offset` on. */
MOE_DECODER moe_ints moe_bytes(moe_block block, unsigned offset)
{
    return moe_load_bytes(block.bytes + offset, block.left);
}

/* Fields i and on of an array at `offset`. Each has 1, 2 or 4 bits, and the first is the lowest. */
MOE_DECODER moe_ints moe_fields(moe_block block, unsigned offset, unsigned i, int bits)
{
    return moe_load_fields(block.bytes + offset, i, bits);
}

/* The fp16 at `offset`, which need not be aligned. */
MOE_DECODER float moe_half(moe_block block, unsigned offset)
{
    return moe_from_half(block.bytes[offset] | (unsigned)block.bytes[offset + 1] << 8);
}

MOE_DECODER moe_floats moe_e2m1(moe_ints codes)
{
#ifdef MOE_LOOKS_UP_FAST
    const signed char doubled[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
    return moe_look_up(doubled, codes) * 0.5F;
#else
    const moe_ints top = codes << 12;
    return moe_from_halves(MOE_CODES_AS_HALVES(top, 1, 4, MOE_E2M1_EXPONENT, MOE_F16_EXPONENT)) *
           (float)(1 << MOE_CODES_SHORTFALL(MOE_E2M1_EXPONENT, MOE_F16_EXPONENT));
#endif
}

#endif
