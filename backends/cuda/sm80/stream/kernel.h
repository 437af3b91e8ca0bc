/* The row GEMM for few rows an expert, where reading the weights takes all of the time. The weights
 * are mma.sync's wide operand, and 8 to 32 rows its narrow one. params.h has the words used here.
 *
 * A block loads one step while it multiplies another, from its first item to its last, so a short
 * sum streams as a long one does. At an item's end the warps of a strip add up their sums, in the
 * stage that they have just used. */
#ifndef MOE_CUDA_SM80_STREAM_KERNEL_H
#define MOE_CUDA_SM80_STREAM_KERNEL_H

#include "backends/cuda/sm80/stream/loaders.h"
#include "backends/gpu/gemm/row_epilogue.h"

namespace moe::sm80::stream
{

template <typename Isa, typename Format, typename T>
struct Product {
    using L = Layout<Format>;
    using OwnCodec = Codec<Isa, Format, T>;
    const Params<T> &p;
    const Place &place;
    const Item &item;
    const int count = item.count;
    /* By eight rows, by sixteen lines, and as the instruction has them. */
    float sums[most_rows / 8][2][4] = {};

    /* Where instructions set the pace, it pays to skip half of a round that lies past a line's end.
     */
    __device__ void multiply(char *stage, int bytes_left)
    {
        OwnCodec codec(place.scales(stage));
        if (codec.is_unusual())
            multiply_rows<4, true>(stage, codec, bytes_left);
        else if (count <= 8)
            multiply_rows<1>(stage, codec, bytes_left);
        else if (count <= 16)
            multiply_rows<2>(stage, codec, bytes_left);
        else if (count <= 24)
            multiply_rows<3>(stage, codec, bytes_left);
        else
            multiply_rows<4>(stage, codec, bytes_left);
    }

    /* Every thread of the block calls this. */
    __device__ void finish(char *stage, const RowList<float, most_rows> &list) const
    {
        const int deep = 1 << item.deep_log2;
        const int own_strip = item.strip_of(place.warp), own_round = item.round_of(place.warp);
        const auto staged_by = [&](int round) {
            return reinterpret_cast<float *>(stage +
                                             (round * item.across() + own_strip) * warp_bytes);
        };
        Isa::sync_warp();
        stage_sums(staged_by(own_round));
        const int each = (count + deep - 1) >> item.deep_log2;
        const int first = own_round * each;
        const int end = own_strip < item.strips ? lesser(first + each, count) : 0;
        if (deep > 1) {
            __syncthreads();
#pragma unroll 1
            for (int at = first * staged_stride + lane_index(); at < end * staged_stride;
                 at += staged_stride) {
                float sum = staged_by(0)[at];
#pragma unroll 1
                for (int round = 1; round < deep; round++)
                    sum += staged_by(round)[at];
                staged_by(0)[at] = sum;
            }
        }
        Isa::sync_warp();
        const RowTile<most_rows, strip_lines> tile = {list.expert, count,
                                                      item.first_strip + own_strip};
        if (first < end)
            RowEpilogue<T, Gate, most_rows, strip_lines, 32, true>{p,
                                                                   tile,
                                                                   list,
                                                                   staged_by(0) +
                                                                       first * staged_stride,
                                                                   staged_stride,
                                                                   first,
                                                                   end,
                                                                   unsigned(lane_index())}
                .finish_forward();
        if (deep > 1)
            __syncthreads();
        Isa::sync_warp();
    }

  private:
    __device__ void stage_sums(float *staged) const
    {
        float *own = staged + lane_index() % 4 * 2 * staged_stride + lane_index() / 4;
#pragma unroll
        for (int n = 0; n < most_rows / 8 && 8 * n < count; n++) {
#pragma unroll
            for (int i = 0; i < 8; i++)
                own[(8 * n + i % 2) * staged_stride + i / 2 * 8] = sums[n][i / 4][i % 4];
        }
    }

