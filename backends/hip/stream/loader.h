/* Where a warp's weights and a block's inputs come from. Both are loaded into registers, a step
 * ahead of their use, and only the inputs then pass through shared memory. */
#ifndef MOE_HIP_STREAM_LOADER_H
#define MOE_HIP_STREAM_LOADER_H

#include "backends/gpu/stream/share.h"
#include "backends/hip/stream/codecs.h"

namespace moe::amd::stream
{

using namespace streaming;

constexpr int round_bytes = 128;
constexpr int input_bytes = 16 << 10; /* of a step, at the most */

/* A lane has line lane % 16 of each half of a strip. The lanes of a line have neighbouring packs,
 * which are one *turn* of the round. */
constexpr int turn_packs = warp / 16, turn_bytes = 16 * turn_packs;
constexpr int turns = round_bytes / turn_bytes;

/* The kernel has no registers to spare for all that follows from a lane's number. */
template <typename Isa>
__device__ inline int lane_here()
{
    return int(Isa::here(threadIdx.x) % warp);
}

/* Scales or zero points, behind one half of every strip. Strides are in bytes. */
struct Plane {
    const char *data; /* null if there are none */
    int64_t expert_stride, line_stride;
    uint32_t stride;
    uint32_t last; /* where a line's last load starts */
};

template <typename T>
struct StreamParams : Params<T> {
    using Params<T>::Params;

    moe_format format;
    int byte_values_log2;  /* of codes */
    int round_chunks_log2; /* of one row's inputs */
    int scale_bytes;       /* of one load */
    int pack_scale_bytes;  /* that a pack has to itself, or 0 if they multiply sums */
    moe_dtype scale_dtype;
    Plane scales[2], zeros[2];
};

/* A lane's part of a round. Codes past the end of a line are 0. */
template <typename T>
struct Round {
    Pack<T> packs[2][turns];
    uint32_t scales[2][turns]; /* in their low bits */
    uint32_t zeros;            /* a byte for each of Loaded::zeros */
    int bytes_left;            /* in a line, from the round's start */

    __device__ uint32_t zero(int h, int turn) const
    {
        return zeros >> 8 * (2 * h + 2 * turn / turns) & 255;
    }

    /* Registers cannot be indexed, so each turn moves to the front. */
    __device__ void drop_turn()
    {
#pragma unroll
        for (int i = 0; i < 2 * (turns - 1); i++) {
            packs[i % 2][i / 2] = packs[i % 2][i / 2 + 1];
            scales[i % 2][i / 2] = scales[i % 2][i / 2 + 1];
        }
    }
};

/* A pack as one value. Its words would be moved apart, and waited for, as soon as they were sent
 * for. */
using Words __attribute__((vector_size(16))) = uint32_t;

/* A Round while it is under way. A load that only some lanes or formats make, or that has one of
 * several widths, would be waited for at once. So a lane past the end of its line loads the last
 * pack, and a scale comes in the aligned word that holds it. */
template <typename Isa, typename T>
struct Loaded {
    Words packs[2][turns] = {};
    uint32_t scales[2][turns] = {};
    uint32_t zeros[2][2] = {{8, 8}, {8, 8}}; /* for each half of the round */
    uint32_t skews = 0; /* two bits for each of those words: where in it the value starts */
    int bytes_left = 0;

    /* This is where the wait is. */
    __device__ Round<T> round() const
    {
        const int lane = lane_here<Isa>();
        Round<T> result = {{}, {}, 0, bytes_left};
#pragma unroll
        for (int i = 0; i < 2 * turns; i++) {
            const int h = i / turns, turn = i % turns;
            const bool exists = turn * turn_bytes + lane / 16 * 16 < bytes_left;
#pragma unroll
            for (int word = 0; word < 4; word++)
                result.packs[h][turn].words[word] = Isa::here(exists ? packs[h][turn][word] : 0);
            result.scales[h][turn] = Isa::here(value_in(scales[h][turn], i));
        }
#pragma unroll
        for (int i = 0; i < 4; i++)
            result.zeros |= (value_in(zeros[i / 2][i % 2], 2 * turns + i) & 255) << 8 * i;
        result.zeros = Isa::here(result.zeros);
        return result;
    }

  private:
    __device__ uint32_t value_in(uint32_t word, int index) const
    {
        return word >> (skews >> 2 * index & 3) * 8;
    }
};

/* Walks over a warp's rounds of an item. */
template <typename Isa, typename T>
struct Weights {
    const int own_warp;
    Strip strip = {};
    int offset = 0; /* of the next round in its lines */
    int step_bytes = 0;

