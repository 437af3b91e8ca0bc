/* How each kind of weight becomes the wide operand of mma.sync. Issuing these instructions can take
 * as long as reading the weights does, so each one counts.
 *
 * A quad's four lanes have neighbouring packs of the same lines. The order of a sum's terms is
 * free, so a lane feeds the instruction its own pack and the inputs that go with it, a *chunk* of
 * eight at a time. */
#ifndef MOE_CUDA_SM80_STREAM_PACKS_CODECS_H
#define MOE_CUDA_SM80_STREAM_PACKS_CODECS_H

#include "backends/cuda/sm80/stream/sums.h"

namespace moe::sm80::stream::packs
{

constexpr int lane_packs = 2; /* of each line in a round: 64 bytes apart */
constexpr int round_bytes = 64 * lane_packs;

/* The room for one line's scales of a round, if it has several. */
constexpr int slot_bytes = 16;

/* These have two bytes of scales for each pack. */
template <typename Format>
constexpr bool fills_slots = is_same<Format, Nvfp4> || is_same<Format, Uint4>;

struct Plain {
    static constexpr int width = 16;
};

/* FP8 with an E8M0 scale for each 32 inputs. */
struct Mxfp8 : Fp8 {
};

/* int4 with scales of type T, and perhaps zero points with their strides. For the streaming GEMM a
 * group is a multiple of 128 inputs, which a quad's packs are. */
struct AnyUint4 : Uint4 {
};

/* A codec has:
 *  - a constructor, which takes the warp's staged scales, and is_unusual(): whether the warp must
 *    take the slow way;
 *  - take(pack, packs): moves on to one of a lane's packs of each line;
 *  - weights(line, chunk, pairs): that chunk's four pairs, and inputs(chunk, i): those of pair i;
 *  - is_unusual(scale) and `scales`, for a kernel that loads each pack's scale itself;
 *  - scales_sums: if set, the products are still to be multiplied by `scales`. */
template <typename Isa, typename Format, typename T>
struct Codec;

template <typename Isa, typename T>
struct Codec<Isa, Plain, T> {
    static constexpr bool scales_sums = false;

    __device__ explicit Codec(const char *)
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

/* A NaN code passes for 480, so those of each line are noted. */
template <typename T>
struct E4m3Codes {
    uint32_t nans[lane_lines] = {};

    __device__ void note_nans(const Pack<T> *packs)
    {
#pragma unroll
        for (int i = 0; i < 4 * lane_lines; i++)
            nans[i / 4] |= e4m3_nans(packs[i / 4].words[i % 4]);
    }

    __device__ static uint32_t inputs(const Pack<T> &chunk, int i)
    {
        return chunk.words[i];
    }
};

/* A round has one scale a line, which multiplies the sums. So no weight is rounded. */
template <typename Isa, typename T>
struct Codec<Isa, Fp8, T> : E4m3Codes<T> {
    static constexpr bool scales_sums = true;
    float scales[lane_lines] = {};

    Codec() = default;
    __device__ explicit Codec(const char *staged)
    {
#pragma unroll
        for (int j = 0; j < lane_lines; j++)
            scales[j] = reinterpret_cast<const float *>(staged)[line_of(j)];
    }

    __device__ static bool is_unusual(uint32_t = 0)
    {
        return false;
    }

    __device__ void take(int, const Pack<T> *packs)
    {
        this->note_nans(packs);
    }

    template <bool Unusual>
    __device__ void weights(const Pack<T> &pack, int, int chunk, uint32_t *pairs) const
    {
#pragma unroll
        for (int i = 0; i < 4; i++)
            pairs[i] = e4m3_pair<Isa, T>(pack.words[2 * chunk + i / 2], i % 2);
    }
};

/* E8M0 scales for each 32 inputs, which multiply the weights. Lane l sees to those of line l, and
 * hands them round. */
template <typename Isa, typename Format, typename T>
struct PowersOfTwo {
    static constexpr bool scales_sums = false;
    static constexpr int pack_bytes = 16 / Format::width; /* of a quad's scales */
    static constexpr int words = pack_bytes * lane_packs / 4;
    static constexpr int missing = shortfall<Format, T>;

    /* A scale in this range, with the shortfall made good, is a normal number of type T. */
    static constexpr unsigned lowest = greater(128 - exponent_bias<T> - missing, 0);
    static constexpr unsigned highest = 127 + exponent_bias<T> - missing;
    static_assert(lowest <= 128 && highest >= 128 && lane_packs == 2);