    /* That many eights of rows. Mind the registers here: a register that spills costs a tenth of
     * the speed. */
    template <int Eights, bool Unusual = false>
    __device__ void multiply_rows(char *stage, OwnCodec &codec, int bytes_left)
    {
        float parts[Eights][2][4] = {};
        const int first_chunk =
            item.round_of(place.warp) * L::round_chunks + lane_index() % 4 * L::chunks;
        int inputs_at[Eights];
#pragma unroll
        for (int n = 0; n < Eights; n++)
            inputs_at[n] = L::input_at(item, lesser(line_of(n), count - 1), first_chunk);
#pragma unroll(Unusual || Eights > 2 ? 1 : lane_packs)
        for (int pack = 0; pack < lane_packs; pack++) {
            if (is_same<Format, Mxfp4> && pack > 0 && bytes_left <= 64 * pack)
                break;
            Pack<T> packs[lane_lines];
#pragma unroll
            for (int j = 0; j < lane_lines; j++)
                packs[j] = *place.pack<T>(stage, pack, j);
            codec.take(pack, packs);
#pragma unroll
            for (int chunk = 0; chunk < L::chunks; chunk++) {
                uint32_t pairs[lane_lines][4];
#pragma unroll
                for (int j = 0; j < lane_lines; j++)
                    codec.template weights<Unusual>(packs[j], j, chunk, pairs[j]);
                const int further = 16 * (4 * L::chunks * pack + chunk);
#pragma unroll
                for (int n = 0; n < Eights; n++) {
                    const char *inputs =
                        stage + (inputs_at[n] ^ further % 128) + further / 128 * 128;
                    add_chunk(pairs, *reinterpret_cast<const Pack<T> *>(inputs),
                              OwnCodec::scales_sums ? parts[n] : sums[n]);
                }
            }
        }
        if constexpr (OwnCodec::scales_sums) {
#pragma unroll
            for (int j = 0; j < lane_lines; j++) {
                const float scale = codec.scale(j);
#pragma unroll
                for (int i = 0; i < 2 * Eights; i++)
                    sums[i / 2][j / 2][j % 2 * 2 + i % 2] +=
                        scale * parts[i / 2][j / 2][j % 2 * 2 + i % 2];
            }
        }
    }

    __device__ static void add_chunk(const uint32_t (&pairs)[lane_lines][4], const Pack<T> inputs,
                                     float (&to)[2][4])
    {
#pragma unroll
        for (int i = 0; i < 4; i += 2) {
            const uint32_t b[2] = {OwnCodec::inputs(inputs, i), OwnCodec::inputs(inputs, i + 1)};
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const uint32_t a[4] = {pairs[2 * half][i], pairs[2 * half + 1][i],
                                       pairs[2 * half][i + 1], pairs[2 * half + 1][i + 1]};
                Isa::template mma<T>(to[half], a, b);
            }
        }
    }
};

/* A warp refills its own part of a stage as soon as it is done with it, but the inputs wait for the
 * whole block. So each step makes two groups of copies. */
template <typename Isa, typename Format, typename T>
__global__ void __launch_bounds__(threads, 2) stream_kernel(const Params<T> p)
{
    __shared__ Share share;
    if (!p.starts_early)
        port::enter_kernel();
    Item item(p, share, share.find(p));
    const Place place;
    char *const ring = port::shared_memory();
    WeightLoader<Isa, Format, T> weights = {p, place};
    weights.begin(share, item);
    weights.load(ring);
    if (p.starts_early)
        port::enter_kernel();
    share.list_rows(p);
    if (item.strips > 0)
        load_inputs<Isa, Format>(p, share, item, 0, ring);
    Isa::commit();

#pragma unroll 1
    for (int now = 0; item.strips > 0;) {
        Product<Isa, Format, T> product = {p, place, item};
        const int steps = ((p.rounds - 1) >> item.deep_log2) + 1;
        const bool has_strip = item.strip_of(place.warp) < item.strips;
        int bytes_left = has_strip ? p.line_bytes - item.round_of(place.warp) * round_bytes : 0;
#pragma unroll 1
        for (int step = 1; step <= steps; step++, bytes_left -= round_bytes << item.deep_log2) {
            char *const other = ring + (p.stage_bytes - now);
            Item coming = item;
            if (step == steps) {
                coming = item.next(p, share);
                weights.begin(share, coming);
            }
            weights.load(other);
            Isa::commit();
            Isa::template wait<1>();
            __syncthreads();
            if (coming.strips > 0)
                load_inputs<Isa, Format>(p, share, coming, step == steps ? 0 : step, other);
            Isa::commit();
            if (bytes_left > 0)
                product.multiply(ring + now, bytes_left);
            now = p.stage_bytes - now;
        }
        product.finish(ring + (p.stage_bytes - now), share.lists[item.tile]);
        item = item.next(p, share);
    }
}

} // namespace moe::sm80::stream
#endif
