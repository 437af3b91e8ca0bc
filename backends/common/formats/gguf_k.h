/* GGUF's K-quants: blocks of 256 values, in runs of 16 or 32 that each have a small integer scale,
 * times the block's fp16 d. Some also subtract a small integer minimum, times the fp16 m. Each
 * comment gives a block's parts in order. Every product is exact in fp32, so fusing one changes no
 * bit. */
#ifndef MOE_COMMON_FORMATS_GGUF_K_H
#define MOE_COMMON_FORMATS_GGUF_K_H

#include "backends/common/formats/decoder.h"

/* Codes of `bits` bits, in runs of `run` bytes: each run has that many codes in its lowest bits,
 * then as many in the next. */
MOE_DECODER moe_ints moe_k_codes(moe_block block, unsigned offset, unsigned i, unsigned bits,
                                 unsigned run)
{
    const unsigned layers = 8 / bits;
    return moe_bytes(block, offset + i / (run * layers) * run + i % run) >>
               (i / run % layers * bits) &
           ((1 << bits) - 1);
}

/* For a block that starts with d, m, and 12 bytes of 6-bit scales and minima. The first four of
 * each have a byte's low bits; the rest have half of one of the last four bytes, under those top
 * bits. */
MOE_DECODER moe_floats moe_k_scaled(moe_block block, unsigned i, moe_ints codes)
{
    const unsigned j = i / 32;
    const int first = block.bytes[4 + j % 4];
    const int second = block.bytes[8 + j % 4];
    const int third = block.bytes[12 + j % 4];
    const int scale = j < 4 ? first & 63 : first >> 6 << 4 | (third & 15);
    const int minimum = j < 4 ? second & 63 : second >> 6 << 4 | third >> 4;
    return moe_to_floats(codes) * (moe_half(block, 0) * (float)scale) -
           moe_half(block, 2) * (float)minimum;
}

/* A 4-bit scale and minimum for each 16 codes, codes, d, m. */
MOE_DECODER moe_floats moe_decode_q2_k(moe_block block, unsigned i)
{
    const int both = block.bytes[i / 16];
    return moe_to_floats(moe_k_codes(block, 16, i, 2, 32)) *
               (moe_half(block, 80) * (float)(both & 15)) -
           moe_half(block, 82) * (float)(both >> 4);
}

/* The codes' high bits, their low two, the low four bits of 16 scales, their high two, d. */
MOE_DECODER moe_floats moe_decode_q3_k(moe_block block, unsigned i)
{
    const unsigned j = i / 16;
    const int low = block.bytes[96 + j % 8] >> (j / 8 * 4) & 15;
    const int high = block.bytes[104 + j % 4] >> (j / 4 * 2) & 3;
    const moe_ints codes = moe_k_codes(block, 32, i, 2, 32) | moe_k_codes(block, 0, i, 1, 32) << 2;
    return moe_to_floats(codes - 4) * (moe_half(block, 108) * (float)(16 * high + low - 32));
}

/* d, m, scales and minima, codes. */
MOE_DECODER moe_floats moe_decode_q4_k(moe_block block, unsigned i)
{
    return moe_k_scaled(block, i, moe_k_codes(block, 16, i, 4, 32));
}

/* d, m, scales and minima, the codes' high bits, their low four. */
MOE_DECODER moe_floats moe_decode_q5_k(moe_block block, unsigned i)
{
    return moe_k_scaled(block, i,
                        moe_k_codes(block, 48, i, 4, 32) | moe_k_codes(block, 16, i, 1, 32) << 4);
}

/* The codes' low four bits, their high two, a signed byte for each 16 codes, d. */
MOE_DECODER moe_floats moe_decode_q6_k(moe_block block, unsigned i)
{
    const int scale = (block.bytes[192 + i / 16] ^ 128) - 128;
    const moe_ints codes = moe_k_codes(block, 0, i, 4, 64) | moe_k_codes(block, 128, i, 2, 32) << 4;
    return moe_to_floats(codes - 32) * (moe_half(block, 208) * (float)scale);
}

#endif
