/* FP8 weights, decoded by the loader on their way to the tensor cores.
 *
 * Each loading warp has its box of codes land in the upper half of the box that they will fill, and
 * widens them in place a step later. Only then does it announce its share of the stage. The values
 * have the bits that the widening kernel would give. */
#ifndef MOE_SM90_DECODER_H
#define MOE_SM90_DECODER_H

#include "backends/cuda/sm90/row_params.h"

namespace moe::sm90
{

/* The scale of a warp's box, step after step. */
struct ScaleWalk {
    const float *scale;
    int depth_left; /* under this scale */

    __device__ ScaleWalk(const RowParams &p, const RowTile &tile, int warp) : depth_left(p.block_in)
    {
        const Scales &scales = p.scales[p.columns.run_of(warp)];
        const int column = lesser(p.columns.start_of(tile.across, warp), p.columns.width - 1);
        scale = scales.data + tile.expert * scales.stride[0] +
                (scales.first_output + column) / p.block_out * scales.stride[1];
    }

    __device__ float next(const RowParams &p)
    {
        const float value = __ldg(scale);
        if ((depth_left -= box) == 0) {
            depth_left = p.block_in;
            scale += p.scales[0].stride[2];
        }
        return value;
    }
};

template <typename T>
struct Decoder {
    static constexpr int code_bytes = box * box;

    /* A step whose codes are on their way. */
    struct Fetched {
        bool has_box;
        int a_bytes;
        float scale;
    };

    const int warp;
    Ring ring; /* at `fetched` */
    Fetched fetched = {};
    bool has_fetched = false;

    /* By one lane. */
    __device__ void fetch(const Ring &at, const CUtensorMap &map, bool has_box, int depth,
                          int column, int expert) const
    {
        barrier_expect(landed(at), has_box ? code_bytes : 0);
        if (has_box)
            load_box(own_box(at) + code_bytes, map, depth, column, expert, landed(at));
    }

    /* Finishes the step before the one that has just been fetched. */
    __device__ void follow(const Fetched &next)
    {
        finish();
        fetched = next;
        has_fetched = true;
    }

    __device__ void finish()
    {
        if (!has_fetched)
            return;
        barrier_wait(landed(ring), ring.step / stages % 2);
        if (fetched.has_box)
            widen_box();
        if (elect_one())
            barrier_expect(ring.full(), fetched.a_bytes);
        ring.step++;
    }

  private:
    __device__ uint32_t own_box(const Ring &at) const
    {
        return at.b() + warp * box_bytes;
    }

    __device__ uint32_t landed(const Ring &at) const
    {
        return at.base + offsetof(Shared, landed) +
               (at.stage() * loader_warps + warp) * sizeof(uint64_t);
    }

    __device__ Pack<T> widen_eight(const uint32_t *codes) const
    {
        Pack<T> values;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const uint32_t pair = e4m3_as_f16(codes[i / 2] >> i % 2 * 16);
            values.words[i] = narrow_pair<T>(fetched.scale * widen_low<f16>(pair),
                                             fetched.scale * widen_high<f16>(pair));
        }
        return values;
    }

    /* A lane takes 16 codes of every eighth line. No code is overwritten before it is read. */
    __device__ void widen_box() const
    {
        constexpr int at_once = 2;
        const int lane = threadIdx.x % 32;
#pragma unroll 1
        for (int line = lane / 4; line < box; line += 8 * at_once) {
            const uint32_t from = own_box(ring) + code_bytes + line * box + lane % 4 * 16;
            const uint32_t to = own_box(ring) + swizzled(line, lane % 4 * 2);
            Pack<T> codes[at_once];
#pragma unroll
            for (int i = 0; i < at_once; i++)
                codes[i] = load_shared_pack<T>(from + 8 * i * box);
            __syncwarp();
#pragma unroll
            for (int i = 0; i < 2 * at_once; i++)
                store_shared_pack((to ^ i % 2 * 16) + i / 2 * 8 * line_bytes,
                                  widen_eight(codes[i / 2].words + i % 2 * 2));
        }
        publish_shared();
        __syncwarp();
    }
};

} // namespace moe::sm90
#endif
