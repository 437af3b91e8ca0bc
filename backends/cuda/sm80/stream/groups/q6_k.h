/* GGUF's Q6_K. Half of a block is three runs of bytes, and copying those apart takes three times as
 * many requests of the cache as the block does. So a round is a whole block of half of a strip:
 * items are at least two rounds deep, and two warps share the inputs of each block. */
#ifndef MOE_CUDA_SM80_STREAM_GROUPS_Q6_K_H
#define MOE_CUDA_SM80_STREAM_GROUPS_Q6_K_H

#include "backends/cuda/sm80/stream/groups/blocks.h"

namespace moe::sm80::stream::groups
{

/* What Layout reads is for a line of the whole strip, and so is half of the real size. */
struct Q6_K {
    static constexpr int block_bytes = 210, high_at = 128, scales_at = 192, factor_at = 208;
    static constexpr int packs = 9, round_bytes = block_bytes / 2, round_values = 128;
    static constexpr int input_bytes = 8, least_deep_log2 = 1;
    static constexpr bool has_planes = false, is_skewed = true;
    static constexpr int lines = strip_lines / 2, pitch = 2 * 16 * packs;
    static constexpr int sector = 32; /* a line is staged from the start of one */
};

template <typename Isa, typename T>
struct Loader<Isa, Q6_K, T> {
    const GroupParams<T> &p;
    const Place &place;
    const char *first = nullptr; /* line, at the next round's block */
    uint32_t stride = 0;
    uint32_t eight_lines = 0; /* 0 if there are no more than eight */
    int bytes_left = 0, step_bytes = 0;

    __device__ void begin(const Share &share, const Item &item)
    {
        bytes_left = 0;
        if (item.strip_of(place.warp) >= item.strips)
            return;
        const Strip strip = strip_in(p, share, item, place.warp);
        const int round = item.round_of(place.warp);
        step_bytes = Q6_K::round_bytes << item.deep_log2;
        bytes_left = p.line_bytes - round * Q6_K::round_bytes;
        if (round % 2)
            find(strip, p.halves[1]);
        else
            find(strip, p.halves[0]);
        first += round / 2 * Q6_K::block_bytes;
    }

    __device__ void load(char *stage)
    {
        if (bytes_left <= 0)
            return;
        const int own_line = lane_index() / 16, own = lane_index() % 16 * 16;
        char *const to = stage + (place.warp * Q6_K::lines + own_line) * Q6_K::pitch + own;
        Isa::sync_warp();
#pragma unroll
        for (int line = 0; line < Q6_K::lines; line += 2) {
            const char *from =
                first + ((line % 8 + own_line) * stride + (line < 8 ? 0 : eight_lines));
            const int at = own - int(reinterpret_cast<uintptr_t>(from) % Q6_K::sector);
            Isa::copy_streamed(to + line * Q6_K::pitch, from + at,
                               at > -16 && at < Q6_K::block_bytes);
        }
        first += step_bytes;
        bytes_left -= step_bytes;
    }

    __device__ static void settle(char *)
    {
    }

  private:
    __device__ void find(const Strip &strip, const Half &half)
    {
        stride = half.line_stride;
        eight_lines = strip.has_sixteen_in(half) ? 8 * stride : 0;
        first =
            half.data + strip.expert * half.expert_stride + uint64_t(strip.first_in(half)) * stride;
    }
};

/* A warp's sums stay in the first half until the end. */
template <typename Isa, typename T>
struct Product<Isa, Q6_K, T> {
    using L = Layout<Q6_K>;
    using Place = groups::Place;
    using Loader = groups::Loader<Isa, Q6_K, T>;
    const Place &place;
    Sums<Isa, T> sums;
    const unsigned stride;
    unsigned origin; /* the low bits of the first line's address, at the round to multiply */

    /* The loader has sent for this item's first round. */
    __device__ Product(const Loader &loader, const Share &, const Item &item)
        : place(loader.place), sums{loader.p, item}, stride(loader.stride),
          origin(unsigned(reinterpret_cast<uintptr_t>(loader.first)) - loader.step_bytes)
    {
    }

    __device__ void multiply(char *stage, int)
    {
        sums.with_eights([&](auto eights) { multiply_rows<decltype(eights)::value>(stage); });
        origin += Q6_K::round_bytes << sums.item.deep_log2;
    }