    uint32_t own_scales[words] = {};
    uint32_t scales[lane_lines] = {};

    PowersOfTwo() = default;
    __device__ explicit PowersOfTwo(const char *staged)
    {
        const Pack<T> slot = reinterpret_cast<const Pack<T> *>(staged)[lane_index()];
#pragma unroll
        for (int i = 0; i < words; i++)
            own_scales[i] = uint32_t((uint64_t(slot.words[i + 1]) << 32 | slot.words[i]) >>
                                     (slot.words[3] & 31));
    }

    __device__ bool is_unusual() const
    {
        uint32_t found = 0;
#pragma unroll
        for (const uint32_t four : own_scales) {
            const uint32_t low_bits = four & 0x7f7f7f7fu;
            found |= four & (low_bits + (255 - highest) * 0x1010101u);
            if constexpr (lowest > 0)
                found |= ~four & ~(low_bits + (128 - lowest) * 0x1010101u);
        }
        return port::ballot(found & byte_signs);
    }

    __device__ static bool is_unusual(uint32_t scale)
    {
        return scale - lowest > highest - lowest;
    }

    __device__ void take(int pack)
    {
        const int byte = (pack * pack_bytes + lane_index() % 4 * pack_bytes / 4) % 4;
#pragma unroll
        for (int j = 0; j < lane_lines; j++)
            scales[j] = Isa::permute_bytes(
                port::shuffle(pack ? own_scales[words - 1] : own_scales[0], line_of(j)), 0,
                0x4440 | byte);
    }

    /* Of a pair of line j that is 2^shortfall too small. */
    template <bool Unusual>
    __device__ uint32_t scaled(uint32_t pair, int j) const
    {
        pair = Isa::template multiply_pairs<T>(
            pair, power_of_two_pair<T>(Unusual ? missing : scales[j] - 127 + missing));
        if constexpr (Unusual) {
            const float scale = Mxfp4::value_of(scales[j]);
            pair = narrow_pair<T>(widen_low<T>(pair) * scale, widen_high<T>(pair) * scale);
        }
        return pair;
    }
};

template <typename Isa, typename T>
struct Codec<Isa, Mxfp4, T> : PowersOfTwo<Isa, Mxfp4, T> {
    using PowersOfTwo<Isa, Mxfp4, T>::PowersOfTwo;

    __device__ void take(int pack, const Pack<T> *)
    {
        PowersOfTwo<Isa, Mxfp4, T>::take(pack);
    }

    template <bool Unusual>
    __device__ void weights(const Pack<T> &pack, int j, int chunk, uint32_t *pairs) const
    {
        e2m1_pairs<Isa, T>(pack.words[chunk], pairs);
#pragma unroll
        for (int i = 0; i < 4; i++)
            pairs[i] = this->template scaled<Unusual>(pairs[i], j);
    }

    __device__ static uint32_t inputs(const Pack<T> &chunk, int i)
    {
        return inputs_for_nibbles<Isa>(chunk, i);
    }
};

template <typename Isa, typename T>
struct Codec<Isa, Mxfp8, T> : PowersOfTwo<Isa, Mxfp8, T>, E4m3Codes<T> {
    using PowersOfTwo<Isa, Mxfp8, T>::PowersOfTwo;

    __device__ void take(int pack, const Pack<T> *packs)
    {
        PowersOfTwo<Isa, Mxfp8, T>::take(pack);
        this->note_nans(packs);
    }

    template <bool Unusual>
    __device__ void weights(const Pack<T> &pack, int j, int chunk, uint32_t *pairs) const
    {
#pragma unroll
        for (int i = 0; i < 4; i++)
            pairs[i] = this->template scaled<Unusual>(
                small_e4m3_pair<Isa, T>(pack.words[2 * chunk + i / 2], i % 2), j);
    }
};

template <typename Isa, typename T>
struct TwoBytesAPack {
    static constexpr bool scales_sums = false;

    const char *staged = nullptr;
    uint32_t scales[lane_lines] = {};

    TwoBytesAPack() = default;
    __device__ explicit TwoBytesAPack(const char *slots) : staged(slots)
    {
    }

    __device__ void take(int pack, const Pack<T> *)
    {
#pragma unroll
        for (int j = 0; j < lane_lines; j++)
            scales[j] = reinterpret_cast<const uint16_t *>(
                staged + line_of(j) * slot_bytes)[4 * pack + lane_index() % 4];
    }

