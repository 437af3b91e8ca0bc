/* Decoding with quantised weights on mma.sync: weights on its wide side and up to 8 rows on its
 * narrow one. Codes go from global memory to registers, where the streaming GEMM's codecs
 * dequantise them.
 *
 * A tile is one of that GEMM's strips, and its warps take turns along the depth. In a *step*, each
 * of a quad's four lanes takes a 16-byte pack of the same lines. */
#ifndef MOE_CUDA_SM80_QUANT_GEMV_H
#define MOE_CUDA_SM80_QUANT_GEMV_H

#include <type_traits>

#include "backends/cuda/sm80/stream/packs/formats.h"

namespace moe::sm80::stream::packs
{

/* A warp has only one step's loads under way, and leaves it to the others to hide them: that is
 * faster than fewer warps with more registers. */
constexpr int quant_warps_at_once = 24, fewest_quant_warps = 4, most_quant_warps = 8;

template <typename Isa, typename Format, typename T>
struct QuantProduct {
    static constexpr bool is_int4 = is_same<Format, AnyUint4>;
    using OwnCodec = Codec<Isa, Format, T>;
    static constexpr bool has_blocks = OwnCodec::scales_sums || is_int4;
    static constexpr int pack_depth = 128 / Format::width, step_depth = 4 * pack_depth;
    static constexpr int chunks = pack_depth / chunk_size;

    const Params<T> &p;
    const Strip strip;
    const T *in;
    const char *codes[lane_lines] = {}, *scales[lane_lines] = {};
    unsigned scale_lines[lane_lines] = {}; /* in elements: for int4, which has two arrays */
    OwnCodec codec = {};
    EightRows sums = {};
    /* The pointers move along the depth, or ptxas would work each out again at every step. */
    unsigned column_reached = 0;
    int64_t scale_reached = 0;

    __device__ void run()
    {
#pragma unroll
        for (int j = 0; j < lane_lines; j++) {
            const Half &half = p.halves[j / 2];
            const unsigned line = strip.line_in(half, line_of(j));
            codes[j] =
                half.data + strip.expert * half.expert_stride + uint64_t(line) * half.line_stride;
            const int64_t down =
                (has_blocks ? p.block_out.divide(line) : line) * half.scale_stride[1];
            scales[j] = half.scales + strip.expert * half.scale_stride[0] + down;
            scale_lines[j] = unsigned(down / sizeof(T));
        }
#pragma unroll 1
        for (int first = warp_in_block() * step_depth; first < p.depth;
             first += blockDim.x / 32 * step_depth) {
            const Step step = fetch(first);
            bool is_unusual = false;
#pragma unroll
            for (const uint32_t scale : step.scales)
                is_unusual |= OwnCodec::is_unusual(scale);
            if (!has_blocks && port::ballot(is_unusual))
                multiply<true>(step);
            else
                multiply<false>(step);
        }
        if constexpr (Format::width == 8)
            spoil_lines_with_nans<1>(&sums, codec.nans);
        if constexpr (is_same<Format, Nvfp4>) {
#pragma unroll
            for (int i = 0; i < 8; i++)
                sums[i / 4][i % 4] *=
                    p.tensor_scales[i / 4].of(strip.expert) * (1 << Nvfp4::excess_log2);
        }
    }

  private:
    struct Step {
        Pack<T> codes[lane_lines], inputs[chunks];
        uint32_t scales[lane_lines];
        int zeros[lane_lines];
    };

    /* Past the depth, a lane reads the last pack again and takes zeros for inputs. An fp32 scale is
     * the whole quad's. */
    __device__ Step fetch(int first)
    {
        const int own = first + lane_index() % 4 * pack_depth;
        const unsigned column = lesser(own, p.depth - pack_depth);
        const unsigned block =
            has_blocks ? p.block_in.divide(is_int4 ? column : first) : column / 32;
        const int64_t scale_at =
            is_same<Format, Nvfp4> ? column / 16 : block * p.halves[0].scale_stride[2];
        Step step = {};
#pragma unroll
        for (int j = 0; j < lane_lines; j++) {
            codes[j] += (column - column_reached) / (8 / Format::width);
            Isa::load_once(step.codes[j].words, codes[j]);
            if constexpr (is_int4)
                fetch_int4_scale(step, j, scale_lines[j] + unsigned(scale_at / sizeof(T)));
            else
                step.scales[j] = load_scale(scales[j] += scale_at - scale_reached);
        }
        column_reached = column;
        scale_reached = scale_at;
#pragma unroll
        for (int c = 0; c < chunks; c++) {
            if (own < p.depth)
                step.inputs[c] = reinterpret_cast<const Pack<T> *>(in + column)[c];
        }
        return step;
    }

    __device__ static uint32_t load_scale(const char *at)
    {
        return OwnCodec::scales_sums ? *reinterpret_cast<const uint32_t *>(at)
               : Format::width == 4 && !is_same<Format, Mxfp4>
                   ? *reinterpret_cast<const uint16_t *>(at)
                   : uint8_t(*at);
    }

