/* What AMD's kernels use beside the matrix instructions of isa.h, as far as they use it. */
#ifndef MOE_EMULATOR_AMD_LANES_H
#define MOE_EMULATOR_AMD_LANES_H

#include "backends/gpu/support/types.h"

namespace moe::emulator
{

template <typename MatrixIsa>
struct Amd : MatrixIsa {
    /* V_PERM_B32. */
    static uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector)
    {
        if (selector & 0xf8f8f8f8u)
            fail("a permutation names a byte outside its words");
        const uint64_t both = uint64_t(high) << 32 | low;
        uint32_t word = 0;
        for (int i = 0; i < 32; i += 8)
            word |= uint32_t(both >> (selector >> i & 7) * 8 & 255) << i;
        return word;
    }

    /* V_CVT_PKRTZ_F16_F32. */
    static uint32_t truncate_halves(float low, float high)
    {
        const auto truncate = [](float value) {
            const uint32_t nearest = port::float_to_half(value);
            return nearest - (fabsf(port::half_to_float(uint16_t(nearest))) > fabsf(value));
        };
        return truncate(low) | truncate(fault == Fault::conversion ? low : high) << 16;
    }

    /* V_PERMLANEX16_B32, with each lane choosing its own place in the other half. */
    template <typename T>
    static Pack<T> from_other_half(const Pack<T> &pack)
    {
        return Exchange<Pack<T>>(pack)[lane() ^ 16];
    }

    /* The word's other bytes are spoilt. */
    static uint32_t word_around(const char *first, int bytes)
    {
        if (uintptr_t(first) % 4 + bytes > 4)
            fail("a value lies in two words");
        uint32_t word = ~0u;
        memcpy(reinterpret_cast<char *>(&word) + uintptr_t(first) % 4, first, bytes);
        return word;
    }

    template <typename Params>
    static const Params &arguments_here(const Params &given)
    {
        return given;
    }

    static uint32_t here(uint32_t word)
    {
        return word;
    }

    static int uniform_here(int number)
    {
        return number;
    }

    static void sync_warp()
    {
        const Exchange<int> lanes(0);
    }
};

} // namespace moe::emulator
#endif
