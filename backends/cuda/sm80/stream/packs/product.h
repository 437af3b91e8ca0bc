/* Streaming the formats in which each lane can multiply whole packs of codes: those whose scales
 * are exact factors of the weights, or the same for a whole round. */
#ifndef MOE_CUDA_SM80_STREAM_PACKS_PRODUCT_H
#define MOE_CUDA_SM80_STREAM_PACKS_PRODUCT_H

#include "backends/cuda/sm80/stream/packs/loader.h"
#include "backends/cuda/sm80/stream/sums.h"

namespace moe::sm80::stream::packs
{

template <typename Isa, typename Format, typename T>
struct Product {
    using L = Layout<Format>;
    using Place = packs::Place;
    using Loader = packs::Loader<Isa, Format, T>;
    using OwnCodec = Codec<Isa, Format, T>;
    const Place &place;
    Sums<Isa, T> sums;
    float factor = 1; /* of the sums, in the half that the lane's own line is in */

    __device__ Product(const Loader &loader, const Share &share, const Item &item)
        : place(loader.place), sums{loader.p, item}
    {
        if constexpr (is_same<Format, Nvfp4>) {
            const int expert = share.lists[item.tile].expert;
            const TensorScale *both = sums.p.tensor_scales;
            factor = lane_index() < 16 ? both[0].of(expert) : both[1].of(expert);
        }
    }

    /* Where instructions set the pace, it pays to skip half of a round that lies past a line's end.
     */
    __device__ void multiply(char *stage, int bytes_left)
    {
        OwnCodec codec(place.scales(stage));
        if (codec.is_unusual())
            multiply_rows<4, true>(stage, codec, bytes_left);
        else
            sums.with_eights([&](auto eights) {
                multiply_rows<decltype(eights)::value>(stage, codec, bytes_left);
            });
    }

    __device__ void finish(char *stage, const RowList<float, most_rows> &list)
    {
        if constexpr (is_same<Format, Nvfp4>) {
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const float scale = port::shuffle(factor, 16 * half) * (1 << Nvfp4::excess_log2);
#pragma unroll
                for (int i = 0; i < most_rows / 2; i++)
                    sums.at[i / 4][half][i % 4] *= scale;
            }
        }
        sums.finish(stage, list, place.warp, warp_bytes);
    }

  private:
    /* That many eights of rows. Mind the registers here: a register that spills costs a tenth of
     * the speed. */
    template <int Eights, bool Unusual = false>
    __device__ void multiply_rows(char *stage, OwnCodec &codec, int bytes_left)
    {
        const Item &item = sums.item;
        const int first_chunk =
            item.round_of(place.warp) * L::round_chunks + lane_index() % 4 * L::chunks;
        int inputs_at[Eights];
#pragma unroll
        for (int n = 0; n < Eights; n++)
            inputs_at[n] =
                L::input_at(sums.p, item, lesser(line_of(n), sums.count - 1), first_chunk);
#pragma unroll(Unusual || Eights > (Format::width == 8 ? 1 : 2) ? 1 : lane_packs)
        for (int pack = 0; pack < lane_packs; pack++) {
            if (Format::width == 4 && pack > 0 && bytes_left <= 64 * pack)
                break;
            Pack<T> packs[lane_lines];
#pragma unroll
            for (int j = 0; j < lane_lines; j++)
                packs[j] = *place.pack<T>(stage, pack, j);
            codec.take(pack, packs);
            const auto inputs = [&](int n, int chunk) {
                const int further = 16 * (4 * L::chunks * pack + chunk);
                return *reinterpret_cast<const Pack<T> *>(stage + (inputs_at[n] ^ further % 128) +
                                                          further / 128 * 128);
            };
            uint32_t pairs[L::chunks][lane_lines][4];
#pragma unroll
            for (int chunk = 0; chunk < L::chunks; chunk++) {
#pragma unroll
                for (int j = 0; j < lane_lines; j++)
                    codec.template weights<Unusual>(packs[j], j, chunk, pairs[chunk][j]);
#pragma unroll
                for (int n = 0; n < Eights && !OwnCodec::scales_sums; n++)
                    add_chunk<Isa, OwnCodec>(pairs[chunk], inputs(n, chunk), sums.at[n]);
            }
            if constexpr (OwnCodec::scales_sums) {
#pragma unroll
                for (int n = 0; n < Eights; n++) {
                    EightRows parts = {};
#pragma unroll
                    for (int chunk = 0; chunk < L::chunks; chunk++)
                        add_chunk<Isa, OwnCodec>(pairs[chunk], inputs(n, chunk), parts);
                    add_scaled(sums.at[n], parts, codec.scales);
                }
            }
        }
        if constexpr (Format::width == 8)
            spoil_lines_with_nans<Eights>(sums.at, codec.nans);
    }
};

} // namespace moe::sm80::stream::packs
#endif
