/* How each kind of weight becomes the wide operand of mma.sync. Issuing these instructions can take
 * as long as reading the weights does, so each one counts.
 *
 * A quad's four lanes have neighbouring packs of the same lines. The order of a sum's terms is
 * free, so a lane feeds the instruction its own pack and the inputs that go with it, a *chunk* of
 * eight at a time. Lane l also sees to the scales of line l, and hands them round. */
#ifndef MOE_CUDA_SM80_STREAM_CODECS_H
#define MOE_CUDA_SM80_STREAM_CODECS_H

#include "backends/cuda/sm80/stream/params.h"
#include "backends/gpu/quant/formats.h"

namespace moe::sm80::stream
{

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

__device__ inline int line_of(int j)
{
    return 8 * j + lane_index() / 4;
}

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
    uint32_t nans[lane_lines] = {}; /* a byte's top bit is set by a code that is NaN */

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
            nans[i / 4] |= (packs[i / 4].words[i % 4] & 0x7f7f7f7fu) + 0x1010101u;
    }

    template <bool Unusual>
    __device__ void weights(const Pack<T> &pack, int, int chunk, uint32_t *pairs) const
    {
        constexpr int shift = 8 - (exponent_width<T> - Fp8::exponent);
#pragma unroll
        for (int i = 0; i < 4; i++)
            pairs[i] = Isa::template multiply_pairs<T>(
                Isa::extend_bytes(pack.words[2 * chunk + i / 2], i % 2) << shift &
                    (0x80008000u | 0x7f007fu << shift),
                power_of_two_pair<T>(shortfall<Fp8, T>));
    }

    __device__ static uint32_t inputs(const Pack<T> &chunk, int i)
    {
        return chunk.words[i];
    }

    /* A NaN code has passed for 480, so it makes its line's scale NaN. */
    __device__ float scale(int j) const
    {
        const float scale = port::shuffle(own_scale, line_of(j));
        return port::ballot(nans[j] & 0x80808080u) & 15u << (lane_index() & ~3) ? NAN : scale;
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

    /* Pair i is codes i and i + 4. A code's sign must lie further from its other bits than it does,
     * and two codes of each half are stretched at once. */
    template <bool Unusual>
    __device__ void weights(const Pack<T> &pack, int j, int chunk, uint32_t *pairs) const
    {
        constexpr int gap = exponent_width<T> - Mxfp4::exponent;
        constexpr uint32_t kept = 0x80008000u | 0x70007000u >> gap;
        const uint32_t word = pack.words[chunk];
        if constexpr (is_same<T, bf16>) {
            const uint32_t low = Isa::select_bits(0x770077u, word, word << gap);
            const uint32_t high = Isa::select_bits(0x88008800u, word, word >> gap);
            pairs[0] = low << (12 - gap) & kept;
            pairs[1] = low << (8 - gap) & kept;
            pairs[2] = high << 4 & kept;
            pairs[3] = high & kept;
        }
#pragma unroll
        for (int i = 0; i < 4; i++) {
            pairs[i] = Isa::template multiply_pairs<T>(
                is_same<T, bf16> ? pairs[i] : dequantise_pair<Mxfp4, T>(word, i),
                power_of_two_pair<T>(Unusual ? missing : scales[j] - 127 + missing));
            if constexpr (Unusual) {
                const float scale = Mxfp4::value_of(scales[j]);
                pairs[i] =
                    narrow_pair<T>(widen_low<T>(pairs[i]) * scale, widen_high<T>(pairs[i]) * scale);
            }
        }
    }

    __device__ static uint32_t inputs(const Pack<T> &chunk, int i)
    {
        return Isa::join_halves(chunk.words[i / 2], chunk.words[i / 2 + 2], i % 2);
    }
};

} // namespace moe::sm80::stream
#endif
