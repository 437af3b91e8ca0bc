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
    static constexpr int round_bytes = 64 * lane_packs;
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

    __device__ uint32_t *scales(char *stage) const
    {
        return reinterpret_cast<uint32_t *>(stage + lane_at - 12 * lane_index() +
                                            strip_lines * 64 * lane_packs);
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
                const unsigned line = strip.line_in(half, lane_index());
                return half.scales + strip.expert * half.scale_stride[0] +
                       (is_same<Format, Fp8> ? p.block_out.divide(line) : line) *
                           half.scale_stride[1];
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
        Codec<Isa, Format, T>::copy_scales(place.scales(stage), p, scales, first);
    }
};

} // namespace moe::sm80::stream::packs
#endif
