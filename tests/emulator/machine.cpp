/* The scheduler. A warp's lanes run in turn until each has stopped, and all must have stopped at
 * the same place. The warp goes on by itself as far as the next barrier, so a missing barrier shows
 * as one warp far ahead of the others. Alternate blocks take their warps in opposite orders. */
#include "tests/emulator/machine.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <vector>

#include "tests/emulator/fibre.h"

bool (*moe_emulator_fails)();

namespace moe::emulator
{

Index thread_index, block_index, block_shape, grid_shape;
char *dynamic_shared;
int shared_bytes_in_use;

namespace
{

/* The odd lines keep the stacks' tops from falling into one set of the cache. */
constexpr size_t stack_bytes = 64 * 1024 + 320;

constexpr int hopper_shared_bytes = 227 * 1024, most_blocks = 2, barrier_names = 16;

enum class Reason { exit, barrier, exchange, wait };

struct Stop {
    Reason reason;
    int line;

    bool operator!=(const Stop &other) const
    {
        return reason != other.reason || line != other.line;
    }
};

struct Warp {
    Stop stop;
    std::function<bool()> is_ready; /* empty if it need not wait for that */

    bool can_go_on() const
    {
        return stop.reason == Reason::wait && (!is_ready || is_ready());
    }
};

struct NamedBarrier {
    int arrived, generation;
};

/* Of the running cluster. */
struct Block {
    alignas(1024) char shared[hopper_shared_bytes];
    Index index;
    Warp warps[max_threads / warp];
    NamedBarrier barriers[barrier_names];
    bool has_ended;
};

Block blocks[most_blocks];
int cluster_blocks, rank;
NamedBarrier of_cluster;
std::vector<std::function<void()>> landings;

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
    static const char *const places[] = {"the kernel's end", "a barrier", "a warp exchange",
                                         "a wait"};
    snprintf(failure_text, sizeof failure_text,
             "%s of block %u diverged: some are at %s (line %d), others at %s (line %d)", who,
             block_index.x, places[int(one.reason)], one.line, places[int(other.reason)],
             other.line);
    failure = failure_text;
}

/* Passes on to the next lane, or from the last one back to the host. */
void stop_at(Stop stop)
{
    Fibre *own = fibres + thread_in_cluster();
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
        switch_fibre(&host, fibres + thread_in_cluster(), false);
    } while (!failure && warp_stop.reason == Reason::exchange);
    return warp_stop;
}

/* Runs each warp as far as it can go, and then opens the barrier if all are at it. Returns whether
 * any warp moved. */
bool advance(Block &block)
{
    const unsigned count = block_shape.x / warp;
    bool has_moved = false, any_waits = false;
    block_index = block.index;
    dynamic_shared = block.shared;
    for (unsigned i = 0; i < count; i++) {
        const unsigned index = block_index.x % 2 ? count - 1 - i : i;
        Warp &own = block.warps[index];
        for (; !failure && own.can_go_on(); has_moved = true)
            own.stop = run_warp(index);
        any_waits |= own.stop.reason == Reason::wait;
    }
    const Stop first = block.warps[0].stop;
    for (unsigned i = 0; i < count && !any_waits && !failure; i++) {
        if (block.warps[i].stop != first)
            describe_divergence("the warps", first, block.warps[i].stop);
        block.warps[i] = {{Reason::wait, 0}, nullptr};
    }
    block.has_ended = !any_waits && first.reason == Reason::exit;
    return has_moved;
}

void start_cluster(const Grid &grid, int64_t first)
{
    for (int i = 0; i < grid.cluster; i++) {
        Block &block = blocks[i];
        block.index = {unsigned((first + i) % grid.blocks), unsigned((first + i) / grid.blocks)};
        block.has_ended = false;
        memset(block.shared, 0xff, size_t(grid.shared_bytes));
        memset(block.barriers, 0, sizeof block.barriers);
        for (int w = 0; w < grid.threads / warp; w++)
            block.warps[w] = {{Reason::wait, 0}, nullptr};
    }
    for (int i = 0; i < grid.cluster * grid.threads; i++)
        start_fibre(fibres + i, stacks[i], stack_bytes, run_thread);
    of_cluster = {};
    landings.clear();
}

void run_cluster()
{
    for (bool is_running = true; is_running && !failure;) {
        bool has_moved = false;
        is_running = false;
        for (rank = 0; rank < cluster_blocks && !failure; rank++) {
            has_moved |= !blocks[rank].has_ended && advance(blocks[rank]);
            is_running |= !blocks[rank].has_ended;
        }
        if (has_moved || failure)
            continue;
        if (landings.empty())
            failure = "every warp waits, and nothing is on its way";
        for (const auto &land : landings)
            land();
        landings.clear();
    }
    if (!failure && !landings.empty())
        failure = "a block ended while a copy was on its way";
}

void meet(NamedBarrier *at, int warps, int line)
{
    const int generation = at->generation;
    if (lane() == 0 && ++at->arrived == warps)
        *at = {0, generation + 1};
    wait_until([=] { return at->generation != generation; }, line);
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
           : is("conversion") ? Fault::conversion
                              : Fault::none;
}

bool is_launchable(const Grid &grid)
{
    return grid.blocks > 0 && grid.blocks <= INT32_MAX && grid.blocks_y > 0 &&
           grid.blocks_y <= 65535 && grid.threads > 0 && grid.threads <= max_threads &&
           grid.threads % warp == 0 && grid.shared_bytes <= shared_limit &&
           grid.cluster <= (is_hopper ? most_blocks : 1) && grid.blocks % grid.cluster == 0 &&
           grid.cluster * grid.threads <= max_threads;
}

} // namespace

const Fault fault = read_fault();
const bool is_hopper = getenv("MOE_EMULATOR_HOPPER") != nullptr;
const int shared_limit = is_hopper ? hopper_shared_bytes : MOE_EMULATOR_SHARED_KIB * 1024;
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
    cluster_blocks = grid.cluster;
    shared_bytes_in_use = grid.shared_bytes;
    for (int64_t i = 0; i < grid.blocks * grid.blocks_y && !failure; i += grid.cluster) {
        start_cluster(grid, i);
        run_cluster();
    }
    const char *result = failure;
    pthread_mutex_unlock(&lock);
    return result;
}

void fail(const char *what)
{
    failure = what;
    switch_fibre(fibres + thread_in_cluster(), &host, true);
    __builtin_unreachable();
}

void barrier(int line)
{
    stop_at({Reason::barrier, line});
}

char *shared_of_block(int other)
{
    if (blocks[other].has_ended)
        fail("a block reaches into one that has ended");
    return blocks[other].shared;
}

int thread_in_cluster()
{
    return int(rank * block_shape.x + thread_index.x);
}

void wait_until(std::function<bool()> is_ready, int line)
{
    if (lane() == 0)
        blocks[rank].warps[thread_index.x / warp].is_ready = std::move(is_ready);
    stop_at({Reason::wait, line});
}

void named_barrier(int name, int warps, int line)
{
    meet(blocks[rank].barriers + name, warps, line);
}

void cluster_barrier(int line)
{
    meet(&of_cluster, cluster_blocks * int(block_shape.x / warp), line);
}

void later(std::function<void()> land)
{
    landings.push_back(std::move(land));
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
