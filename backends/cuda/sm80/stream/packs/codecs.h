/* How each kind of weight becomes the wide operand of mma.sync. Issuing these instructions can take
 * as long as reading the weights does, so each one counts.
 *
 * A quad's four lanes have neighbouring packs of the same lines. The order of a sum's terms is
 * free, so a lane feeds the instruction its own pack and the inputs that go with it, a *chunk* of
 * eight at a time. Lane l also sees to the scales of line l, and hands them round. */
#ifndef MOE_CUDA_SM80_STREAM_PACKS_CODECS_H
#define MOE_CUDA_SM80_STREAM_PACKS_CODECS_H

#include "backends/cuda/sm80/code_pairs.h"
#include "backends/cuda/sm80/stream/fragments.h"

namespace moe::sm80::stream::packs
{

constexpr int lane_packs = 2; /* of each line in a round: 64 bytes apart */

struct Plain {
    static constexpr int width = 16;
};

/* A codec has:
 *  - copy_scales(to, p, line, first): sends for a line's scales in the round that starts at input
 *    `first`, into a few words that lie 32 apart;
 *  - a constructor, which reads those, and is_unusual(): whether the warp must take the slow way;
 *  - take(pack, packs): moves on to one of a lane's packs of each line;
 *  - weights(line, chunk, pairs): that chunk's four pairs, and inputs(chunk, i): those of pair i;
 *  - scales_sums: if set, a round's products are still to be multiplied by scale(line). */
template <typename Isa, typename Format, typename T>
struct Codec;

template <typename Isa, typename T>
struct Codec<Isa, Plain, T> {
    static constexpr bool scales_sums = false;

    __device__ static void copy_scales(uint32_t *, const Params<T> &, const char *, int)
    {
    }

    __device__ explicit Codec(const uint32_t *)
    {
    }

    __device__ bool is_unusual() const
    {
        return false;
    }

    __device__ void take(int, const Pack<T> *)
    {
    }

    template <bool Unusual>
    __device__ void weights(const Pack<T> &pack, int, int, uint32_t *pairs) const
    {
#pragma unroll
        for (int i = 0; i < 4; i++)
            pairs[i] = pack.words[i];
    }

    __device__ static uint32_t inputs(const Pack<T> &chunk, int i)
    {
        return chunk.words[i];
    }
};

/* A round has one scale a line, which multiplies the sums. So no weight is rounded. */
template <typename Isa, typename T>
struct Codec<Isa, Fp8, T> {
    static constexpr bool scales_sums = true;
    float own_scale;
    uint32_t nans[lane_lines] = {};

    __device__ static void copy_scales(uint32_t *to, const Params<T> &p, const char *line,
                                       int first)
    {
        Isa::copy_word(to, line + p.block_in.divide(first) * p.halves[0].scale_stride[2],
                       sizeof(float));
    }

    __device__ explicit Codec(const uint32_t *words) : own_scale(bit_cast<float>(words[0]))
    {
    }

    __device__ bool is_unusual() const
    {
        return false;
    }

    __device__ void take(int, const Pack<T> *packs)
    {
#pragma unroll
        for (int i = 0; i < 4 * lane_lines; i++)
            nans[i / 4] |= e4m3_nans(packs[i / 4].words[i % 4]);
    }

    template <bool Unusual>
    __device__ void weights(const Pack<T> &pack, int, int chunk, uint32_t *pairs) const
    {
#pragma unroll
        for (int i = 0; i < 4; i++)
            pairs[i] = e4m3_pair<Isa, T>(pack.words[2 * chunk + i / 2], i % 2);
    }

    __device__ static uint32_t inputs(const Pack<T> &chunk, int i)
    {
        return chunk.words[i];
    }

    /* A NaN code has passed for 480, so it makes its line's scale NaN. */
    __device__ float scale(int j) const
    {
        const float scale = port::shuffle(own_scale, line_of(j));
        return quad_has_nan(nans[j]) ? NAN : scale;
    }
};

/* Each pack has a scale of its own, so the scales multiply the weights. */
template <typename Isa, typename T>
struct Codec<Isa, Mxfp4, T> {
    static constexpr bool scales_sums = false;
    static constexpr int missing = shortfall<Mxfp4, T>;

    /* A scale from this one up to 128, with the shortfall made good, is a normal number of type T.
     */
    static constexpr unsigned lowest = greater(128 - exponent_bias<T> - missing, 0);
    static_assert(127 + exponent_bias<T> - missing == 128 && lane_packs == 2);

    uint32_t own_scales[lane_packs];
    uint32_t scales[lane_lines] = {};

