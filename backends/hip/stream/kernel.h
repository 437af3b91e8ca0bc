/* The row GEMM for few rows an expert, on AMD's matrix cores. backends/gpu/stream/params.h has the
 * words used here. Each lane multiplies the very weights that it loaded, by 16 or 32 rows. They are
 * the instruction's right operand, so all of a lane's sums are of its own lines, and so are the
 * scales that it needs.
 *
 * A block loads one step while it multiplies another, from its first item to its last, so a short
 * sum streams as a long one does. */
#ifndef MOE_HIP_STREAM_KERNEL_H
#define MOE_HIP_STREAM_KERNEL_H

#include "backends/gpu/stream/epilogue.h"
#include "backends/hip/stream/loader.h"

namespace moe::amd::stream
{

/* The stage holds a step's inputs, and at the end of an item sixteen rows of each warp's sums. */
constexpr int part_bytes = 16 * staged_stride * sizeof(float), stage_bytes = warps * part_bytes;
static_assert(stage_bytes >= input_bytes + 16 * most_rows);
static_assert(stage_bytes + sizeof(Share) < 32 << 10, "two blocks share 64 KiB");

/* A warp's work on one item. */
template <typename Matrix, typename T>
struct Product {
    using Isa = typename Matrix::Instructions;
    static constexpr int lane_sums = 16 * 16 / warp;
    using SixteenRows = float[2][lane_sums];

    const Item &item;
    const int own_warp;
    SixteenRows sums[most_rows / 16] = {};

    /* Rows past the tile's count repeat its last. */
    __device__ void multiply(const StreamParams<T> &p, Round<T> round, const Pack<T> *stage)
    {
        const int lane = lane_here<Isa>();
        const Pack<T> *rows[2];
#pragma unroll
        for (int n = 0; n < 2; n++)
            rows[n] = stage + (item.round_of(own_warp) << p.round_chunks_log2) +
                      lesser(16 * n + lane % 16, item.count - 1) * Inputs<Isa, T>::pitch(p, item);
        const int count = lesser((round.bytes_left + turn_bytes - 1) / turn_bytes, turns);
        const auto multiply_if = [&](moe_format name, auto format) {
            const int end = Isa::uniform_here(p.format == name ? count : 0);
#pragma unroll 1
            for (int turn = 0; turn < end; turn++) {
                add_turn<decltype(format)>(p, round, turn, rows, lane);
                round.drop_turn();
            }
        };
        /* Around a choice of one, the compiler would keep two copies of the round and the sums. */
        multiply_if(MOE_FORMAT_DEFAULT, Plain{});
        multiply_if(MOE_FORMAT_MXFP4, Mxfp4{});
        multiply_if(MOE_FORMAT_NVFP4, Nvfp4{});
        multiply_if(MOE_FORMAT_FP8, Fp8{});
        multiply_if(MOE_FORMAT_UINT4, Uint4{});
    }

    /* Every thread of the block calls this. */
    __device__ void finish(const StreamParams<T> &p, char *stage,
                           const RowList<float, most_rows> &list)
    {
        const float factor = p.format == MOE_FORMAT_FP8 ? MOE_E4M3_HALF_FACTOR : 1;
        float factors[2] = {factor, factor};
        if (p.format == MOE_FORMAT_NVFP4) {
            factors[0] = p.tensor_scales[0].of(list.expert);
            factors[1] = p.tensor_scales[1].of(list.expert);
        }
        __syncthreads();
#pragma unroll 1
        for (int first = 0; first < item.count; first += 16) {
            const auto stage_sums = [&](float *staged) {
                float *own = staged + Isa::here(Matrix::row(0) * staged_stride + Matrix::column(0));
#pragma unroll
                for (int j = 0; j < 2 * lane_sums; j++) {
                    const int h = j / lane_sums, i = j % lane_sums;
                    own[(Matrix::row(i) - Matrix::row(0)) * staged_stride + 16 * h] =
                        factors[h] * sums[0][h][i];
                    sums[0][h][i] = sums[1][h][i];
                }
            };
            finish_rows<Isa>(p, item, list, first, lesser(item.count - first, 16), stage, own_warp,
                             part_bytes, stage_sums, lane_here<Isa>());
        }
    }