    __device__ static uint32_t inputs(const Pack<T> &chunk, int i)
    {
        return inputs_for_nibbles<Isa>(chunk, i);
    }
};

/* Half of a pack has a scale of its own. */
template <typename Isa, typename T>
struct Codec<Isa, Nvfp4, T> : TwoBytesAPack<Isa, T> {
    using TwoBytesAPack<Isa, T>::TwoBytesAPack;
    using TwoBytesAPack<Isa, T>::scales;

    __device__ bool is_unusual() const
    {
        const Pack<T> slot = reinterpret_cast<const Pack<T> *>(this->staged)[lane_index()];
        uint32_t nans = 0;
#pragma unroll
        for (const uint32_t four : slot.words)
            nans |= e4m3_nans(four);
        return port::ballot(nans & byte_signs);
    }

    __device__ static bool is_unusual(uint32_t two)
    {
        return e4m3_nans(two) & byte_signs;
    }

    template <bool Unusual>
    __device__ void weights(const Pack<T> &pack, int j, int chunk, uint32_t *pairs) const
    {
        const uint32_t two = Isa::template multiply_pairs<T>(
            e4m3_pair<Isa, T>(scales[j], 0),
            power_of_two_pair<T>(shortfall<Nvfp4, T> - Nvfp4::excess_log2));
        const bool is_nan = Unusual && e4m3_nans(scales[j]) >> chunk / 2 * 8 & 0x80;
        const uint32_t scale = is_nan ? ~0u : Isa::repeat_half(two, chunk / 2);
        e2m1_pairs<Isa, T>(pack.words[chunk], pairs);
#pragma unroll
        for (int i = 0; i < 4; i++)
            pairs[i] = Isa::template multiply_pairs<T>(pairs[i], scale);
    }
};

/* A pack is a group, with a scale of type T and no zero point. Its weights are rounded, to the
 * values that dequantising them gives. */
template <typename Isa, typename T>
struct Codec<Isa, Uint4, T> : TwoBytesAPack<Isa, T> {
    using TwoBytesAPack<Isa, T>::TwoBytesAPack;

    __device__ static bool is_unusual(uint32_t = 0)
    {
        return false;
    }

    template <bool Unusual>
    __device__ void weights(const Pack<T> &pack, int j, int chunk, uint32_t *pairs) const
    {
#pragma unroll
        for (int i = 0; i < 4; i++)
            pairs[i] = Isa::template multiply_pairs<T>(
                integer_pair<Isa, T>(pack.words[chunk] >> 4 * i, 15, 8),
                Isa::repeat_half(this->scales[j], false));
    }
};

/* Its weights are rounded likewise. A slot has a word for each of a lane's packs. */
template <typename Isa, typename T>
struct Codec<Isa, AnyUint4, T> : Codec<Isa, Uint4, T> {
    using Codec<Isa, Uint4, T>::Codec;
    using Codec<Isa, Uint4, T>::scales;

    __device__ static uint32_t word_of(uint32_t scale, int zero)
    {
        return Isa::join_halves(scale, nibble_offset<T>(zero), false);
    }

    __device__ void take(int pack, const Pack<T> *)
    {
#pragma unroll
        for (int j = 0; j < lane_lines; j++)
            scales[j] =
                reinterpret_cast<const uint32_t *>(this->staged + line_of(j) * slot_bytes)[pack];
    }

    template <bool Unusual>
    __device__ void weights(const Pack<T> &pack, int j, int chunk, uint32_t *pairs) const
    {
#pragma unroll
        for (int i = 0; i < 4; i++)
            pairs[i] = Isa::template multiply_pairs<T>(
                nibble_pair<Isa, T>(pack.words[chunk] >> 4 * i, Isa::repeat_half(scales[j], true)),
                Isa::repeat_half(scales[j], false));
    }
};

/* Adds the products of a chunk of each line with those of eight rows. */
template <typename Isa, typename OwnCodec, typename T>
__device__ inline void add_chunk(const uint32_t (&pairs)[lane_lines][4], const Pack<T> inputs,
                                 EightRows &to)
{
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
        const uint32_t b[2] = {OwnCodec::inputs(inputs, i), OwnCodec::inputs(inputs, i + 1)};
        add_terms<Isa, T>(to, pairs, i, b);
    }
}

} // namespace moe::sm80::stream::packs
#endif
