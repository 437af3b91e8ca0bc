/* A 128x128 product of fp32 operands on the tensor cores, at fp32's accuracy.
 *
 * A loading warpgroup cuts each value into three bf16 *terms* that add up to it exactly, and two
 * warpgroups multiply the six pairs of terms that matter, smallest first. The tensor cores truncate
 * as they add, so each step of 32 in depth starts from zero and is then added in ordinary
 * registers; the two warpgroups fill each other's pauses. An infinite input gives NaN.
 *
 * A *panel* is one term of one operand: two boxes, which hold two steps. */
#ifndef MOE_SM90_FP32_TILE_H
#define MOE_SM90_FP32_TILE_H

#include "backends/cuda/sm90/ptx.h"
#include "backends/cuda/sm90/wgmma.h"
#include "backends/gpu/support/long_sum.h"

namespace moe::sm90::fp32_terms
{

constexpr int tile = 128;
constexpr int threads = 384;
constexpr int step_depth = 32;
constexpr int stages = 4;
constexpr int terms = 3;
constexpr int panel_bytes = 2 * box_bytes;
constexpr int passes = tile * step_depth / 4 / 128; /* a loading thread takes four values in each */
constexpr int staged_stride = tile + 8;

/* `Extra` is the kernel's own. */
template <typename Extra>
struct Shared {
    union {
        char panels[stages / 2][2][terms][panel_bytes];
        float staged[tile * staged_stride];
    };
    uint64_t full[stages];
    uint64_t empty[stages];
    Extra extra;
};

/* Which four values of a step a loading thread takes: neighbours in depth, or else across it. */
template <bool along_depth>
struct Quad {
    __device__ static int line(int pass)
    {
        const int t = threadIdx.x;
        /* Lines four apart are swizzled into opposite halves of the banks. */
        return along_depth ? 16 * pass + t / 64 * 8 + t / 8 % 2 * 4 + t / 16 % 4 : t % 32 * 4;
    }

    __device__ static int depth(int pass)
    {
        return along_depth ? threadIdx.x % 8 * 4 : 4 * pass + threadIdx.x / 32;
    }

    __device__ static uint32_t place(int pass, int half)
    {
        const int l = line(pass), d = half * step_depth + depth(pass);
        return along_depth ? swizzled(l, d / 8) + d % 8 * 2
                           : l / box * box_bytes + swizzled(d, l % box / 8) + l % 8 * 2;
    }
};

__device__ inline float4 load_quad(const float *address, bool exists)
{
    return exists ? __ldg(reinterpret_cast<const float4 *>(address)) : float4{};
}

__device__ inline void store_terms(char *to, float4 quad)
{
    float rest[] = {quad.x, quad.y, quad.z, quad.w};
#pragma unroll
    for (int term = 0; term < terms; term++) {
        uint32_t bits[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            bits[i] = __float_as_uint(rest[i]);
            rest[i] -= __uint_as_float(bits[i] & 0xffff0000u);
        }
        *reinterpret_cast<uint2 *>(to + term * panel_bytes) = {
            __byte_perm(bits[0], bits[1], 0x7632), __byte_perm(bits[2], bits[3], 0x7632)};
    }
}

/* A Source has `along_depth`, and `next(quads)`, which loads its next step: zeros past the end. */
template <typename Extra>
struct Product {
    Shared<Extra> &shared;
    const int warpgroup = uniform(threadIdx.x / 128) - 1; /* the loader's is -1 */

    __device__ static Product start()
    {
        auto &state = *reinterpret_cast<Shared<Extra> *>(shared_for_boxes());
        if (threadIdx.x < stages) {
            barrier_init(shared_address(&state.full[threadIdx.x]), 128);
            barrier_init(shared_address(&state.empty[threadIdx.x]), 256);
        }
        __syncthreads();
        return {state};
    }

    /* Loads the steps from `first` up to `end`. One operand is in flight while the other is cut. */
    template <typename A, typename B>
    __device__ void load(int first, int end, A a, B b) const
    {
        float4 a_quads[passes], b_quads[passes];
        a.next(a_quads);
        b.next(b_quads);
#pragma unroll 1
        for (int step = first; step < end; step++) {
            barrier_wait(shared_address(&shared.empty[step % stages]), 1 - step / stages % 2);
            store<A::along_depth>(step, 0, a_quads);
            a.next(a_quads);
            store<B::along_depth>(step, 1, b_quads);
            barrier_arrive(shared_address(&shared.full[step % stages]));
            b.next(b_quads);
        }
    }

