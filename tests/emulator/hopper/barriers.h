/* Shared memory by its 32-bit addresses, and the mbarriers in it, from the PTX manual. */
#ifndef MOE_EMULATOR_HOPPER_BARRIERS_H
#define MOE_EMULATOR_HOPPER_BARRIERS_H

#include "tests/emulator/machine.h"

namespace moe::emulator
{

/* An address has the block's rank plus one above these bits, or 0 for the caller's own block. */
constexpr int rank_shift = 24;

inline uint32_t in_block(uint32_t address, int rank)
{
    return address % (1 << rank_shift) | uint32_t(rank + 1) << rank_shift;
}

inline char *in_shared(uint32_t address, int alignment)
{
    const int rank = int(address >> rank_shift) - 1;
    const int offset = int(address % (1 << rank_shift));
    if (offset % alignment != 0 || offset + alignment > shared_bytes_in_use)
        fail("a shared address is misaligned or out of range");
    return (rank < 0 ? dynamic_shared : shared_of_block(rank)) + offset;
}

struct MemoryBarrier {
    int16_t arrivals, pending;
    int32_t bytes : 31; /* still to land, less any that have come before they were announced */
    uint32_t phase : 1;

    static MemoryBarrier &at(uint32_t address)
    {
        static_assert(sizeof(MemoryBarrier) == 8);
        return *reinterpret_cast<MemoryBarrier *>(in_shared(address, 8));
    }

    void arrive(int coming_bytes = 0)
    {
        pending--;
        land(-coming_bytes);
    }

    void land(int landed_bytes)
    {
        bytes -= landed_bytes;
        if (pending == 0 && bytes == 0) {
            pending = arrivals;
            phase ^= 1;
        }
    }
};

} // namespace moe::emulator
#endif
