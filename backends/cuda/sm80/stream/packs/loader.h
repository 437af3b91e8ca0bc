/* What a stage holds, and how it is filled: each warp's round and scales, and then the rows'
 * inputs, which the warps share. */
#ifndef MOE_CUDA_SM80_STREAM_PACKS_LOADER_H
#define MOE_CUDA_SM80_STREAM_PACKS_LOADER_H

#include "backends/cuda/sm80/stream/lines.h"
#include "backends/cuda/sm80/stream/packs/codecs.h"

namespace moe::sm80::stream::packs
{

template <typename Format>
struct Layout {
    static constexpr int round_bytes = packs::round_bytes;
    static constexpr int chunks = 128 / Format::width / chunk_size; /* of inputs, for a pack */
    static constexpr int round_chunks = 4 * lane_packs * chunks;
    static constexpr int round_input_bytes = 16 * round_chunks; /* of one row */

    /* Two rows by four lanes read at once, and the swizzle keeps them to different banks. */
    template <typename P>
    __device__ static int input_at(const P &, const Item &item, int row, int chunk)
    {
        const int swizzle = (row & 1) * (chunks == 1 ? 4 : chunks / 2) ^ (chunks == 4 && chunk & 8);
        return warps * warp_bytes + (row * round_input_bytes << item.deep_log2) +
               (chunk ^ swizzle) * 16;
    }
};

/* A warp's part of a stage. */
struct Place {
    const int warp = uniform(warp_in_block());
    const int read_at = first_pack(4);

    /* A lane's first, if so many share a line. Odd lines have their halves swapped, so that two
     * quads read different banks. */
    __device__ int first_pack(int lanes) const
    {
        const int line = lane_index() / lanes;
        return warp * warp_bytes + line * round_bytes + (lane_index() % lanes * 16 ^ line % 2 * 64);
    }

    template <typename T>
    __device__ const Pack<T> *pack(const char *stage, int pack, int j) const
    {
        return reinterpret_cast<const Pack<T> *>(stage + (read_at ^ 64 * pack) +
                                                 8 * j * round_bytes);
    }

    __device__ char *scales(char *stage) const
    {
        return stage + warp * warp_bytes + strip_lines * 64 * lane_packs;
    }
};

template <typename Isa, typename Format, typename T>
struct Loader {
    const Params<T> &p;
    const Place &place;
    Lines<Layout<Format>::round_bytes> lines = {};
    const char *scales = nullptr;
    /* AnyUint4's scales and zero points may lie at any byte, so they come through registers. */
    uint32_t fetched[lane_packs] = {};
    int zeros[lane_packs] = {8, 8};

    __device__ void begin(const Share &share, const Item &item)
    {
        lines.begin(p, share, item, place.warp, [&](const Strip &strip) {
            const auto scales_in = [&](const Half &half) {
                const unsigned own = strip.line_in(half, lane_index());
                const unsigned line = is_same<Format, Fp8> || is_same<Format, AnyUint4>
                                          ? p.block_out.divide(own)
                                      : fills_slots<Format> ? first_of_fours(strip, half)
                                                            : own;
                return half.scales + strip.expert * half.scale_stride[0] +
                       line * half.scale_stride[1];
            };
            if constexpr (!is_same<Format, Plain>)
                scales = lane_index() < 16 ? scales_in(p.halves[0]) : scales_in(p.halves[1]);
        });
    }

    __device__ void load(char *stage)
    {
        if (lines.bytes_left <= 0)
            return;
        Isa::sync_warp();
        copy_codes(stage);
        const int first = (p.line_bytes - lines.bytes_left) * 8 / Format::width;
        lines.advance();
        if constexpr (is_same<Format, Fp8>)
            Isa::copy_word(place.scales(stage) + 4 * lane_index(),
                           scales + p.block_in.divide(first) * p.halves[0].scale_stride[2], 4);
        else if constexpr (is_same<Format, AnyUint4>)
            fetch_groups(first);
        else if constexpr (fills_slots<Format>)
            copy_slots(place.scales(stage), first);
        else if constexpr (!is_same<Format, Plain>)
            copy_powers(place.scales(stage), first);
    }

