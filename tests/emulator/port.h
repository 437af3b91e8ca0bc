/* The emulator's port of backends/gpu: the CUDA dialect as host C++, over machine.h. */
#ifndef MOE_EMULATOR_PORT_H
#define MOE_EMULATOR_PORT_H

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/emulator/machine.h"

/* NOLINTBEGIN(bugprone-reserved-identifier): these are the dialect's own names */
#define __host__
#define __device__
#define __global__
#define __shared__ static
#define __launch_bounds__(...)
#define __syncthreads() moe::emulator::barrier(__LINE__)
#define __popc __builtin_popcount
#define __popcll __builtin_popcountll
/* NOLINTEND(bugprone-reserved-identifier) */

namespace moe
{

static const emulator::Index &threadIdx = emulator::thread_index;
static const emulator::Index &blockIdx = emulator::block_index;
static const emulator::Index &blockDim = emulator::block_shape;
static const emulator::Index &gridDim = emulator::grid_shape;

template <typename T>
T atomicExch(T *target, T value)
{
    const T old = *target;
    *target = value;
    return old;
}

template <typename T>
T atomicAdd(T *target, int value)
{
    return atomicExch<T>(target, *target + value);
}

} // namespace moe

namespace moe::port
{

constexpr bool has_f64 = MOE_EMULATOR_F64;
constexpr bool checks_itself = true;
constexpr uint64_t driver_flags = 0;

/* The HIP driver calls both generations' tier wmma, as a card has only one. */
enum {
    tier_wmma12 = 1,
    tier_wmma = 2,
    tier_mfma = 3,
    tier_sm80 = 4,
    tier_cutlass = 5,
    tier_sm90 = 6
};
constexpr const char *tier_names[] = {"portable", "wmma12",  "wmma", "mfma",
                                      "sm80",     "cutlass", "sm90"};

inline bool runs_tier(const Device &, int tier)
{
    if (tier == tier_sm90)
        return emulator::is_hopper;
    return tier != tier_cutlass || getenv("MOE_EMULATOR_CUTLASS");
}

using Error = const char *;
constexpr Error success = nullptr;

inline const char *take_error(Error error)
{
    return error;
}

inline Error planted()
{
    return moe_emulator_fails && moe_emulator_fails() ? "a planted fault" : success;
}

inline Error count_devices(int *count)
{
    *count = 1;
    return planted();
}

inline Error get_device(int *index)
{
    *index = 0;
    return planted();
}

inline Error set_device(int index)
{
    return index == 0 ? success : "there is no such device";
}

/* Few multiprocessors, so that small tests reach the kernels meant for a full device. */
inline Error read_properties(Device *device)
{
    device->multiprocessors = 4;
    device->warp = emulator::warp / (emulator::fault == emulator::Fault::warp_width ? 2 : 1);
    device->shared_limit = emulator::shared_limit;
    device->memory_bytes = int64_t(1) << 30;
    snprintf(device->name, sizeof device->name, "Emulated GPU, warps of %d", emulator::warp);
    return planted();
}

/* A handle is an address negated: it is as aligned, but faults if the host follows it, and points
 * the wrong way if an offset is added to it. */
inline char *address(void *memory)
{
    /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
    return reinterpret_cast<char *>(-reinterpret_cast<uintptr_t>(memory));
}

inline Error allocate(void **memory, int64_t bytes)
{
    if (const Error error = planted())
        return error;
    void *host;
    if (posix_memalign(&host, MOE_BUFFER_ALIGNMENT, size_t(bytes)) != 0)
        return "out of memory";
    *memory = address(host);
    return success;
}

inline Error release(void *memory)
{
    free(address(memory));
    return success;
}

inline Error upload(void *to, const void *host, int64_t bytes, void *)
{
    if (const Error error = planted())
        return error;
    memcpy(to, host, size_t(bytes));
    return success;
}

inline Error download(void *host, const void *from, int64_t bytes, void *)
{
    if (const Error error = planted())
        return error;
    memcpy(host, from, size_t(bytes));
    return success;
}

inline Error synchronize(void *)
{
    return planted();
}

inline bool can_address(const Device &, void *memory, int64_t, int64_t)
{
    return reinterpret_cast<intptr_t>(memory) < 0; /* a host pointer is not */
}

template <typename Params>
Error launch(const Device &, void (*kernel)(Params), const Grid &grid, const Params &params, void *)
{
    if (const Error error = planted())
        return error;
    const auto call = [&] { kernel(params); };
    using Call = decltype(call);
    return emulator::run_grid(
        grid, [](const void *own) { (*static_cast<Call *>(own))(); }, &call);
}

/* ---- On the device --------------------------------------------------------------------------- */

using emulator::warp;
#if MOE_EMULATOR_WARP == 32
using LaneMask = uint32_t;
#else
using LaneMask = uint64_t;
#endif

inline void enter_kernel()
{
}

inline char *shared_memory()
{
    return emulator::dynamic_shared;
}

template <typename T>
T shuffle(T value, int lane, int line = __builtin_LINE())
{
    if (lane < 0 || lane >= warp)
        emulator::fail("a shuffle names a lane outside the warp");
    return emulator::Exchange<T>(value, line)[lane];
}

template <typename T>
T shuffle_xor(T value, int mask, int line = __builtin_LINE())
{
    if (emulator::fault == emulator::Fault::shuffle)
        mask %= warp / 2; /* as if the warp were two of half the width */
    return shuffle(value, emulator::lane() ^ mask, line);
}

inline LaneMask ballot(bool vote, int line = __builtin_LINE())
{
    const emulator::Exchange<bool> votes(vote, line);
    static LaneMask mask; /* the first lane resumes first, and counts for all */
    if (emulator::lane() == 0) {
        mask = 0;
        for (int lane = 0; lane < warp; lane++)
            mask |= LaneMask(votes[lane]) << lane;
    }
    return mask;
}

inline float half_to_float(uint16_t bits)
{
    /* Moved into place, the bits are a float 2^112 times too small, subnormals included. */
    const bool finite = (bits & 0x7c00) != 0x7c00;
    const uint32_t moved =
        uint32_t(bits & 0x8000) << 16 | uint32_t(bits & 0x7fff) << 13 | (finite ? 0 : 0x7f800000);
    float value;
    memcpy(&value, &moved, sizeof value);
    return value * 0x1p112f;
}

inline uint32_t float_to_half(float value)
{
    const uint32_t sign = signbit(value) ? 0x8000 : 0;
    const float size = fabsf(value);
    if (!(size < 65520))
        return sign | (size != size ? 0x7e00 : 0x7c00);
    const int exponent = size < 0x1p-14f ? -14 : ilogbf(size);
    return sign | uint32_t((exponent + 14) * 1024 + int(rintf(ldexpf(size, 10 - exponent))));
}

inline uint32_t pack_halves(float low, float high)
{
    return float_to_half(low) | float_to_half(high) << 16;
}

inline float fast_exp2(float x)
{
    return exp2f(x);
}

inline float fast_reciprocal(float x)
{
    return 1 / x;
}

} // namespace moe::port
#endif
