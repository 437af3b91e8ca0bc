/* E4M3, as Hopper converts it. */
#ifndef MOE_EMULATOR_HOPPER_SMALL_FLOATS_H
#define MOE_EMULATOR_HOPPER_SMALL_FLOATS_H

#include <math.h>
#include <stdint.h>

namespace moe::emulator
{

inline float from_e4m3(uint8_t code)
{
    const int exponent = code >> 3 & 15, fraction = code & 7;
    const float size = float(exponent ? (8 + fraction) << (exponent - 1) : fraction) * 0x1p-9f;
    return (code & 127) == 127 ? NAN : code & 128 ? -size : size;
}

/* To the nearest even code, or to the largest. */
inline uint8_t to_e4m3(float value)
{
    if (value != value)
        return 127;
    const float size = fminf(fabsf(value), 448);
    const int exponent = size < 0x1p-6f ? -6 : ilogbf(size);
    return (signbit(value) ? 128 : 0) |
           ((exponent + 6) * 8 + int(rintf(ldexpf(size, 3 - exponent))));
}

} // namespace moe::emulator
#endif
