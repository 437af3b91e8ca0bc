/* A GPU on the CPU. One block or cluster runs at a time, each of its threads a fibre, and a fibre
 * gives way only where a real thread would wait for others: at a barrier, or an exchange within its
 * warp. */
#ifndef MOE_EMULATOR_MACHINE_H
#define MOE_EMULATOR_MACHINE_H

#include <functional>

#include "backends/gpu/device.h"

/* If a test sets this, it is asked before each call of the runtime. */
extern "C" bool (*moe_emulator_fails)();

namespace moe::emulator
{

constexpr int warp = MOE_EMULATOR_WARP;
constexpr int max_threads = 1024;

/* MOE_EMULATOR_HOPPER is set: the device has an H100's shared memory, clusters and sm90 tier. */
extern const bool is_hopper;
extern const int shared_limit;

/* A defect for the driver's self-checks to find, named by the variable MOE_EMULATOR_FAULT. */
enum class Fault { none, warp_width, shuffle, matrix, subnormals, grouped, conversion };
extern const Fault fault;

/* MOE_EMULATOR_GFX90A is set: the MFMA instructions are CDNA 2's, and not CDNA 3's. */
extern const bool is_gfx90a;

struct Index {
    unsigned x, y;
};

extern Index thread_index, block_index, block_shape, grid_shape;
extern char *dynamic_shared; /* of the running block */
extern int shared_bytes_in_use;

/* Of a block of the running cluster, which must not have ended. */
char *shared_of_block(int other);
int thread_in_cluster();

/* Calls `thread` for every thread of the grid. Returns null, or else what went wrong. */
const char *run_grid(const Grid &grid, void (*thread)(const void *), const void *argument);

/* Ends the launch with an error. */
[[noreturn]] void fail(const char *what);

/* All threads of the block must come to the same `line`. */
void barrier(int line);

/* All lanes of the warp must come to the same `line`, in each of these three. */
void wait_until(std::function<bool()> is_ready, int line);
void named_barrier(int name, int warps, int line);
void cluster_barrier(int line);

/* Runs `land` once no warp can go on, after those that were given before it. */
void later(std::function<void()> land);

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
