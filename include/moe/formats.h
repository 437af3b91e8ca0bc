/* The formats of quantised weights. Part of moe.h. */
#ifndef MOE_FORMATS_H
#define MOE_FORMATS_H

#include <stdint.h>

/* How a moe_projection's codes, scales and zero points make its values. A value is made in fp32, as
 * its code's value times the scale of its block. Blocks are given as outputs by inputs. */
typedef int32_t moe_format;
enum {
    /* A plain weight; or MXFP4 if its type is MOE_E2M1, and FP8 if it is MOE_E4M3. */
    MOE_FORMAT_DEFAULT = 0,
    /* MOE_E2M1 codes, and a MOE_E8M0 scale for each whole block of 1 by 32. */
    MOE_FORMAT_MXFP4 = 1,
    /* MOE_E4M3 codes, and an fp32, 16-bit or MOE_E8M0 scale for each block: any, and by default
     * 128 by 128. MXFP8 is this with MOE_E8M0 scales and blocks of 1 by 32. */
    MOE_FORMAT_FP8 = 2,
    /* MOE_E2M1 codes, and a MOE_E4M3 scale for each whole block of 1 by 16, which is first
     * multiplied by its expert's `tensor_scale`. */
    MOE_FORMAT_NVFP4 = 3,
    /* Integers less their zero point, and an fp32 or 16-bit scale for each block: any, and by
     * default 1 by 128. A zero point is a byte that is read as the codes are. */
    MOE_FORMAT_UINT4 = 4, /* the first of two in the low bits; 16 divides `in`; default zero 8 */
    MOE_FORMAT_UINT8 = 5, /* default zero 128 */
    MOE_FORMAT_INT8 = 6,  /* signed; default zero 0 */
    /* GGUF's blocks, with their scales inside, as a file has them: so many values in so many bytes.
     */
    MOE_FORMAT_Q4_0 = 7,        /* 32 in 18 */
    MOE_FORMAT_Q4_1 = 8,        /* 32 in 20 */
    MOE_FORMAT_Q5_0 = 9,        /* 32 in 22 */
    MOE_FORMAT_Q5_1 = 10,       /* 32 in 24 */
    MOE_FORMAT_Q8_0 = 11,       /* 32 in 34 */
    MOE_FORMAT_Q2_K = 12,       /* 256 in 84 */
    MOE_FORMAT_Q3_K = 13,       /* 256 in 110 */
    MOE_FORMAT_Q4_K = 14,       /* 256 in 144 */
    MOE_FORMAT_Q5_K = 15,       /* 256 in 176 */
    MOE_FORMAT_Q6_K = 16,       /* 256 in 210 */
    MOE_FORMAT_IQ4_NL = 17,     /* 32 in 18 */
    MOE_FORMAT_IQ4_XS = 18,     /* 256 in 136 */
    MOE_FORMAT_GGUF_MXFP4 = 19, /* 32 in 17 */
};

#endif
