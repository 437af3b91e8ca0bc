/* The values of one output's weights, a *line*, in any format. Include it after the definitions
 * that decoder.h asks for, with moe.h's enumerators, ptrdiff_t and NAN in scope. */
#ifndef MOE_COMMON_FORMATS_LINE_H
#define MOE_COMMON_FORMATS_LINE_H

#include "backends/common/formats/decoder.h"
#include "backends/common/formats/list.h"

#include "backends/common/formats/fp8.h"
#include "backends/common/formats/gguf.h"
#include "backends/common/formats/gguf_k.h"
#include "backends/common/formats/integers.h"
#include "backends/common/formats/mxfp4.h"
#include "backends/common/formats/nvfp4.h"

/* Each pointer is to the line's first. */
typedef struct moe_line {
    MOE_GLOBAL const unsigned char *codes;
    MOE_GLOBAL const unsigned char *scales;
    MOE_GLOBAL const unsigned char *zero_points; /* null if there are none */
    ptrdiff_t scale_step;                        /* in bytes */
    ptrdiff_t zero_step;
    int scale_dtype;    /* 0 if there are none */
    float tensor_scale; /* 1 if there is none */
} moe_line;

/* One scale of any type. */
MOE_DECODER float moe_scale_value(MOE_GLOBAL const unsigned char *at, int dtype)
{
    switch (dtype) {
    case MOE_F32:
        return *(MOE_GLOBAL const float *)at;
    case MOE_F16:
        return moe_from_half(*(MOE_GLOBAL const unsigned short *)at);
    case MOE_BF16:
        return moe_from_bits((unsigned)*(MOE_GLOBAL const unsigned short *)at << 16);
    case MOE_E4M3:
        return moe_from_half(MOE_E4M3_AS_HALF((unsigned)*at << 8)) * MOE_E4M3_HALF_FACTOR;
    case MOE_E8M0:
        return moe_from_bits(MOE_E8M0_AS_FLOAT_BITS((unsigned)*at));
    default:
        return NAN;
    }
}

/* The scale and the zero point of the line's block `index`. */
MOE_DECODER float moe_line_scale(moe_line line, unsigned index)
{
    if (!line.scale_dtype)
        return 1;
    return moe_scale_value(line.scales + index * line.scale_step, line.scale_dtype) *
           line.tensor_scale;
}

MOE_DECODER int moe_line_zero(moe_line line, unsigned index)
{
    return line.zero_points ? line.zero_points[index * line.zero_step] : -1;
}

#define MOE_DECODE_CASE(format, name, decoder, dtype, values, bytes, scales, out, in, options)     \
    case format: {                                                                                 \
        const moe_block block = {codes + column / (values) * (unsigned long)(bytes),               \
                                 (values) == 1 ? left : 16, zero};                                 \
        return decoder(block, column % (values));                                                  \
    }

/* The codes' values from `column` on, before their scale. `left` codes of the line remain. */
MOE_DECODER moe_floats moe_decode(int format, MOE_GLOBAL const unsigned char *codes,
                                  unsigned column, int left, int zero)
{
    switch (format) {
        MOE_EACH_FORMAT(MOE_DECODE_CASE)
    default:
        return moe_to_floats(moe_load_bytes(codes, 0)) * NAN;
    }
}

#endif