  private:
    template <typename Body>
    __device__ void each_sixteen(Body body) const
    {
        body(0);
        if (Isa::uniform_here(item.count) > 16)
            body(1);
    }

    template <typename Format>
    __device__ void add_turn(const StreamParams<T> &p, const Round<T> &round, int turn,
                             const Pack<T> *const *rows, int lane)
    {
        constexpr int chunks = 128 / Format::width / chunk_size;
        const auto codec_of = [&](int h) {
            return Codec<Isa, Format, T>(round.packs[h][0],
                                         {round.scales[h][0], round.zero(h, turn)});
        };
        const Codec<Isa, Format, T> codecs[2] = {codec_of(0), codec_of(1)};
        SixteenRows parts[2] = {};
        SixteenRows *const to = scales_sums<Format> ? parts : sums;
#pragma unroll
        for (int chunk = 0; chunk < chunks; chunk++) {
            const typename Matrix::Terms weights[2] = {Matrix::terms_of(codecs[0].chunk(chunk)),
                                                       Matrix::terms_of(codecs[1].chunk(chunk))};
            each_sixteen([&](int n) {
                const auto inputs =
                    Matrix::terms_at(rows[n] + turn * turn_packs * chunks + chunk, chunks, lane);
#pragma unroll
                for (int j = 0; j < 2 * Matrix::fragments; j++)
                    Matrix::template multiply<T>(to[n][j % 2], inputs.at[j / 2],
                                                 weights[j % 2].at[j / 2]);
            });
        }
        if constexpr (scales_sums<Format>) {
            const auto scale_of = [&](int h) {
                return scale_in_word<is_same<Format, Fp8>>(round.scales[h][0], p.scale_dtype);
            };
            const float scales[2] = {scale_of(0), scale_of(1)};
            each_sixteen([&](int n) {
#pragma unroll
                for (int j = 0; j < 2 * lane_sums; j++)
                    sums[n][j % 2][j / 2] += scales[j % 2] * parts[n][j % 2][j / 2];
            });
        }
    }
};

/* Two blocks are four waves on each SIMD. The loads follow the barriers, which on RDNA wait for any
 * that are under way. */
template <typename Matrix, typename T>
__global__ void __launch_bounds__(threads, 4) stream_kernel(const StreamParams<T> given)
{
    if constexpr (Matrix::in_this_pass) {
        using Isa = typename Matrix::Instructions;
        __shared__ Share share;
        __shared__ Pack<T> stage[stage_bytes / 16];
        port::enter_kernel();
        const int own_warp = uniform(warp_in_block());
        Item item(given, share, share.find(given));
        Weights<Isa, T> weights = {own_warp};
        weights.begin(given, share, item);
        Loaded<Isa, T> next;
        weights.load(given, next);
        share.list_rows(given);

#pragma unroll 1
        while (item.strips > 0) {
            Product<Matrix, T> product = {item, own_warp};
            const int steps = ((given.rounds - 1) >> item.deep_log2) + 1;
            Item coming = item;
            Inputs<Isa, T> inputs;
            inputs.load(Isa::arguments_here(given), share, item, 0);
#pragma unroll 1
            for (int step = 1; step <= steps; step++) {
                const StreamParams<T> &p = Isa::arguments_here(given);
                __syncthreads();
                inputs.store(p, stage, item);
                const Round<T> round = next.round();
                __syncthreads();
                if (step == steps) {
                    coming = item.next(p, share);
                    weights.begin(p, share, coming);
                }
                weights.load(p, next);
                inputs.load(p, share, item, step);
                product.multiply(p, round, stage);
            }
            product.finish(Isa::arguments_here(given), reinterpret_cast<char *>(stage),
                           share.lists[item.tile]);
            item = coming;
        }
    }
}

} // namespace moe::amd::stream
#endif
