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
    int group_log2;            /* of the inputs that share a scale */
    uint32_t flipped;          /* the bits that make a word of bytes signed */
    int64_t zero_stride[2][2]; /* by half */
};

/* A Format has:
 *  - round_values and round_bytes, and the `packs` that are staged of each line;
 *  - input_bytes: how many of them a lane reads at once;
 *  - has_planes: whether its scales lie apart from its codes;
 *  - is_skewed: whether a round may start between two packs. Whole packs still come;
 *  - least_deep_log2: of an item. */
template <typename Format>
struct Layout {
    static constexpr int round_bytes = Format::round_bytes;
    static constexpr int round_chunks = Format::round_values / chunk_size;
    static constexpr int gap = 4 * Format::input_bytes; /* puts the next row in the next banks */
    static constexpr int row_bytes = 16 * round_chunks + gap;

    template <typename P>
    __device__ static int pitch(const P &p)
    {
        if constexpr (Format::has_planes)
            return p.pitch;
        else
            return 16 * (Format::packs | 1);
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
        Isa::sync_warp();
        copy_codes(part);
        lines.advance();
        if constexpr (Format::has_planes) {
            char *const own = part + lane_index() * p.pitch;
            const int group = Format::value_at(offset) >> p.group_log2;
            copy_plane(own, p.scales, scales, group);
            copy_plane(own, p.zeros, zeros, group);
        }
    }

    __device__ static void settle(char *)
    {
    }

  private:
    __device__ void find_own_line(const Strip &strip, int h)
    {
        const Half &half = p.halves[h];
        const unsigned line = strip.line_in(half, lane_index());
        if constexpr (Format::has_planes) {
            const unsigned block = p.block_out.divide(line);
            const int64_t *const stride = p.zero_stride[h];
            scales =
                half.scales + strip.expert * half.scale_stride[0] + block * half.scale_stride[1];
            zeros = half.zero_points + strip.expert * stride[0] + block * stride[1];
        } else {
            scales =
                half.data + strip.expert * half.expert_stride + uint64_t(line) * half.line_stride;
        }
    }

    /* Two lanes take the packs of a line that its eight leave. */
    __device__ void copy_codes(char *part) const
    {
        constexpr int more = Format::packs - copy_lanes;
        static_assert(more >= 0 && more <= 2);
        const int own_line = lane_index() / copy_lanes, own = lane_index() % copy_lanes;
#pragma unroll
        for (int j = 0; j < strip_lines / copy_lines; j++)
            copy_pack(part, own_line + copy_lines * j, lines.at(p, j) - 16 * own, own);
        const int line = lane_index() / 2;
#pragma unroll
        for (int h = 0; h < 2 && lane_index() % 2 < more; h++)
            copy_pack(part, 16 * h + line,
                      lines.halves[h] - 16 * own + (line < 8 ? 0 : lines.eight_lines[h]) +
                          int64_t(line % 8 - own_line) * p.halves[h].line_stride,
                      copy_lanes + lane_index() % 2);
    }

    /* Packs past the end of the line read as 0. GGUF's rounds cross lines of the cache, and so read
     * far enough ahead. */
    __device__ void copy_pack(char *part, int line, const char *round, int pack) const
    {
        const int skew = Format::is_skewed ? int(reinterpret_cast<uintptr_t>(round) % 16) : 0;
        (Format::has_planes ? Isa::copy_streamed : Isa::copy)(part + line * L::pitch(p) + 16 * pack,
                                                              round + (16 * pack - skew),
                                                              16 * pack - skew < lines.bytes_left);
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
