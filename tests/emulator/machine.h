/* A GPU on the CPU. One block runs at a time, each of its threads a fibre, and a fibre gives way
 * only where a real thread would wait for others: at a barrier, or an exchange within its warp. */
#ifndef MOE_EMULATOR_MACHINE_H
#define MOE_EMULATOR_MACHINE_H

#include "backends/gpu/device.h"

/* If a test sets this, it is asked before each call of the runtime. */
extern "C" bool (*moe_emulator_fails)();

namespace moe::emulator
{

constexpr int warp = MOE_EMULATOR_WARP;
constexpr int max_threads = 1024;
constexpr int shared_limit = MOE_EMULATOR_SHARED_KIB * 1024;

/* A defect for the driver's self-checks to find, named by the variable MOE_EMULATOR_FAULT. */
enum class Fault { none, warp_width, shuffle, matrix, subnormals, grouped };
extern const Fault fault;

/* MOE_EMULATOR_GFX90A is set: the MFMA instructions are CDNA 2's, and not CDNA 3's. */
extern const bool is_gfx90a;

struct Index {
    unsigned x, y;
};

extern Index thread_index, block_index, block_shape, grid_shape;
extern char dynamic_shared[shared_limit];

/* Calls `thread` for every thread of the grid. Returns null, or else what went wrong. */
const char *run_grid(const Grid &grid, void (*thread)(const void *), const void *argument);

/* Ends the launch with an error. */
[[noreturn]] void fail(const char *what);

/* All threads of the block must come to the same `line`. */
void barrier(int line);

struct alignas(16) Parcel {
    char bytes[64];
};

/* All lanes of the warp must come to the same `line`. Each fills in own_parcel() first, and may
 * read every lane's until its next exchange. */
Parcel *own_parcel();
const Parcel *exchange_parcels(int line);

template <typename T>
struct Exchange {
    static_assert(sizeof(T) <= sizeof(Parcel));
    const Parcel *parcels;

    explicit Exchange(const T &own, int line = __builtin_LINE())
    {
        __builtin_memcpy(own_parcel(), &own, sizeof own);
        parcels = exchange_parcels(line);
    }

    T operator[](int lane) const
    {
        T value;
        __builtin_memcpy(&value, parcels + lane, sizeof value);
        return value;
    }
};

inline int lane()
{
    return int(thread_index.x % warp);
}

} // namespace moe::emulator
#endif