    __device__ void fetch_int4_scale(Step &step, int j, unsigned index) const
    {
        const Half &half = p.halves[j / 2];
        const int64_t first = strip.expert * half.scale_stride[0];
        const char *const zeros = half.zero_points;
        step.scales[j] = load_scale(half.scales + first + uint64_t(index) * sizeof(T));
        step.zeros[j] = zeros ? uint8_t((zeros + first / sizeof(T))[index]) : 8;
    }

    template <bool Unusual>
    __device__ void multiply(const Step &step)
    {
        EightRows parts = {};
        if constexpr (Format::width == 8)
            codec.note_nans(step.codes);
#pragma unroll
        for (int j = 0; j < lane_lines; j++) {
            if constexpr (is_int4)
                codec.scales[j] = OwnCodec::word_of(step.scales[j], step.zeros[j]);
            else if constexpr (OwnCodec::scales_sums)
                codec.scales[j] = bit_cast<float>(step.scales[j]);
            else
                codec.scales[j] = step.scales[j];
        }
#pragma unroll
        for (int chunk = 0; chunk < chunks; chunk++) {
            uint32_t pairs[lane_lines][4];
#pragma unroll
            for (int j = 0; j < lane_lines; j++)
                codec.template weights<Unusual>(step.codes[j], j, chunk, pairs[j]);
            add_chunk<Isa, OwnCodec>(pairs, step.inputs[chunk],
                                     OwnCodec::scales_sums ? parts : sums);
        }
        if constexpr (OwnCodec::scales_sums)
            add_scaled(sums, parts, codec.scales);
    }
};

template <typename Isa, typename Format, typename T>
__global__ void __launch_bounds__(most_quant_warps * 32, quant_warps_at_once / most_quant_warps)
    quant_gemv_kernel(const Params<T> p)
{
    constexpr int rows = quant_tile_rows, columns = strip_lines;
    constexpr int threads = fewest_quant_warps * 32, stride = columns + 4;
    __shared__ RowList<float, rows> list;
    __shared__ Pack<float> staged_packs[most_quant_warps * rows * stride / 4];
    float *const staged = reinterpret_cast<float *>(staged_packs);
    port::enter_kernel();
    RowTile<rows, columns> tile = {};
    if (!tile.find(p, &list))
        return;

    const int quad = lane_index() / 4;
    QuantProduct<Isa, Format, T> product = {
        p,
        {uniform(tile.expert), tile.column_tile * p.strip_stride},
        p.in[list.in[lesser(quad, tile.count - 1)]]};
    product.run();

#pragma unroll
    for (int i = 0; i < 2 * lane_lines; i++) {
        const int row = lane_index() % 4 * 2 + i % 2;
        staged[(warp_in_block() * rows + row) * stride + i / 2 * 8 + quad] =
            product.sums[i / 4][i % 4];
    }
    __syncthreads();
    for (int i = threadIdx.x; i < tile.count * columns; i += blockDim.x) {
        float *const sum = staged + i / columns * stride + i % columns;
        for (unsigned w = 1; w < blockDim.x / 32; w++)
            *sum += sum[w * rows * stride];
    }
    __syncthreads();
    if (threadIdx.x < threads)
        RowEpilogue<T, Gate, rows, columns, threads, true>{p,      tile, list,      staged,
                                                           stride, 0,    tile.count}
            .finish_forward();
}

template <typename Isa>
struct QuantGemv {
    static constexpr RowGemmKernel entry(int tier)
    {
        return {"sm80/quant_gemv", tier, accepts, fits, launch};
    }

  private:
    static bool accepts(const Device &, const moe_row_gemm_desc &desc, int64_t *)
    {
        return quant_tiles_accept(desc) && can_stream(desc) && lines_lie_on(desc, 16) &&
               gemv_takes_scales(desc);
    }

    static moe_status launch(moe_launch *call, const moe_row_gemm_desc &desc)
    {
        return with_codec_format(desc, [&](auto format) {
            return with_16_bit_type(desc.in.dtype, [&](auto type) {
                using Format = std::conditional_t<is_same<decltype(format), Uint4>, AnyUint4,
                                                  decltype(format)>;
                using T = decltype(type);
                Params<T> params(call, desc, quant_tile_rows, strip_lines);
                describe_weights(params, desc);
                const int64_t room = int64_t(device_of(call).multiprocessors) * quant_warps_at_once;
                const bool is_small =
                    int64_t(params.row_tiles) * params.column_tiles * most_quant_warps <= room;
                return run_row_gemm(call, desc, quant_gemv_kernel<Isa, Format, T>, params,
                                    32 * (is_small ? most_quant_warps : fewest_quant_warps), 0);
            });
        });
    }
};

} // namespace moe::sm80::stream::packs
#endif
