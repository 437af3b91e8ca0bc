/* Streaming the formats whose scales T cannot multiply into the weights without rounding. The
 * instruction takes the codes' own values, a quad's lanes sharing the codes of one *group*, and the
 * group's scale then multiplies the sums in fp32. Lane l works out the scales of line l, and hands
 * them round. */
#ifndef MOE_CUDA_SM80_STREAM_GROUPS_PRODUCT_H
#define MOE_CUDA_SM80_STREAM_GROUPS_PRODUCT_H

#include "backends/cuda/sm80/code_pairs.h"
#include "backends/cuda/sm80/stream/groups/loader.h"
#include "backends/cuda/sm80/stream/sums.h"

namespace moe::sm80::stream::groups
{

/* Inputs. */
struct alignas(8) Four {
    uint32_t words[2];
};

/* What each lane knows of its own line, for the lane's four lines. */
template <typename Value>
struct ByLine {
    Value at[lane_lines];

    __device__ static ByLine of(Value own)
    {
        ByLine all;
#pragma unroll
        for (int j = 0; j < lane_lines; j++)
            all.at[j] = port::shuffle(own, line_of(j));
        return all;
    }
};

/* A warp's staged round, and its sums of that many eights of rows. A Format's multiply(round) adds
 * the one to the other. */
template <typename Isa, typename Format, typename T, int Eights>
struct Round {
    static constexpr int eights = Eights;
    const GroupParams<T> &p;
    EightRows *sums;
    const char *part;
    int offset;       /* into the lines */
    int bytes_left;   /* of them */
    unsigned origins; /* the low bytes of the addresses of the own line's scales and zero points */
    /* The lane's first inputs of the first eight rows, and of the last, which may be fewer. */
    const char *first_inputs, *last_inputs;
    int eight_rows_bytes;

    __device__ const char *line(int index) const
    {
        return part + index * Layout<Format>::pitch(p);
    }

    /* The lane's word of one pack of each of its lines. */
    __device__ void load_words(int pack, uint32_t (&words)[lane_lines]) const
    {
        Isa::template ldmatrix<false>(words, line(lane_index()) + 16 * pack);
    }

    __device__ const char *inputs(int n, int first) const
    {
        return (n + 1 < Eights ? first_inputs + n * eight_rows_bytes : last_inputs) +
               first * sizeof(T);
    }

    __device__ Four four_inputs(int n, int first) const
    {
        return *reinterpret_cast<const Four *>(inputs(n, first));
    }

    /* Adds the terms of eight rows from input `first` on. A lane has four neighbours of every
     * sixteen, or the eight codes of a word of nibbles. */
    template <int Pairs>
    __device__ void add(EightRows &to, int n, int first,
                        const uint32_t (&pairs)[lane_lines][Pairs]) const
    {
        if constexpr (Format::input_bytes == sizeof(Four)) {
#pragma unroll
            for (int i = 0; i < Pairs; i += 2)
                add_terms<Isa, T>(to, pairs, i, four_inputs(n, first + 8 * i).words);
        } else {
            const Pack<T> chunk = *reinterpret_cast<const Pack<T> *>(inputs(n, first));
#pragma unroll
            for (int i = 0; i < Pairs; i += 2) {
                const uint32_t two[2] = {inputs_for_nibbles<Isa>(chunk, i),
                                         inputs_for_nibbles<Isa>(chunk, i + 1)};
                add_terms<Isa, T>(to, pairs, i, two);
            }
        }
    }

    /* All of the rows' terms of a group that is these pairs. */
    template <int Pairs>
    __device__ void add_group(int first, const uint32_t (&pairs)[lane_lines][Pairs],
                              float own_scale) const
    {
        const auto scales = ByLine<float>::of(own_scale);
#pragma unroll
        for (int n = 0; n < Eights; n++) {
            EightRows parts = {};
            add(parts, n, first, pairs);
            add_scaled(sums[n], parts, scales.at);
        }
    }
};

template <typename Isa, typename Format, typename T>
struct Product {
    using L = Layout<Format>;
    using Place = groups::Place;
    using Loader = groups::Loader<Isa, Format, T>;
    const GroupParams<T> &p;
    const Place &place;
    Sums<Isa, T> sums;
    const unsigned origins;

    /* The loader has begun this item, and not yet the next. */
    __device__ Product(const Loader &loader, const Share &, const Item &item)
        : p(loader.p), place(loader.place), sums{loader.p, item},
          origins(Isa::permute_bytes(uint32_t(reinterpret_cast<uintptr_t>(loader.scales)),
                                     uint32_t(reinterpret_cast<uintptr_t>(loader.zeros)), 0x40))
    {
    }

    __device__ void multiply(char *stage, int bytes_left)
    {
        const int first_chunk = sums.item.round_of(place.warp) * L::round_chunks;
        const auto inputs_of = [&](int row) {
            return stage + L::input_at(p, sums.item, row, first_chunk) +
                   lane_index() % 4 * Format::input_bytes;
        };
        sums.with_eights([&](auto eights) {
            constexpr int count = decltype(eights)::value;
            Format::template multiply<Isa, T>(Round<Isa, Format, T, count>{
                p, sums.at, stage + place.warp * part_bytes(), p.line_bytes - bytes_left,
                bytes_left, origins, inputs_of(line_of(0)),
                inputs_of(lesser(line_of(count - 1), sums.count - 1)),
                8 * L::input_pitch(sums.item)});
        });
    }

    __device__ void finish(char *stage, const RowList<float, most_rows> &list) const
    {
        sums.finish(stage, list, place.warp, part_bytes());
    }

  private:
    __device__ int part_bytes() const
    {
        static_assert(strip_lines * 16 * (Format::packs | 1) >= warp_bytes);
        return strip_lines * L::pitch(p);
    }
};

} // namespace moe::sm80::stream::groups
#endif