    /* A line's scales start at any address: whole words come, and the shift that aligns them.
     * Scales past the end of the line read as 0. */
    __device__ static void copy_scales(uint32_t *to, const Params<T> &p, const char *line,
                                       int first)
    {
        const int skipped = int(reinterpret_cast<uintptr_t>(line) % 4);
        const char *from = line + unsigned(first) / 32 - skipped;
        const int end = skipped + int(unsigned(p.depth - first) / 32);
#pragma unroll
        for (int i = 0; i <= lane_packs; i++) {
            if (i < lane_packs || skipped)
                Isa::copy_word(to + 32 * i, from + 4 * i, clamp(end - 4 * i, 0, 4));
        }
        to[32 * (lane_packs + 1)] = 8 * skipped;
    }

    __device__ explicit Codec(const uint32_t *words)
    {
#pragma unroll
        for (int i = 0; i < lane_packs; i++)
            own_scales[i] = uint32_t((uint64_t(words[32 * i + 32]) << 32 | words[32 * i]) >>
                                     (words[32 * (lane_packs + 1)] & 31));
    }

    __device__ bool is_unusual() const
    {
        uint32_t found = 0;
#pragma unroll
        for (const uint32_t four : own_scales) {
            const uint32_t low_bits = four & 0x7f7f7f7fu;
            found |= four & (low_bits + 0x7f7f7f7fu);
            if constexpr (lowest > 0)
                found |= ~four & ~(low_bits + (128 - lowest) * 0x1010101u);
        }
        return port::ballot(found & 0x80808080u);
    }

    __device__ void take(int pack, const Pack<T> *)
    {
#pragma unroll
        for (int j = 0; j < lane_lines; j++)
            scales[j] = port::shuffle(pack ? own_scales[1] : own_scales[0], line_of(j)) >>
                            lane_index() % 4 * 8 &
                        255;
    }

    template <bool Unusual>
    __device__ void weights(const Pack<T> &pack, int j, int chunk, uint32_t *pairs) const
    {
        e2m1_pairs<Isa, T>(pack.words[chunk], pairs);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            pairs[i] = Isa::template multiply_pairs<T>(
                pairs[i], power_of_two_pair<T>(Unusual ? missing : scales[j] - 127 + missing));
            if constexpr (Unusual) {
                const float scale = Mxfp4::value_of(scales[j]);
                pairs[i] =
                    narrow_pair<T>(widen_low<T>(pairs[i]) * scale, widen_high<T>(pairs[i]) * scale);
            }
        }
    }

    __device__ static uint32_t inputs(const Pack<T> &chunk, int i)
    {
        return inputs_for_nibbles<Isa>(chunk, i);
    }
};

/* Half of a pack has a scale of its own. A lane reads its scales where their line's lane had them
 * copied. */
template <typename Isa, typename T>
struct Codec<Isa, Nvfp4, T> {
    static constexpr bool scales_sums = false;
    static constexpr int words = 2 * lane_packs;

    const uint32_t *own_words;
    uint32_t scales[lane_lines] = {}; /* two codes each */

    /* Scales past the end of the line read as 0. */
    __device__ static void copy_scales(uint32_t *to, const Params<T> &p, const char *line,
                                       int first)
    {
        Isa::sync_warp();
#pragma unroll
        for (int i = 0; i < words; i++)
            Isa::copy_word(to + 32 * i, line + unsigned(first) / 16 + 4 * i,
                           first + 64 * i < p.depth ? 4 : 0);
    }

    __device__ explicit Codec(const uint32_t *own) : own_words(own)
    {
    }

    __device__ bool is_unusual() const
    {
        uint32_t nans = 0;
#pragma unroll
        for (int i = 0; i < words; i++)
            nans |= e4m3_nans(own_words[32 * i]);
        return port::ballot(nans & byte_signs);
    }

    __device__ void take(int pack, const Pack<T> *)
    {
        const uint32_t *word = own_words - lane_index() + 32 * (2 * pack + lane_index() % 4 / 2);
#pragma unroll
        for (int j = 0; j < lane_lines; j++)
            scales[j] = reinterpret_cast<const uint16_t *>(word + line_of(j))[lane_index() % 2];
    }

    template <bool Unusual>
    __device__ void weights(const Pack<T> &pack, int j, int chunk, uint32_t *pairs) const
    {
        const uint32_t two = Isa::template multiply_pairs<T>(
            e4m3_pair<Isa, T>(scales[j], 0),
            power_of_two_pair<T>(shortfall<Nvfp4, T> - Nvfp4::excess_log2));
        const bool is_nan = Unusual && e4m3_nans(scales[j]) >> chunk / 2 * 8 & 0x80;
        const uint32_t scale = is_nan ? ~0u : Isa::join_halves(two, two, chunk / 2);
        e2m1_pairs<Isa, T>(pack.words[chunk], pairs);
#pragma unroll
        for (int i = 0; i < 4; i++)
            pairs[i] = Isa::template multiply_pairs<T>(pairs[i], scale);
    }

    __device__ static uint32_t inputs(const Pack<T> &chunk, int i)
    {
        return inputs_for_nibbles<Isa>(chunk, i);
    }
};

} // namespace moe::sm80::stream::packs
#endif
