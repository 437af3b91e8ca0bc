/* A counting sort in two launches, or in one when a single block takes all the slots.
 *
 * Each block owns a run of slots, and each of its warps a run within that. The first launch counts
 * each block's slots by expert. In the second, every block adds those counts up for itself, which
 * is quicker than waiting for a launch in between, and so finds where each warp's slots of each
 * expert start. Experts are taken a window at a time, so that any number fits shared memory. */
#include "backends/gpu/routing/sort.h"
#include "backends/gpu/support/warp.h"

namespace moe
{
namespace
{

constexpr int threads = 512;
constexpr int window = threads;
constexpr int count_window = 8192;

struct Params : Sort {
    unsigned run; /* the slots of a block: a multiple of `threads` */
};

/* The run of the calling warp. Its first experts stay in registers between passes. */
struct Run {
    static constexpr int in_flight = 4;
    const Params &p;
    unsigned start, end, live_slots;
    int held[in_flight] = {};

    __device__ explicit Run(const Params &params)
        : p(params), start(blockIdx.x * p.run + warp_in_block() * (p.run / (threads / warp))),
          end(lesser<unsigned>(start + p.run / (threads / warp), p.slots)),
          live_slots(p.tokens.live() * p.ids.columns)
    {
        load(start, held);
    }

    /* Calls use(slot, expert), a slot to each lane at a time. The expert is -1 if the slot is
     * absent, or past the last. */
    template <typename Use>
    __device__ void each_slot(Use use) const
    {
        int ids[in_flight];
#pragma unroll
        for (int i = 0; i < in_flight; i++)
            ids[i] = held[i];
        for (unsigned first = start; first < end; first += in_flight * warp) {
            if (first != start)
                load(first, ids);
#pragma unroll
            for (int i = 0; i < in_flight && first + i * warp < end; i++) {
                const unsigned slot = first + i * warp + lane_index();
                use(slot,
                    slot < live_slots && unsigned(ids[i]) < unsigned(p.experts) ? ids[i] : -1);
            }
        }
    }

  private:
    __device__ int64_t position(unsigned slot) const
    {
        return p.ids.at_slot(int(lesser<unsigned>(slot + lane_index(), p.slots - 1)));
    }

