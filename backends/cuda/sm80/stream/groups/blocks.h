/* GGUF's blocks, read where they lie. backends/common/formats describes each. */
#ifndef MOE_CUDA_SM80_STREAM_GROUPS_BLOCKS_H
#define MOE_CUDA_SM80_STREAM_GROUPS_BLOCKS_H

#include "backends/cuda/sm80/stream/groups/product.h"

namespace moe::sm80::stream::groups
{

__device__ inline uint32_t two_bytes(const char *at)
{
    return *reinterpret_cast<const uint16_t *>(at);
}

/* Where a skewed round starts: in the lane's own line, and at its first four bytes of the others.
 * A line is an even number of bytes, so those that are eight apart have the same skew. */
template <typename Round>
struct Starts {
    const Round &round;
    const char *own;
    int skews[2];

    __device__ explicit Starts(const Round &of) : round(of)
    {
        const int skew = int((round.origins + round.offset) % 16);
        own = round.line(lane_index()) + skew;
#pragma unroll
        for (int half = 0; half < 2; half++)
            skews[half] = port::shuffle(skew, line_of(2 * half)) + lane_index() % 4 * 4;
    }

    __device__ const char *line(int j) const
    {
        return round.line(line_of(j)) + skews[j / 2];
    }
};

/* A round is four blocks. */
struct Q8_0 {
    static constexpr int block_bytes = 34;
    static constexpr int packs = 10, round_bytes = 4 * block_bytes, round_values = 128;
    static constexpr int input_bytes = 8, least_deep_log2 = 0;
    static constexpr bool has_planes = false, is_skewed = true;

    template <typename Isa, typename T, typename Round>
    __device__ static void multiply(const Round &round)
    {
        const Starts<Round> starts(round);
        const int end = lesser(round_bytes, round.bytes_left);
#pragma unroll 1
        for (int at = 0, first = 0; at < end; at += block_bytes, first += 32) {
            uint32_t pairs[lane_lines][4];
#pragma unroll
            for (int i = 0; i < 4 * lane_lines; i++) {
                const char *codes = starts.line(i / 4) + at + 2 + i / 2 % 2 * 16 + i % 2 * 2;
                pairs[i / 4][i % 4] =
                    signed_pair<Isa, T>(Isa::extend_bytes(two_bytes(codes), false));
            }
            round.add_group(first, pairs, widen_low<f16>(two_bytes(starts.own + at)));
        }
    }
};

/* A round is a block. A group's minimum multiplies the sum of its inputs, which a line of ones
 * gives. */
struct Q4_K {
    static constexpr int packs = 9, round_bytes = 16 * packs, round_values = 256;
    static constexpr int input_bytes = 8, least_deep_log2 = 0;
    static constexpr bool has_planes = false, is_skewed = false;

    template <typename Isa, typename T, typename Round>
    __device__ static void multiply(const Round &round)
    {
#pragma unroll 1
        for (int quarter = 0; quarter < 4; quarter++) {
            uint32_t words[2][lane_lines];
#pragma unroll
            for (int i = 0; i < 2; i++) {
                round.load_words(1 + 2 * quarter + i, words[i]);
#pragma unroll
                for (uint32_t &word : words[i])
                    word = Isa::permute_bytes(word, 0, 0x3120);
            }
            const Head head(round.line(lane_index()), quarter);
#pragma unroll(Round::eights > 2 ? 1 : 2)
            for (int high = 0; high < 2; high++) {
                uint32_t pairs[lane_lines][4];
#pragma unroll
                for (int i = 0; i < 4 * lane_lines; i++)
                    pairs[i / 4][i % 4] =
                        integer_pair<Isa, T>(words[i / 2 % 2][i / 4] >> (i % 2 * 8 + 4 * high), 15);
                add_group<Isa, T>(round, 64 * quarter + 32 * high, pairs, head.scale(high),
                                  head.minimum(high));
            }
        }
    }

  private:
    /* The scales and minima of two groups. */
    struct Head {
        uint32_t factors, scales, minima;

        __device__ Head(const char *block, int quarter)
        {
            const Pack<float> head = *reinterpret_cast<const Pack<float> *>(block);
            const auto two_of = [&](uint32_t early, uint32_t late) {
                const uint32_t four = quarter < 2
                                          ? early & 0x3f3f3f3fu
                                          : (late & 0xf0f0f0fu) | (early >> 2 & 0x30303030u);
                return four >> quarter % 2 * 16;
            };
            factors = head.words[0];
            scales = two_of(head.words[1], head.words[3]);
            minima = two_of(head.words[2], head.words[3] >> 4);
        }

        __device__ float scale(int i) const
        {
            return widen_low<f16>(factors) * float(uint8_t(scales >> 8 * i));
        }

        __device__ float minimum(int i) const
        {
            return widen_high<f16>(factors) * float(uint8_t(minima >> 8 * i));
        }
    };

    template <typename Isa, typename T, typename Round>
    __device__ static void add_group(const Round &round, int first,
                                     const uint32_t (&pairs)[lane_lines][4], float own_scale,
                                     float own_minimum)
    {
        const auto scales = ByLine<float>::of(own_scale), minima = ByLine<float>::of(own_minimum);
        const uint32_t one = power_of_two_pair<T>(0), ones[4] = {one, one, one, one};
#pragma unroll
        for (int n = 0; n < Round::eights; n++) {
            EightRows parts = {};
            float totals[4] = {};
            round.add(parts, n, first, pairs);
#pragma unroll
            for (int i = 0; i < 2; i++)
                Isa::template mma<T>(totals, ones, round.four_inputs(n, first + 16 * i).words);
            add_scaled(round.sums[n], parts, scales.at);
#pragma unroll
            for (int i = 0; i < 2 * lane_lines; i++)
                sum_of(round.sums[n], i / 2, i % 2) -= minima.at[i / 2] * totals[i % 2];
        }
    }
};

} // namespace moe::sm80::stream::groups
#endif