    __device__ void begin(const StreamParams<T> &p, const Share &share, const Item &item)
    {
        step_bytes = round_bytes << item.deep_log2;
        offset = p.line_bytes;
        if (item.strip_of(own_warp) >= item.strips)
            return;
        offset = item.round_of(own_warp) * round_bytes;
        strip = {uniform(share.lists[item.tile].expert),
                 (item.first_strip + item.strip_of(own_warp)) * p.strip_stride};
    }

    /* Nothing here may use what it loads, or it would wait for it. */
    __device__ void load(const StreamParams<T> &p, Loaded<Isa, T> &to)
    {
        const unsigned lane = lane_here<Isa>();
        to.bytes_left = p.line_bytes - offset;
        if (to.bytes_left <= 0)
            return;
        to.skews = 0;
#pragma unroll
        for (int h = 0; h < 2; h++) {
            const Half &half = p.halves[h];
            const char *line = half.data + strip.expert * half.expert_stride +
                               uint64_t(strip.line_in(half, lane % 16)) * half.line_stride;
#pragma unroll
            for (int turn = 0; turn < turns; turn++) {
                const int own = offset + turn * turn_bytes + lane / 16 * 16;
                to.packs[h][turn] = *reinterpret_cast<const Words *>(
                    line + unsigned(lesser(own, p.line_bytes - 16)));
            }
        }
        if (p.format != MOE_FORMAT_DEFAULT)
            load_plane(p, lane, p.scales, p.scale_bytes, to.scales, &to.skews, 0);
        if (p.zeros[0].data)
            load_plane(p, lane, p.zeros, 1, to.zeros, &to.skews, 2 * turns);
        offset += step_bytes;
    }

  private:
    /* Count words of each half, evenly spread over the round. */
    template <int Count>
    __device__ void load_plane(const StreamParams<T> &p, unsigned lane, const Plane *planes,
                               int bytes, uint32_t (&words)[2][Count], uint32_t *skews,
                               int first_index) const
    {
#pragma unroll
        for (int h = 0; h < 2; h++) {
            const Plane &plane = planes[h];
            const char *line =
                plane.data + strip.expert * plane.expert_stride +
                p.block_out.divide(strip.line_in(p.halves[h], lane % 16)) * plane.line_stride;
#pragma unroll
            for (int i = 0; i < Count; i++) {
                const unsigned block =
                    p.block_in.divide((offset + i * round_bytes / Count) << p.byte_values_log2);
                const char *at =
                    line +
                    lesser(block * plane.stride + lane / 16 * p.pack_scale_bytes, plane.last);
                const auto skew = unsigned(reinterpret_cast<uintptr_t>(at) % 4);
                words[h][i] = Isa::word_around(at, bytes);
                *skews |= skew << 2 * (first_index + h * Count + i);
            }
        }
    }
};

/* A thread's part of a step's inputs. */
template <typename Isa, typename T>
struct Inputs {
    static constexpr int count = input_bytes / 16 / threads;
    Pack<T> chunks[count];

    /* Of the stage's rows, in packs. It is odd, which keeps them to different banks. */
    __device__ static int pitch(const StreamParams<T> &p, const Item &item)
    {
        return (1 << (p.round_chunks_log2 + item.deep_log2)) + 1;
    }

    /* Those past the end of a row are 0. */
    __device__ void load(const StreamParams<T> &p, const Share &share, const Item &item, int step)
    {
        *this = {};
        each(p, item, [&](int i, int row, int chunk) {
            const int column = (step * (pitch(p, item) - 1) + chunk) * chunk_size;
            if (column < p.depth)
                chunks[i] = *reinterpret_cast<const Pack<T> *>(
                    p.in[share.lists[item.tile].in[row]] + column);
        });
    }

    __device__ void store(const StreamParams<T> &p, Pack<T> *stage, const Item &item) const
    {
        each(p, item, [&](int i, int row, int chunk) {
            stage[row * pitch(p, item) + chunk] =
                arranged<Isa>(chunks[i], p.format != MOE_FORMAT_DEFAULT);
        });
    }

  private:
    template <typename Visit>
    __device__ static void each(const StreamParams<T> &p, const Item &item, Visit visit)
    {
        const unsigned thread = Isa::here(threadIdx.x);
#pragma unroll
        for (int i = 0; i < count; i++) {
            const unsigned at = i * threads + thread;
            const int row = int(at >> (p.round_chunks_log2 + item.deep_log2));
            if (row < item.count)
                visit(i, row, int(at & (pitch(p, item) - 2)));
        }
    }
};

} // namespace moe::amd::stream
#endif
