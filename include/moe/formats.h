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
    /* MOE_E4M3 codes, and an fp32 scale for each block: any, and by default 128 by 128. */
    MOE_FORMAT_FP8 = 2,
    /* MOE_E2M1 codes, and a MOE_E4M3 scale for each whole block of 1 by 16, which is first
     * multiplied by its expert's `tensor_scale`. */
    MOE_FORMAT_NVFP4 = 3,
};

#endif
