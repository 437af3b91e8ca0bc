/* What a stage holds, and how it is filled: each warp's round and scales, and then the rows'
 * inputs, which the warps share. A lane copies the very packs that it will multiply. */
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
    const int lane_at = warp * warp_bytes + 16 * lane_index(); /* the lane's first pack */

    template <typename T>
    __device__ Pack<T> *pack(char *stage, int pack, int line) const
    {
        return reinterpret_cast<Pack<T> *>(stage + lane_at) + 32 * (pack * lane_lines + line);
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

    __device__ void begin(const Share &share, const Item &item)
    {
        lines.begin(p, share, item, place.warp, [&](const Strip &strip) {
            const auto scales_in = [&](const Half &half) {
                const unsigned own = strip.line_in(half, lane_index());
                const unsigned line = is_same<Format, Fp8>  ? p.block_out.divide(own)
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
#pragma unroll
        for (int j = 0; j < lane_lines; j++) {
#pragma unroll
            for (int i = 0; i < lane_packs; i++)
                Isa::copy_streamed(place.pack<T>(stage, i, j), lines.at(j) + 64 * i,
                                   64 * i + lane_index() % 4 * 16 < lines.bytes_left);
        }
        const int first = (p.line_bytes - lines.bytes_left) * 8 / Format::width;
        lines.advance();
        if constexpr (is_same<Format, Fp8>)
            Isa::copy_word(place.scales(stage) + 4 * lane_index(),
                           scales + p.block_in.divide(first) * p.halves[0].scale_stride[2], 4);
        else if constexpr (fills_slots<Format>)
            copy_slots(place.scales(stage), first);
        else if constexpr (!is_same<Format, Plain>)
            copy_powers(place.scales(stage), first);
    }

  private:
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
#pragma unroll
        for (int i = 0; i <= words; i++) {
            if (i < words || skipped)
                Isa::copy_word(to + i, from + 4 * i, clamp(end - 4 * i, 0, 4));
        }
        to[3] = 8 * skipped;
    }

    /* A copy takes as long as it touches lines of the cache. So a whole slot is filled by a quad, a
     * word to a lane, and a quad takes every fourth line of one half. This is its first. */
    __device__ static unsigned first_of_fours(const Strip &strip, const Half &half)
    {
        return unsigned(lesser(half.first_line + strip.first, half.last_line - 7) +
                        lane_index() % 16 / 4);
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
        Isa::sync_warp();
#pragma unroll
        for (int line = 0; line < 16; line += 4)
            Isa::copy_word(to + line * slot_bytes, from + int64_t(stride) * line,
                           line < 8 || has_sixteen ? bytes : 0);
    }
};

} // namespace moe::sm80::stream::packs
#endif