    /* Every thread then calls this, after which `shared.staged` holds the first `lines` of the
     * product. If it need not be `exact`, three pairs of terms give it 16 bits. */
    template <bool a_along_depth, bool b_along_depth>
    __device__ void multiply(int steps, int lines, bool exact) const
    {
        float sums[tile / 2] = {};
        /* Only the reduction has A across the depth, and only its sums can be very long. */
        if (warpgroup >= 0 && warpgroup * box < lines && a_along_depth)
            add_steps<false, !b_along_depth>(0, steps, exact, sums);
        else if (warpgroup >= 0 && warpgroup * box < lines)
            add_runs<true, !b_along_depth>(steps, exact, sums);
        else if (warpgroup >= 0)
            skip_steps(steps);
        __syncthreads(); /* the panels are about to be overwritten */
        if (warpgroup >= 0)
            stage(sums);
        __syncthreads();
    }

  private:
    __device__ char *panel(int step, int operand, int term) const
    {
        return shared.panels[step % stages / 2][operand][term];
    }

    template <bool along_depth>
    __device__ void store(int step, int operand, const float4 (&quads)[passes]) const
    {
#pragma unroll
        for (int pass = 0; pass < passes; pass++)
            store_terms(panel(step, operand, 0) + Quad<along_depth>::place(pass, step % 2),
                        quads[pass]);
    }

    __device__ void wait_until_full(int step) const
    {
        barrier_wait(shared_address(&shared.full[step % stages]), step / stages % 2);
    }

    __device__ void release(int step) const
    {
        barrier_arrive(shared_address(&shared.empty[step % stages]));
    }

    __device__ void skip_steps(int steps) const
    {
        for (int step = 0; step < steps; step++) {
            wait_until_full(step);
            release(step);
        }
    }

    /* Starts the products of the pairs of terms from `first` on. */
    template <bool a_transposed, bool b_transposed, int first>
    __device__ void start_step(int step, float *part) const
    {
        constexpr int pairs[6][2] = {{2, 0}, {0, 2}, {1, 1}, {1, 0}, {0, 1}, {0, 0}};
        const uint32_t a = shared_address(panel(step, 0, 0)) + warpgroup * box_bytes;
        const uint32_t b = shared_address(panel(step, 1, 0));
        const uint64_t first_a = describe<a_transposed>(a, step % 2 * 2);
        const uint64_t first_b = describe<b_transposed>(b, step % 2 * 2);
        begin_products();
#pragma unroll
        for (int i = 2 * first; i < 12; i++)
            start_product<bf16, tile, a_transposed, b_transposed>(
                part, further<a_transposed>(first_a, pairs[i / 2][0] * panel_bytes, i % 2),
                further<b_transposed>(first_b, pairs[i / 2][1] * panel_bytes, i % 2),
                i > 2 * first);
        commit_products();
    }

    template <bool a_transposed, bool b_transposed>
    __device__ void add_steps(int first, int end, bool exact, float (&sums)[tile / 2]) const
    {
        float part[tile / 2] = {};
#pragma unroll 1
        for (int step = first; step < end; step++) {
            wait_until_full(step);
            publish_shared(); /* here, as in the loader it would wait for the loads in flight */
            pin(part);
            if (exact)
                start_step<a_transposed, b_transposed, 0>(step, part);
            else
                start_step<a_transposed, b_transposed, 3>(step, part);
            wait_for_products<0>();
            pin(part);
            release(step);
#pragma unroll
            for (int i = 0; i < tile / 2; i++)
                sums[i] += part[i];
        }
    }

    template <bool a_transposed, bool b_transposed>
    __device__ void add_runs(int steps, bool exact, float (&sums)[tile / 2]) const
    {
        TileTotals<float, tile / 2> totals;
#pragma unroll 1
        for (int first = 0; first < steps; first += MOE_RUN_TERMS) {
            const int end = lesser(first + MOE_RUN_TERMS, steps);
            add_steps<a_transposed, b_transposed>(first, end, exact, sums);
            if (steps > MOE_RUN_TERMS)
                totals.carry(sums, first / MOE_RUN_TERMS, end == steps);
        }
    }

    __device__ void stage(const float (&sums)[tile / 2]) const
    {
        const int lane = threadIdx.x % 32;
        float *corner =
            shared.staged + ((threadIdx.x / 32 - 4) * 16 + lane / 4) * staged_stride + lane % 4 * 2;
#pragma unroll
        for (int i = 0; i < tile / 2; i += 2)
            *reinterpret_cast<float2 *>(corner + i / 2 % 2 * 8 * staged_stride +
                                        i / 4 * 8) = {sums[i], sums[i + 1]};
    }
};

} // namespace moe::sm90::fp32_terms
#endif
