/* The formats whose scales, and zero points, lie apart from their codes: integers and FP8. A group
 * is any power of two from 32 inputs, or a whole line. */
#ifndef MOE_CUDA_SM80_STREAM_GROUPS_PLANES_H
#define MOE_CUDA_SM80_STREAM_GROUPS_PLANES_H

#include "backends/cuda/sm80/stream/groups/product.h"

namespace moe::sm80::stream::groups
{

/* Codes have a width, and offset(p, zero): the pair that takes a zero point from them. That is
 * negative if there is none. decode(p, word, offset, pairs) gives a word's pairs. */
struct Nibbles {
    static constexpr int width = 4;

    template <typename T>
    __device__ static uint32_t offset(const GroupParams<T> &, int zero)
    {
        return nibble_offset<T>(zero < 0 ? 8 : zero);
    }

    template <typename Isa, typename T>
    __device__ static void decode(const GroupParams<T> &, uint32_t word, uint32_t offset,
                                  uint32_t *pairs)
    {
#pragma unroll
        for (int i = 0; i < 4; i++)
            pairs[i] = nibble_pair<Isa, T>(word >> 4 * i, offset);
    }
};

/* With its top bit flipped, an unsigned byte reads as a signed one that is 128 less. */
struct Bytes {
    static constexpr int width = 8;

    template <typename T>
    __device__ static uint32_t offset(const GroupParams<T> &p, int zero)
    {
        const float less = zero < 0 ? 0 : float(-int8_t(zero ^ p.flipped));
        return narrow_pair<T>(less, less);
    }

    template <typename Isa, typename T>
    __device__ static void decode(const GroupParams<T> &p, uint32_t word, uint32_t offset,
                                  uint32_t *pairs)
    {
#pragma unroll
        for (int i = 0; i < 2; i++)
            pairs[i] = Isa::template add_pairs<T>(
                signed_pair<Isa, T>(Isa::extend_bytes(word ^ p.flipped, i)), offset);
    }
};

struct E4m3 {
    static constexpr int width = 8;

    template <typename T>
    __device__ static uint32_t offset(const GroupParams<T> &, int)
    {
        return 0;
    }

    template <typename Isa, typename T>
    __device__ static void decode(const GroupParams<T> &, uint32_t word, uint32_t, uint32_t *pairs)
    {
#pragma unroll
        for (int i = 0; i < 2; i++)
            pairs[i] = e4m3_pair<Isa, T>(word, i);
    }
};

template <typename Codes>
struct Planar {
    static constexpr int packs = 8, round_bytes = 16 * packs;
    static constexpr int round_values = 8 * round_bytes / Codes::width;
    static constexpr int input_bytes = 64 / Codes::width, least_deep_log2 = 0;
    static constexpr bool has_planes = true, is_skewed = false;
    static constexpr bool is_fp8 = is_same<Codes, E4m3>;
    static constexpr int run = 32; /* inputs that are decoded together */

    __device__ static int value_at(int offset)
    {
        return offset * (8 / Codes::width);
    }

    template <typename Isa, typename T, typename Round>
    __device__ static void multiply(const Round &round)
    {
        const GroupParams<T> &p = round.p;
        const int first_group = value_at(round.offset) >> p.group_log2;
        const auto first_of = [&](const Plane &plane, unsigned origin) {
            return plane.at + (origin + (first_group << plane.size_log2)) % 4;
        };
        const char *const own = round.line(lane_index());
        const unsigned scale = first_of(p.scales, round.origins);
        const char *const zeros = own + first_of(p.zeros, round.origins >> 8);
        const int end = lesser(round_values, value_at(round.bytes_left));
        uint32_t nans[lane_lines] = {};
#pragma unroll 1
        for (int at = 0; at < end;) {
            const int group = at >> p.group_log2;
            const uint32_t usual = Codes::offset(p, -1);
            ByLine<uint32_t> offsets = {{usual, usual, usual, usual}};
            if (!is_fp8 && p.zeros.words)
                offsets = offsets.of(Codes::offset(p, uint8_t(zeros[group])));
            /* With the most rows, there are no registers to keep a group's sums over several runs.
             */
            const int group_end =
                Round::eights == most_rows / 8 ? at + run : lesser(at + (1 << p.group_log2), end);
            EightRows parts[Round::eights] = {};
            add_run<Isa, T>(round, at, offsets, parts, nans);
#pragma unroll 1
            for (at += run; at < group_end; at += run)
                add_run<Isa, T>(round, at, offsets, parts, nans);
            const auto scales = ByLine<float>::of(
                value_of(own, scale + (group << p.scales.size_log2), p.scale_dtype));
#pragma unroll
            for (int n = 0; n < Round::eights; n++)
                add_scaled(round.sums[n], parts[n], scales.at);
        }
        if constexpr (is_fp8)
            spoil_lines_with_nans<Round::eights>(round.sums, nans);
    }

  private:
    __device__ static float value_of(const char *line, unsigned at, moe_dtype dtype)
    {
        return scale_in_word<is_fp8>(
            *reinterpret_cast<const uint32_t *>(line + (at & ~3u)) >> at % 4 * 8, dtype);
    }

    template <typename Isa, typename T, typename Round>
    __device__ static void add_run(const Round &round, int first, const ByLine<uint32_t> &offsets,
                                   EightRows *parts, uint32_t *nans)
    {
        constexpr int run_packs = run * Codes::width / 128;
        uint32_t pairs[lane_lines][4];
#pragma unroll
        for (int i = 0; i < run_packs; i++) {
            uint32_t words[lane_lines];
            round.load_words(unsigned(first) / run * run_packs + i, words);
#pragma unroll
            for (int j = 0; j < lane_lines; j++) {
                Codes::template decode<Isa>(round.p, words[j], offsets.at[j], pairs[j] + 2 * i);
                nans[j] |= is_fp8 ? e4m3_nans(words[j]) : 0;
            }
        }
#pragma unroll
        for (int n = 0; n < Round::eights; n++)
            round.add(parts[n], n, first, pairs);
    }
};

} // namespace moe::sm80::stream::groups
#endif
