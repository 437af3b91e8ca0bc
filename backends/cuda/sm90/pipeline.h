/* What both GEMMs share: a persistent block of one loading warpgroup and two multiplying ones,
 * joined by a ring of four stages.
 *
 * A tile is 128x256, and each multiplying warpgroup has 64 of its rows. A stage holds a *step*, 64
 * of the sum's depth: two boxes of A and four of B. The loader alone knows the schedule, and posts
 * each tile's description with its first step.
 *
 * A finished tile is rounded to 16 bits at once, which frees its fp32 sums for the next. The rest
 * of its epilogue runs in slices between the next tile's steps, while the tensor cores are busy. */
#ifndef MOE_SM90_PIPELINE_H
#define MOE_SM90_PIPELINE_H

#include "backends/cuda/common/schedule.h"
#include "backends/cuda/sm90/ptx.h"
#include "backends/cuda/sm90/wgmma.h"

namespace moe::sm90
{

using namespace pairs;

constexpr int block_threads = 384;
constexpr int thread_registers = 168; /* until the warpgroups share them out */
constexpr int loader_warps = 4;
constexpr int loader_threads = 32 * loader_warps;
constexpr int multiplier_warps = 8;
constexpr int tile_sums = tile_width / 2; /* a thread's */

constexpr int stages = 4;
constexpr int step_parts = box / instruction_depth;
constexpr int a_boxes = tile_height / box;
constexpr int b_boxes = tile_width / box;
constexpr int stage_bytes = (a_boxes + b_boxes) * box_bytes;
constexpr int warp_staging_bytes = 16 * 256; /* half of a warp's share of a tile, in 16 bits */

constexpr int most_sorted = 1024;

/* One loading warp can be a tile for each stage ahead of another, and one more. */
constexpr int claim_slots = 2 * stages;

struct Shared {
    char stage[stages][stage_bytes];
    char staging[multiplier_warps][warp_staging_bytes];
    int4 notice[stages];
    uint64_t full[stages];
    uint64_t empty[stages];
    uint64_t claimed[claim_slots]; /* these two are for claims.h */
    uint32_t turns[claim_slots];
    union {
        uint16_t order[most_sorted]; /* for reduce_schedule.h */
        struct alignas(16) {
            float of_rows[tile_height], of_boxes[b_boxes];
        } scales[stages]; /* for fp8/gemm.cu */
    };
};

__device__ inline Shared &shared_state()
{
    return *reinterpret_cast<Shared *>(shared_for_boxes());
}

/* A position in the ring. */
struct Ring {
    unsigned step = 0;
    const uint32_t base = uniform(shared_address(&shared_state()));

    __device__ int stage() const
    {
        return step % stages;
    }

    __device__ uint32_t a() const
    {
        return base + stage() * stage_bytes;
    }

    __device__ uint32_t b() const
    {
        return a() + a_boxes * box_bytes;
    }

    __device__ uint32_t full() const
    {
        return base + offsetof(Shared, full) + stage() * sizeof(uint64_t);
    }

    __device__ uint32_t empty() const
    {
        return base + offsetof(Shared, empty) + stage() * sizeof(uint64_t);
    }

    __device__ void wait_until_full() const
    {
        barrier_wait(full(), step / stages % 2);
    }

    /* Both blocks must have let go, as a load may land in both. */
    __device__ void wait_until_empty() const
    {
        barrier_wait(empty(), 1 - step / stages % 2);
    }

    /* By the thread that then calls barrier_expect, which publishes it. */
    template <typename Tile>
    __device__ void post(const Tile &tile) const
    {
        shared_state().notice[stage()] = bit_cast<int4>(tile);
    }

    template <typename Tile>
    __device__ Tile next_tile() const
    {
        wait_until_full();
        const int4 v = shared_state().notice[stage()];
        return bit_cast<Tile>(int4{uniform(v.x), uniform(v.y), uniform(v.z), uniform(v.w)});
    }
};

/* A multiplying warp's position. Its first lane tells both blocks when it is done. */
struct Reader : Ring {
    uint32_t other_empty = 0; /* in the other lanes */

