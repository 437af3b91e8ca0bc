/* What a stage holds when a quad's lanes share each pack of codes. A line's bytes of a round lie
 * together, as they do in the weight, and its scales after them. Lines are an odd number of packs
 * apart, so eight of them are in different banks. */
#ifndef MOE_CUDA_SM80_STREAM_GROUPS_LOADER_H
#define MOE_CUDA_SM80_STREAM_GROUPS_LOADER_H

#include "backends/cuda/sm80/stream/lines.h"

namespace moe::sm80::stream::groups
{

/* Scales or zero points that lie apart from the codes, with those of a line together. Whole words
 * come, so a round's first may be up to three bytes in. */
struct Plane {
    int at;    /* in a staged line */
    int words; /* of a round: 0 if there is no such plane */
    int size_log2;
    int line_bytes;
};

template <typename T>
struct GroupParams : Params<T> {
    using Params<T>::Params;

    int pitch; /* from one staged line to the next */
    Plane scales, zeros;
    moe_dtype scale_dtype;
    int group_log2;   /* of the inputs that share a scale */
    uint32_t flipped; /* the bits that make a word of bytes signed */
    struct {
        const char *data;
        int64_t stride[2];
    } zero_points[2];
};

/* A Format has:
 *  - round_values and round_bytes, and the `packs` that are staged of each line;
 *  - input_bytes: how many of them a lane reads at once;
 *  - has_planes: whether its scales lie apart from its codes;
 *  - is_skewed: whether a round may start between two packs. Whole packs still come. Such a format
 *    also has rewind(offset): how far before a round that is `offset` into a line its first pack
 *    is reckoned from, and source(pack, offset): how far after that a staged pack comes from. */
template <typename Format>
struct Layout {
    static constexpr int round_bytes = Format::round_bytes;
    static constexpr int round_chunks = Format::round_values / chunk_size;
    static constexpr int gap = 4 * Format::input_bytes; /* puts the next row in the next banks */
    static constexpr int row_bytes = 16 * round_chunks + gap;

    template <typename P>
    __device__ static int pitch(const P &p)
    {
        return Format::has_planes ? p.pitch : 16 * (Format::packs | 1);
    }

    __device__ static int input_pitch(const Item &item)
    {
        return (16 * round_chunks << item.deep_log2) + gap;
    }

    template <typename P>
    __device__ static int input_at(const P &p, const Item &item, int row, int chunk)
    {
        return warps * strip_lines * pitch(p) + row * input_pitch(item) + 16 * chunk;
    }
};

struct Place {
    const int warp = uniform(warp_in_block());
};

template <typename Isa, typename Format, typename T>
struct Loader {
    using L = Layout<Format>;
    const GroupParams<T> &p;
    const Place &place;
    Lines<Format::round_bytes> lines = {};
    /* Of the lane's own line. Where the scales lie among the codes, they start where those do. */
    const char *scales = nullptr, *zeros = nullptr;

    __device__ void begin(const Share &share, const Item &item)
    {
        lines.begin(p, share, item, place.warp, [&](const Strip &strip) {
            if (lane_index() < 16)
                find_own_line(strip, 0);
            else
                find_own_line(strip, 1);
        });
    }

    __device__ void load(char *stage)
    {
        if (lines.bytes_left <= 0)
            return;
        char *const part = stage + place.warp * strip_lines * L::pitch(p);
        const int offset = p.line_bytes - lines.bytes_left;
        char *to = part + line_of(0) * L::pitch(p);
        Isa::sync_warp();
#pragma unroll
        for (int j = 0; j < lane_lines; j++, to += 8 * L::pitch(p))
            copy_codes(to, lines.at(j), offset);
        lines.advance();
        if constexpr (Format::has_planes) {
            char *const own = part + lane_index() * p.pitch;
            const int group = Format::value_at(offset) >> p.group_log2;
            copy_plane(own, p.scales, scales, group);
            copy_plane(own, p.zeros, zeros, group);
        }
    }

  private:
    __device__ void find_own_line(const Strip &strip, int h)
    {
        const Half &half = p.halves[h];
        const unsigned line = strip.line_in(half, lane_index());
        if constexpr (Format::has_planes) {
            const unsigned block = p.block_out.divide(line);
            const auto &from = p.zero_points[h];
            scales =
                half.scales + strip.expert * half.scale_stride[0] + block * half.scale_stride[1];
            zeros = from.data + strip.expert * from.stride[0] + block * from.stride[1];
        } else {
            scales =
                half.data + strip.expert * half.expert_stride + uint64_t(line) * half.line_stride;
        }
    }

    /* Packs past the end of the line read as 0. */
    __device__ void copy_codes(char *to, const char *from, int offset) const
    {
        const int own = lane_index() % 4;
        int back = 0;
        if constexpr (Format::is_skewed) {
            back = Format::rewind(offset);
            back += int((reinterpret_cast<uintptr_t>(from) - back) % 16);
        }
#pragma unroll
        for (int i = 0; i < Format::packs; i += 4) {
            int source = 16 * (i + own);
            if constexpr (Format::is_skewed)
                source = Format::source(i + own, offset);
            if (i + 4 <= Format::packs || i + own < Format::packs)
                Isa::copy_streamed(to + 16 * (i + own), from - back + (source - 16 * own),
                                   source - back < lines.bytes_left);
        }
    }

    __device__ static void copy_plane(char *own, const Plane &plane, const char *line, int group)
    {
        int first = group << plane.size_log2;
        first -= int((reinterpret_cast<uintptr_t>(line) + first) % 4);
#pragma unroll 1
        for (int i = 0; i < plane.words; i++, first += 4)
            Isa::copy_word(own + plane.at + 4 * i, line + first,
                           clamp(plane.line_bytes - first, 0, 4));
    }
};

} // namespace moe::sm80::stream::groups
#endif
