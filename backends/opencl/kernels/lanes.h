/* The eight lanes that the formats' decoders run on: see backends/common/formats/decoder.h. */
#ifndef MOE_OPENCL_LANES_H
#define MOE_OPENCL_LANES_H

#include "backends/opencl/kernels/tensor.h"

#define MOE_DECODER FUNCTION
#define MOE_GLOBAL global

typedef int8 moe_ints;
typedef float8 moe_floats;

FUNCTION int8 moe_load_bytes(global const uchar *at, int count)
{
    if (count >= 8)
        return convert_int8((size_t)at % 8 == 0 ? *(global const uchar8 *)at : vload8(0, at));
    int bytes[8];
    for (int i = 0; i < 8; i++)
        bytes[i] = i < count ? at[i] : 0;
    return vload8(0, bytes);
}

FUNCTION int8 moe_load_fields(global const uchar *at, unsigned first, int bits)
{
    global const uchar *from = at + first / 8 * bits;
    const int word = bits == 1   ? from[0]
                     : bits == 2 ? from[0] | from[1] << 8
                                 : as_int((size_t)from % 4 == 0 ? *(global const uchar4 *)from
                                                                : vload4(0, from));
    return (int8)word >> (int8)(0, 1, 2, 3, 4, 5, 6, 7) * bits & ((1 << bits) - 1);
}

FUNCTION float8 moe_to_floats(int8 numbers)
{
    return convert_float8(numbers);
}

FUNCTION float8 moe_from_halves(int8 bits)
{
    const ushort8 halves = convert_ushort8(bits);
    return vload_half8(0, (private const half *)&halves);
}

FUNCTION float8 moe_look_up(const signed char *table, int8 indices)
{
    const int4 words = as_int4(vload16(0, (const char *)table));
    const int8 is_odd = (indices & 4) != 0;
    const int8 word = select(select((int8)words.x, (int8)words.y, is_odd),
                             select((int8)words.z, (int8)words.w, is_odd), (indices & 8) != 0);
    return convert_float8(word << (24 - (indices & 3) * 8) >> 24);
}

FUNCTION float moe_from_half(unsigned bits)
{
    const ushort stored = bits;
    return vload_half(0, (private const half *)&stored);
}

FUNCTION float moe_from_bits(unsigned bits)
{
    return as_float(bits);
}

#endif
