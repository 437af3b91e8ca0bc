/* E2M1, E4M3 and E8M0 as bits of wider types. These are macros so that they serve C, CUDA C++ and
 * OpenCL C, on integers and on vectors of them.
 *
 * E2M1 and E4M3 are small floating-point formats. Moved into the top of a 16-bit one's mantissa and
 * the bottom of its exponent, a code becomes its own value times a power of two, subnormals too. */
#ifndef MOE_COMMON_FORMATS_SMALL_FLOATS_H
#define MOE_COMMON_FORMATS_SMALL_FLOATS_H

/* `codes` has a code at the top of each of its one or two 16-bit halves, and anything under it.
 * `ones` has a 1 at the bottom of each half. `to` is the exponent's width in the 16-bit format. */
#define MOE_CODES_AS_HALVES(codes, ones, width, exponent, to)                                      \
    (((codes) & (0x8000 * (ones))) |                                                               \
     ((codes) >> ((to) - (exponent)) &                                                             \
      ((0x8000 - (0x10000 >> (width))) >> ((to) - (exponent))) * (ones)))

/* The result is too small by 2 to this power. */
#define MOE_CODES_SHORTFALL(exponent, to) ((1 << ((to)-1)) - (1 << ((exponent)-1)))

#define MOE_E2M1_EXPONENT 2
#define MOE_E4M3_EXPONENT 4
#define MOE_F16_EXPONENT 5
#define MOE_BF16_EXPONENT 8

/* The sign bit of each E4M3 code that is NaN, which the above would take for 480. `lowest` has the
 * lowest bit of each code set. */
#define MOE_E4M3_NAN_SIGNS(codes, lowest)                                                          \
    ((((codes) & (0x7f * (lowest))) + (lowest)) & (0x80 * (lowest)))

/* An E4M3 code, at the top of 16 bits, as an fp16 that is too small by the factor. */
#define MOE_E4M3_AS_HALF(top)                                                                      \
    (MOE_CODES_AS_HALVES(top, 1, 8, MOE_E4M3_EXPONENT, MOE_F16_EXPONENT) |                         \
     MOE_E4M3_NAN_SIGNS(top, 0x100) >> 1)
#define MOE_E4M3_HALF_FACTOR                                                                       \
    ((float)(1 << MOE_CODES_SHORTFALL(MOE_E4M3_EXPONENT, MOE_F16_EXPONENT)))

/* The fp32 bits of an E8M0 scale. */
#define MOE_E8M0_AS_FLOAT_BITS(scale)                                                              \
    ((scale) << 23 | ((scale) == 0 || (scale) == 255 ? 0x400000U : 0U))

#endif
