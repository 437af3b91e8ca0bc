/* The factor of moe_normalize_desc, once for every driver. */
#ifndef MOE_COMMON_FACTOR_H
#define MOE_COMMON_FACTOR_H

/* The bits of the factor for one scale, from the bits of that scale in fp32. The
 * factor of several is the largest of theirs. */
#define MOE_LEAST_FACTOR_BITS 0x800000u
#define MOE_FACTOR_BITS(scale)                                                                     \
    (((scale)&0x7fffffffu) >= 0x7f800000u  ? 0u                                                    \
     : ((scale)&0x7fffffffu) > 0x7f000000u ? 0x7f000000u                                           \
                                           : ((scale) + 0x7fffffu) & 0x7f800000u)

#endif