    /* Follows each `load`, as late as it can. */
    __device__ void settle([[maybe_unused]] char *stage) const
    {
        if constexpr (is_same<Format, AnyUint4>) {
            auto *to =
                reinterpret_cast<uint32_t *>(place.scales(stage) + lane_index() * slot_bytes);
#pragma unroll
            for (int i = 0; i < lane_packs; i++)
                to[i] = Codec<Isa, Format, T>::word_of(fetched[i], zeros[i]);
        }
    }

  private:
    __device__ void fetch_groups(int first)
    {
        const bool is_first = lane_index() < 16;
        const char *const start = is_first ? p.halves[0].scales : p.halves[1].scales;
        const char *const points = is_first ? p.halves[0].zero_points : p.halves[1].zero_points;
#pragma unroll
        for (int i = 0; i < lane_packs; i++) {
            const char *const from =
                scales + p.block_in.divide(lesser(first + 128 * i, p.depth - 1)) *
                             p.halves[0].scale_stride[2];
            fetched[i] = *reinterpret_cast<const uint16_t *>(from);
            if (points)
                zeros[i] = uint8_t(points[(from - start) >> 1]);
        }
    }

    /* With nibbles the steps are long, and what came from further on would often be evicted before
     * its turn. */
    __device__ void copy_codes(char *stage) const
    {
        char *const to = stage + place.first_pack(copy_lanes);
#pragma unroll
        for (int j = 0; j < strip_lines / copy_lines; j++)
            (Format::width == 4 ? Isa::copy : Isa::copy_streamed)(
                to + j * copy_lines * round_bytes, lines.at(p, j),
                lane_index() % copy_lanes * 16 < lines.bytes_left);
    }

    /* A line's E8M0 scales, for the round that starts at input `first`. They start at any address:
     * whole words come, and the shift that aligns them. Those past the end of the line read as 0.
     */
    __device__ void copy_powers(char *slots, unsigned first) const
    {
        constexpr int words = Codec<Isa, Format, T>::words;
        const int skipped = int(reinterpret_cast<uintptr_t>(scales) % 4);
        const char *const from = scales + (int(first / 32) - skipped);
        const int end = skipped + int(ceil_div(p.depth - first, 32u));
        uint32_t *const to = reinterpret_cast<uint32_t *>(slots + lane_index() * slot_bytes);
        const auto copy_words = [&](int bytes) {
#pragma unroll
            for (int i = 0; i <= words; i++) {
                if (i < words || skipped)
                    Isa::copy_word(to + i, from + 4 * i, clamp(bytes - 4 * i, 0, 4));
            }
        };
        if (int(first) + 128 * (words + 1) <= p.depth) /* a constant saves 30 instructions */
            copy_words(slot_bytes);
        else
            copy_words(end);
        to[3] = 8 * skipped;
    }

    /* A whole slot is filled by a quad, a word to a lane, and a quad takes every fourth line of one
     * half. This is its first. */
    __device__ static unsigned first_of_fours(const Strip &strip, const Half &half)
    {
        return strip.first_in(half) + lane_index() % 16 / 4;
    }

    __device__ void copy_slots(char *slots, unsigned first) const
    {
        const int lane = lane_index(), word = lane % 4 * 4;
        const int bytes = int(first) + 16 * word < p.depth ? 4 : 0;
        const int stride =
            int(lane < 16 ? p.halves[0].scale_stride[1] : p.halves[1].scale_stride[1]);
        const bool has_sixteen = lane < 16 ? lines.eight_lines[0] : lines.eight_lines[1];
        const char *const from = scales + (first / 16 + word);
        char *const to = slots + lane / 16 * 16 * slot_bytes + lane % 16 * 4;
#pragma unroll
        for (int line = 0; line < 16; line += 4)
            Isa::copy_word(to + line * slot_bytes, from + int64_t(stride) * line,
                           line < 8 || has_sixteen ? bytes : 0);
    }
};

} // namespace moe::sm80::stream::packs
#endif