    __device__ void load(unsigned first, int *experts) const
    {
        if (p.run == threads) {
            experts[0] = int(p.ids.load_below(position(first), p.id_limit));
#pragma unroll
            for (int i = 1; i < in_flight; i++)
                experts[i] = -1;
        } else {
            int64_t positions[in_flight];
#pragma unroll
            for (int i = 0; i < in_flight; i++)
                positions[i] = position(first + i * warp);
#pragma unroll
            for (int i = 0; i < in_flight; i++)
                experts[i] = int(p.ids.load_below(positions[i], p.id_limit));
        }
#pragma unroll
        for (int i = 0; i < in_flight && p.expert_map; i++) {
            if (experts[i] >= 0)
                experts[i] = p.expert_map[experts[i]];
        }
    }
};

__global__ void __launch_bounds__(threads) count_kernel(const Params p)
{
    __shared__ int counts[count_window];
    const int first = blockIdx.y * count_window, size = lesser(count_window, p.experts - first);
    for (int e = threadIdx.x; e < size; e += threads)
        counts[e] = 0;
    __syncthreads();
    port::enter_kernel();
    Run(p).each_slot([&](unsigned, int expert) {
        if (unsigned(expert - first) < unsigned(size))
            atomicAdd(counts + expert - first, 1);
    });
    __syncthreads();
    for (int e = threadIdx.x; e < size; e += threads)
        p.histograms[int64_t(blockIdx.x) * p.experts + first + e] = counts[e];
}

/* The lanes whose place in the window is the caller's, among those that take part. */
__device__ LaneMask match(unsigned value, bool takes_part)
{
    LaneMask same = port::ballot(takes_part);
#pragma unroll
    for (unsigned bit = 1; bit < window; bit *= 2) {
        const LaneMask set = port::ballot(value & bit);
        same &= value & bit ? set : ~set;
    }
    return same;
}

/* What a block knows of each expert in the window. */
struct Window {
    int next[threads / warp][window]; /* the position of a warp's next slot within the expert */
    int before[window];               /* slots in earlier blocks */
    int demand[window];
    int first_row[window];
};

__device__ void clear(Window *w)
{
#pragma unroll
    for (int i = 0; i < threads / warp; i++)
        w->next[i][threadIdx.x] = 0;
    w->before[threadIdx.x] = w->demand[threadIdx.x] = 0;
    __syncthreads();
}

/* Several threads share an expert's column of the histograms where there are threads to spare. */
__device__ void add_histograms(const Params &p, int first, int size, Window *w)
{
    constexpr int in_flight = 16;
    const int sharers = threads / size, e = threadIdx.x % size;
    if (int(threadIdx.x) >= sharers * size)
        return;
    int before = 0, demand = 0;
    const int32_t *column = p.histograms + first + e;
    for (unsigned block = threadIdx.x / size; block < gridDim.x; block += in_flight * sharers) {
        int counts[in_flight];
#pragma unroll
        for (int i = 0; i < in_flight; i++)
            counts[i] = column[lesser(block + i * sharers, gridDim.x - 1) * p.experts];
#pragma unroll
        for (int i = 0; i < in_flight; i++) {
            demand += block + i * sharers < gridDim.x ? counts[i] : 0;
            before += block + i * sharers < blockIdx.x ? counts[i] : 0;
        }
    }
    atomicAdd(w->before + e, before);
    atomicAdd(w->demand + e, demand);
}

/* Gives rows to the slots of the calling warp. */
__device__ void place_slots(const Params &p, const Run &run, int first, int size, Window *w)
{
    run.each_slot([&](unsigned slot, int expert) {
        const unsigned e = expert - first;
        const bool here = e < unsigned(size);
        const LaneMask same = match(e, here);
        const int leader = here ? first_lane(same) : lane_index();
        int position = 0;
        if (here && leader == lane_index())
            position = atomicAdd(&w->next[warp_in_block()][e], count_lanes(same));
        position = port::shuffle(position, leader) + count_lanes_below(same);

        int row = -1;
        if (here && p.positions)
            position = p.positions[slot];
        if (here && position < p.capacity) {
            row = (p.padded ? expert * p.capacity : w->first_row[e]) + position;
            p.row_to_slot[row] = int(slot);
        }
        if (p.slot_to_row && (here || (expert < 0 && first == 0 && slot < unsigned(p.slots))))
            p.slot_to_row[slot] = row;
    });
}

__global__ void __launch_bounds__(threads, 1) place_kernel(const Params p)
{
    constexpr int warps = threads / warp;
    __shared__ Window w;
    const int own = threadIdx.x;
    const int64_t in_grid = int64_t(blockIdx.x) * threads + own, all = int64_t(gridDim.x) * threads;
    clear(&w);
    port::enter_kernel();
    const Run run(p);

    int rows = 0, dropped = 0;
    for (int first = 0; first < p.experts; first += window) {
        const int size = lesser(window, p.experts - first);
        if (gridDim.x > 1)
            add_histograms(p, first, size, &w);
        run.each_slot([&](unsigned, int expert) {
            if (unsigned(expert - first) < unsigned(size))
                atomicAdd(&w.next[warp_in_block()][expert - first], 1);
        });
        __syncthreads();

        int demand = 0;
        if (own < size) {
            int position = w.before[own];
#pragma unroll
            for (int i = 0; i < warps; i++) {
                const int count = w.next[i][own];
                w.next[i][own] = position;
                position += count;
            }
            demand = w.demand[own] = gridDim.x > 1 ? w.demand[own] : position;
        }
        const int count = lesser(demand, p.capacity);
        int window_rows;
        w.first_row[own] = rows + block_scan<threads>(count, &window_rows);
        rows += window_rows;
        dropped += demand - lesser(demand, p.counted_capacity);
        if (blockIdx.x == 0 && own < size) {
            p.offsets[first + own] = w.first_row[own];
            if (p.counts)
                p.counts[first + own] = count;
            if (p.demand)
                p.demand[first + own] = demand;
        }
        __syncthreads();

        place_slots(p, run, first, size, &w);
        for (int64_t i = in_grid; p.padded && i < int64_t(size) * p.capacity; i += all) {
            if (int(i) % p.capacity >= w.demand[int(i) / p.capacity])
                p.row_to_slot[first * p.capacity + i] = -1;
        }
        if (first + window < p.experts) {
            __syncthreads();
            clear(&w);
        }
    }

    for (int64_t row = rows + in_grid; !p.padded && row < p.slots; row += all)
        p.row_to_slot[row] = -1;
    if (in_grid == 0)
        p.offsets[p.experts] = rows;
    if (blockIdx.x == 0 && p.dropped) {
        dropped = block_sum<threads>(dropped);
        if (own == 0)
            *p.dropped = dropped;
    }
}

/* Every block reads every histogram, so there are fewer blocks when there are many experts. */
int blocks_of(int64_t slots, int experts)
{
    if (slots <= 4 * threads)
        return 1;
    return int(lesser<int64_t>(ceil_div(slots, threads), clamp(49152 / experts, 8, 128)));
}

} // namespace

int64_t sort_scratch(int64_t slots, int experts)
{
    const int blocks = blocks_of(slots, experts);
    return blocks > 1 ? int64_t(sizeof(int32_t)) * blocks * experts : 0;
}

moe_status sort_slots(moe_launch *launch, const Sort &sort)
{
    const int64_t run =
        ceil_div(int64_t(sort.slots), blocks_of(sort.slots, sort.experts) * threads) * threads;
    const int64_t blocks = ceil_div(int64_t(sort.slots), run);
    const Params params = {sort, unsigned(run)};
    moe_status status = MOE_OK;
    if (blocks > 1)
        status = enqueue(launch, count_kernel,
                         {blocks, threads, 0, ceil_div(sort.experts, count_window)}, params);
    return status != MOE_OK ? status : enqueue(launch, place_kernel, {blocks, threads}, params);
}

} // namespace moe
