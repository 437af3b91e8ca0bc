/* How the GEMMs and combine read their operands: four elements at a time, of the type that the
 * program is built for. A quad is widened only when it is used, so that loads overlap other work.
 */
#ifndef MOE_OPENCL_QUAD_H
#define MOE_OPENCL_QUAD_H

#include "backends/opencl/kernels/tensor.h"

#if STORAGE == MOE_F16 || STORAGE == MOE_BF16
typedef ushort storage;
typedef ushort4 quad;
#else
typedef real storage;
typedef real4 quad;
#endif

FUNCTION global const storage *elements(tensor t)
{
    return (global const storage *)t.data;
}

FUNCTION real4 widen(quad q)
{
#if STORAGE == MOE_F16
    return vload_half4(0, (private const half *)&q);
#elif STORAGE == MOE_BF16
    return as_float4(convert_uint4(q) << 16);
#else
    return q;
#endif
}

/* Up to four elements, `step` apart; the rest are 0. `packed` says that they are neighbours, and
 * start on a quad's boundary. */
FUNCTION quad load_quad(global const storage *data, long step, int count, bool packed)
{
    if (packed && count >= 4)
        return *(global const quad *)data;
    quad q = 0;
    if (count > 0)
        q.x = data[0];
    if (count > 1)
        q.y = data[step];
    if (count > 2)
        q.z = data[2 * step];
    if (count > 3)
        q.w = data[3 * step];
    return q;
}

#endif
