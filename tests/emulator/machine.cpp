/* The scheduler. A warp's lanes run in turn until each has stopped, and all must have stopped at
 * the same place. The warp goes on by itself as far as the next barrier, so a missing barrier shows
 * as one warp far ahead of the others. Alternate blocks take their warps in opposite orders. */
#include "tests/emulator/machine.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/emulator/fibre.h"

bool (*moe_emulator_fails)();

namespace moe::emulator
{

Index thread_index, block_index, block_shape, grid_shape;
alignas(16) char dynamic_shared[shared_limit];

namespace
{

/* The odd lines keep the stacks' tops from falling into one set of the cache. */
constexpr size_t stack_bytes = 64 * 1024 + 320;

enum class Reason { exit, barrier, exchange };

struct Stop {
    Reason reason;
    int line;

    bool operator!=(const Stop &other) const
    {
        return reason != other.reason || line != other.line;
    }
};

pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
alignas(64) char stacks[max_threads][stack_bytes];
Fibre host, fibres[max_threads];
void (*thread_body)(const void *);
const void *thread_argument;

Stop warp_stop; /* where the first lane of the running warp stopped */
const char *failure;
thread_local char failure_text[200];

/* Lanes that have gone on fill one set while the rest still read the other. */
Parcel parcels[2][warp];
int parcel_set;

void describe_divergence(const char *who, Stop one, Stop other)
{
    static const char *const places[] = {"the kernel's end", "a barrier", "a warp exchange"};
    snprintf(failure_text, sizeof failure_text,
             "%s of block %u diverged: some are at %s (line %d), others at %s (line %d)", who,
             block_index.x, places[int(one.reason)], one.line, places[int(other.reason)],
             other.line);
    failure = failure_text;
}

/* Passes on to the next lane, or from the last one back to the host. */
void stop_at(Stop stop)
{
    Fibre *own = fibres + thread_index.x;
    if (lane() == 0)
        warp_stop = stop;
    else if (stop != warp_stop)
        describe_divergence("the lanes of a warp", warp_stop, stop);
    const bool last = failure || lane() == warp - 1;
    thread_index.x++;
    switch_fibre(own, last ? &host : own + 1, failure || stop.reason == Reason::exit);
}

void run_thread()
{
    thread_body(thread_argument);
    stop_at({Reason::exit, 0});
}

Stop run_warp(unsigned index)
{
    do {
        parcel_set ^= 1;
        thread_index.x = index * warp;
        switch_fibre(&host, fibres + thread_index.x, false);
    } while (!failure && warp_stop.reason == Reason::exchange);
    return warp_stop;
}

void run_block()
{
    const unsigned warps = block_shape.x / warp;
    for (unsigned i = 0; i < block_shape.x; i++)
        start_fibre(fibres + i, stacks[i], stack_bytes, run_thread);
    Stop first = {Reason::barrier, 0};
    while (!failure && first.reason != Reason::exit) {
        for (unsigned i = 0; i < warps && !failure; i++) {
            const Stop stop = run_warp(block_index.x % 2 ? warps - 1 - i : i);
            if (i == 0)
                first = stop;
            else if (!failure && stop != first)
                describe_divergence("the warps", first, stop);
        }
    }
}

Fault read_fault() noexcept
{
    const char *name = getenv("MOE_EMULATOR_FAULT");
    const auto is = [&](const char *known) { return name && strcmp(name, known) == 0; };
    return is("warp-width")   ? Fault::warp_width
           : is("shuffle")    ? Fault::shuffle
           : is("matrix")     ? Fault::matrix
           : is("subnormals") ? Fault::subnormals
           : is("grouped")    ? Fault::grouped
                              : Fault::none;
}

bool is_launchable(const Grid &grid)
{
    return grid.blocks > 0 && grid.blocks <= INT32_MAX && grid.blocks_y > 0 &&
           grid.blocks_y <= 65535 && grid.threads > 0 && grid.threads <= max_threads &&
           grid.threads % warp == 0 && grid.shared_bytes <= shared_limit && grid.cluster == 1;
}

} // namespace

const Fault fault = read_fault();
const bool is_gfx90a = getenv("MOE_EMULATOR_GFX90A") != nullptr;

const char *run_grid(const Grid &grid, void (*thread)(const void *), const void *argument)
{
    if (!is_launchable(grid))
        return "the grid is beyond the device's limits";
    pthread_mutex_lock(&lock);
    thread_body = thread;
    thread_argument = argument;
    failure = nullptr;
    block_shape = {unsigned(grid.threads), 1};
    grid_shape = {unsigned(grid.blocks), unsigned(grid.blocks_y)};
    for (int64_t i = 0; i < grid.blocks * grid.blocks_y && !failure; i++) {
        block_index = {unsigned(i % grid.blocks), unsigned(i / grid.blocks)};
        memset(dynamic_shared, 0xff, size_t(grid.shared_bytes));
        run_block();
    }
    const char *result = failure;
    pthread_mutex_unlock(&lock);
    return result;
}

void fail(const char *what)
{
    failure = what;
    switch_fibre(fibres + thread_index.x, &host, true);
    __builtin_unreachable();
}

void barrier(int line)
{
    stop_at({Reason::barrier, line});
}

Parcel *own_parcel()
{
    return parcels[parcel_set] + lane();
}

const Parcel *exchange_parcels(int line)
{
    const Parcel *filled = parcels[parcel_set];
    stop_at({Reason::exchange, line});
    return filled;
}

} // namespace moe::emulator