    __device__ Reader()
    {
        if (threadIdx.x % 32 == 0)
            other_empty = address_in_block(empty(), (blockIdx.x + 1) % cluster_size);
        keep(other_empty);
    }

    __device__ void release_previous() const
    {
        const uint32_t place = (step - 1) % stages * sizeof(uint64_t);
        __syncwarp(); /* orders the other lanes' reads of the stage before its release */
        barrier_arrive_at_both(base + offsetof(Shared, empty) + place, other_empty + place,
                               other_empty != 0);
    }
};

/* What one loading warp asks of the copy engine at each step of a tile. A warp is slow to start a
 * box, and the time from a stage's release to its refill decides whether four stages are enough.
 * So warp w sees to box w of B, and the two warps that leave theirs to the other block take A's. */
struct Share {
    const int a_index;
    const int b_index;
    const bool shared;
    bool has_a;
    bool has_b;
    bool loads_b;

    __device__ Share(int warp, bool b_is_shared, int a_count, int b_count)
        : a_index(warp / 2), b_index(warp), shared(b_is_shared)
    {
        const bool own = warp % cluster_size == blockIdx.x % cluster_size;
        has_a = !own && a_index < a_count;
        has_b = b_index < b_count;
        loads_b = has_b && (own || !shared);
    }

    __device__ void announce(const Ring &ring, bool with_a, int b_bytes = box_bytes) const
    {
        barrier_expect(ring.full(), (with_a && has_a) * box_bytes + has_b * b_bytes);
    }

    __device__ void load_a(const Ring &ring, const CUtensorMap &map, int inner, int outer) const
    {
        if (has_a)
            load_box(ring.a() + a_index * box_bytes, map, inner, outer, 0, ring.full());
    }