    __device__ void finish(char *stage, const RowList<float, most_rows> &list)
    {
        const bool is_second = sums.item.round_of(place.warp) % 2;
#pragma unroll
        for (int i = 0; i < most_rows / 2; i++) {
            EightRows &eight = sums.at[i / 4];
            eight[1][i % 4] = is_second ? eight[0][i % 4] : 0;
            eight[0][i % 4] = is_second ? 0 : eight[0][i % 4];
        }
        sums.finish(stage, list, place.warp, Q6_K::lines * Q6_K::pitch);
    }

  private:
    /* Lines that do not exist get the wrong skew, and their sums go unused. */
    __device__ const char *block_of(const char *stage, int line) const
    {
        return stage + (place.warp * Q6_K::lines + line) * Q6_K::pitch +
               (origin + line * stride) % Q6_K::sector;
    }

    /* Each run of 16 low bytes has two groups, four apart. Half of the lanes scale each. */
    template <int Eights>
    __device__ void multiply_rows(const char *stage)
    {
        const int lane = lane_index();
        const char *const own = block_of(stage, lane % 16);
        const float factor = widen_low<f16>(two_bytes(own + Q6_K::factor_at));
        const char *const codes[2] = {block_of(stage, line_of(0)) + lane % 4 * 4,
                                      block_of(stage, line_of(1)) + lane % 4 * 4};
        const int first_chunk = (sums.item.round_of(place.warp) & ~1) * L::round_chunks;
        const char *inputs[Eights];
#pragma unroll
        for (int n = 0; n < Eights; n++)
            inputs[n] =
                stage + lane % 4 * Q6_K::input_bytes +
                L::input_at(sums.p, sums.item, lesser(line_of(n), sums.count - 1), first_chunk);
#pragma unroll 1
        for (int side = 0; side < 2; side++) {
#pragma unroll
            for (int run = 0; run < 4; run++) {
                uint32_t pairs[2][4];
#pragma unroll
                for (int j = 0; j < 2; j++) {
                    const uint32_t low = crossed(codes[j] + 64 * side + 16 * run);
                    const uint32_t high =
                        crossed(codes[j] + Q6_K::high_at + 32 * side + run % 2 * 16) >> run / 2 * 2;
                    decode(low, high << 4, pairs[0] + j);
                    decode(low >> 4, high, pairs[1] + j);
                }
                const int group = 8 * side + run;
                const float scale =
                    factor * float(int8_t(own[Q6_K::scales_at + group + lane / 16 * 4]));
#pragma unroll
                for (int i = 0; i < 2; i++)
                    add_group(inputs, group + 4 * i, pairs[i],
                              {port::shuffle(scale, line_of(2 * i)),
                               port::shuffle(scale, line_of(2 * i + 1))});
            }
        }
    }

    template <int Eights>
    __device__ void add_group(const char *(&inputs)[Eights], int group, const uint32_t *pairs,
                              const float (&scales)[2])
    {
#pragma unroll
        for (int n = 0; n < Eights; n++) {
            const Four four = *reinterpret_cast<const Four *>(inputs[n] + 16 * sizeof(T) * group);
            float parts[4] = {};
            Isa::template mma<T>(parts, pairs, four.words);
#pragma unroll
            for (int i = 0; i < 4; i++)
                sums.at[n][0][i] += scales[i / 2] * parts[i];
        }
    }

    /* Bytes 0, 2, 1 and 3 of four, so that the halves' low bytes are neighbours, as are the high.
     */
    __device__ static uint32_t crossed(const char *at)
    {
        return Isa::permute_bytes(two_bytes(at), two_bytes(at + 2), 0x5140);
    }

    /* A line's two of the instruction's four pairs. */
    __device__ static void decode(uint32_t low, uint32_t high, uint32_t *pairs)
    {
        const uint32_t codes = Isa::select_bits(0xf0f0f0fu, low, high);
        pairs[0] = integer_pair<Isa, T>(codes, 63, 32);
        pairs[2] = integer_pair<Isa, T>(codes >> 8, 63, 32);
    }
};

} // namespace moe::sm80::stream::groups
#endif