    __device__ void load_b(const Ring &ring, const CUtensorMap &map, int inner, int outer,
                           int expert) const
    {
        const uint32_t to = ring.b() + b_index * box_bytes;
        if (loads_b && shared)
            load_box_for_both(to, map, inner, outer, expert, ring.full());
        else if (loads_b)
            load_box(to, map, inner, outer, expert, ring.full());
    }
};

/* A stage is full once each loading warp has announced its boxes and, if the loader `copies`, all
 * its threads have copied. Each warp's first `storing_lanes` also arrive, for what they store. */
__device__ inline void enter_block(bool copies, int storing_lanes = 0)
{
    if (threadIdx.x < stages) {
        Shared &shared = shared_state();
        barrier_init(shared_address(shared.full + threadIdx.x),
                     loader_warps * (1 + storing_lanes) + (copies ? loader_threads : 0));
        barrier_init(shared_address(shared.empty + threadIdx.x), cluster_size * multiplier_warps);
        barrier_init(shared_address(shared.claimed + threadIdx.x), 1);
        barrier_init(shared_address(shared.claimed + stages + threadIdx.x), 1);
        publish_barriers();
    }
    sync_cluster();
    port::enter_kernel();
}

/* Runs `load(warp)` on the first warpgroup, and `multiply(warp)` on warps 0 to 7 of the other two.
 */
template <int loader_registers = 56, typename Load, typename Multiply>
__device__ inline void run_block(Load load, Multiply multiply)
{
    const int warp = uniform(threadIdx.x / 32);
    if (warp < loader_warps) {
        give_up_registers<loader_registers>();
        load(warp);
    } else {
        take_registers<(thread_registers * 3 - loader_registers) / 2>();
        multiply(warp - loader_warps);
    }
}

/* Ends the loader's work with a tile of one step that holds nothing. It is a fault to signal a
 * block that has left, so the loader then stays until every release has reached it. */
template <typename Tile>
__device__ inline void post_last_tile(Ring &ring, const Tile &tile, bool copies, int warp,
                                      int storing_lanes = 0)
{
    ring.wait_until_empty();
    if (elect_one()) {
        if (warp == 0)
            ring.post(tile);
        barrier_expect(ring.full(), 0);
    }
    if (copies)
        barrier_arrive_after_copies(ring.full());
    if (int(threadIdx.x % 32) < storing_lanes)
        barrier_arrive(ring.full());
#pragma unroll 1
    for (int i = 0; i < stages; i++) {
        ring.step++;
        ring.wait_until_empty();
    }
}

/* One tile's work for one warpgroup. */
struct Work {
    int columns;    /* 256 or 128; 0 if none of the tile's rows are this warpgroup's */
    int steps;      /* at least one */
    int last_parts; /* how many instructions deep the last step is */
    int first_due;  /* the first step that has something to do meanwhile */
};

/* Starts `parts` instructions on the stage at `ring`, as one group. */
template <typename T, int columns, bool a_transposed, bool b_transposed, int parts>
__device__ inline void start_step(float (&sums)[tile_sums], const Reader &ring, int warpgroup,
                                  bool adds)
{
    begin_products();
#pragma unroll
    for (int part = 0; part < parts; part++) {
        start_product<T, columns, a_transposed, b_transposed>(
            sums, describe<a_transposed>(ring.a() + warpgroup * box_bytes, part),
            describe<b_transposed>(ring.b(), part), adds || part > 0);
    }
    commit_products();
}

template <typename T, int columns, bool a_transposed, bool b_transposed, bool ragged,
          typename Between>
__device__ inline void run_steps(float (&sums)[tile_sums], Reader &ring, int warpgroup,
                                 const Work &work, Between between)
{
    const int short_step = ragged && work.last_parts < step_parts ? work.steps - 1 : -1;
    int step = 0;
    int due = work.first_due;
#pragma unroll 1
    do {
        ring.wait_until_full();
        if (!ragged || __builtin_expect(step != short_step, true))
            start_step<T, columns, a_transposed, b_transposed, step_parts>(sums, ring, warpgroup,
                                                                           step);
        else if (work.last_parts == 3)
            start_step<T, columns, a_transposed, b_transposed, 3>(sums, ring, warpgroup, step);
        else if (work.last_parts == 2)
            start_step<T, columns, a_transposed, b_transposed, 2>(sums, ring, warpgroup, step);
        else
            start_step<T, columns, a_transposed, b_transposed, 1>(sums, ring, warpgroup, step);
        wait_for_products<1>();
        if (step > 0)
            ring.release_previous();
        ring.step++;
        if (__builtin_expect(step >= due, false))
            due = between(step);
    } while (++step < work.steps);
    wait_for_products<0>();
    ring.release_previous();
    pin(sums);
}

template <typename Between>
__device__ inline void skip_steps(Reader &ring, const Work &work, Between between)
{
    int due = work.first_due;
#pragma unroll 1
    for (int step = 0; step < work.steps; step++) {
        ring.wait_until_full();
        ring.step++;
        ring.release_previous();
        if (step >= due)
            due = between(step);
    }
}

/* Multiplies a tile into `sums`. `between(step)` is called while a step runs, and returns the step
 * at which it is next due. Unless the sum is `ragged`, its last step is as deep as the rest. */
template <typename T, bool a_transposed, bool b_transposed, bool ragged, typename Between>
__device__ inline void multiply_tile(float (&sums)[tile_sums], Reader &ring, int warpgroup,
                                     const Work &work, Between between)
{
    pin(sums);
    if (work.columns == tile_width)
        run_steps<T, 256, a_transposed, b_transposed, ragged>(sums, ring, warpgroup, work, between);
    else if (work.columns > 0)
        run_steps<T, 128, a_transposed, b_transposed, ragged>(sums, ring, warpgroup, work, between);
    else
        skip_steps(ring, work, between);
}

/* Rounds `count` words' worth of sums. */
template <typename T, int count>
__device__ inline void round_sums(uint32_t *words, const float *sums)
{
#pragma unroll
    for (int i = 0; i < count; i++)
        words[i] = narrow_pair<T>(sums[2 * i], sums[2 * i + 1]);
}

} // namespace moe::sm90
#endif
