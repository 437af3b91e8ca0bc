/* Decoding with quantised weights on mma.sync: weights on its wide side and up to 8 rows on its
 * narrow one. Codes go from global memory to registers and are dequantised there.
 *
 * A tile is 32 lines, and its warps take turns along the depth. In a *step*,
 * each of a quad's four lanes takes a 16-byte pack of the same lines. The order of a sum's terms is
 * free, so a lane feeds the instruction its own pack and the inputs that go with it. */
#ifndef MOE_CUDA_SM80_QUANT_GEMV_H
#define MOE_CUDA_SM80_QUANT_GEMV_H

#include "backends/gpu/gemm/matrix_row_gemm.h"
#include "backends/gpu/quant/gemv.h"

namespace moe::sm80
{

constexpr int quant_squares = 2, quant_columns = 16 * quant_squares;

/* A warp has only one step's loads under way, and leaves it to the others to hide them: that is
 * faster than fewer warps with more registers. */
constexpr int quant_warps_at_once = 24, fewest_quant_warps = 4, most_quant_warps = 8;

template <typename Isa, typename Format, typename T>
struct QuantProduct {
    static constexpr bool is_mx = is_same<Format, Mxfp4>;
    static constexpr int lines = 2 * quant_squares; /* of a lane: 8 apart */
    static constexpr int pack_depth = 128 / Format::width, step_depth = 4 * pack_depth;
    static constexpr int chunks = pack_depth / chunk_size;
    static constexpr int bias = exponent_bias<T>;

    /* An MXFP4 scale in this range, with the shortfall made good, is a normal number of type T. */
    static constexpr unsigned lowest_scale = greater(128 - bias - shortfall<Format, T>, 1);
    static constexpr unsigned highest_scale = 127 + bias - shortfall<Format, T>;

    struct Step {
        Pack<T> codes[lines], inputs[chunks];
        decltype(+typename Format::Scale{}) scales[lines];
    };

    const QuantGemvParams<Format, T, Gate> &p;
    const T *in;
    QuantLine<Format> from[lines];
    float sums[quant_squares][4];
    /* `from` moves along the depth, or ptxas would work each pointer out again at every step. */
    unsigned column_reached = 0;
    int64_t scale_reached = 0;

    __device__ void run()
    {
        const int own = lane_index() % 4 * pack_depth;
#pragma unroll 1
        for (int first = warp_in_block() * step_depth; first < p.depth;
             first += blockDim.x / 32 * step_depth) {
            const Step step = fetch(first, own);
            if (port::ballot(is_unusual(step)))
                multiply<true>(step);
            else
                multiply<false>(step);
        }
    }

  private:
    /* Past the depth, a lane reads the last pack again and takes zeros for inputs. An FP8 scale is
     * the whole quad's. */
    __device__ Step fetch(int first, int own)
    {
        const unsigned column = lesser(first + own, p.depth - pack_depth);
        const int64_t scale_at = p.quant[0].scale_at(is_mx ? column : first);
        Step step = {};
#pragma unroll
        for (int j = 0; j < lines; j++) {
            from[j].codes += (column - column_reached) / (8 / Format::width);
            from[j].scales += scale_at - scale_reached;
            Isa::load_once(step.codes[j].words, from[j].codes);
            step.scales[j] = *from[j].scales;
        }
        column_reached = column;
        scale_reached = scale_at;
#pragma unroll
        for (int c = 0; c < chunks; c++) {
            if (first + own < p.depth)
                step.inputs[c] = reinterpret_cast<const Pack<T> *>(in + column)[c];
        }
        return step;
    }

    /* Whether there is a scale outside that range, or a NaN code. */
    __device__ static bool is_unusual(const Step &step)
    {
        uint32_t found = 0;
#pragma unroll
        for (int j = 0; j < lines; j++) {
            if constexpr (is_mx) {
                found = greater(found, step.scales[j] - lowest_scale);
            } else {
#pragma unroll
                for (const uint32_t word : step.codes[j].words)
                    found |= MOE_E4M3_NAN_SIGNS(word, 0x1010101u);
            }
        }
        return found > (is_mx ? highest_scale - lowest_scale : 0);
    }

    /* Pair i of a pack. MXFP4 scales differ within a quad, so they multiply the weights. */
    template <bool Unusual>
    __device__ static uint32_t weights(const Step &step, int line, int i)
    {
        constexpr int pairs = 16 / Format::width;
        const uint32_t small =
            dequantise_pair<Format, T, Unusual>(step.codes[line].words[i / pairs], i % pairs);
        if constexpr (is_mx && !Unusual)
            return Isa::template multiply_pairs<T>(
                small, power_of_two_pair<T>(step.scales[line] - 127 + shortfall<Format, T>));
        const uint32_t unscaled =
            Isa::template multiply_pairs<T>(small, power_of_two_pair<T>(shortfall<Format, T>));
        if constexpr (is_mx) {
            const float scale = Format::value_of(step.scales[line]);
            return narrow_pair<T>(widen_low<T>(unscaled) * scale, widen_high<T>(unscaled) * scale);
        }
        return unscaled;
    }

    /* The inputs that pair i of a pack multiplies. */
    __device__ static uint32_t inputs(const Pack<T> &chunk, int i)
    {
        constexpr int pairs = 16 / Format::width;
        const int first = i / pairs * 2 * pairs + i % pairs;
        return Isa::join_halves(chunk.words[first / 2], chunk.words[(first + pairs) / 2],
                                first % 2);
    }

    template <bool Unusual>
    __device__ void multiply(const Step &step)
    {
        float parts[quant_squares][4] = {};
#pragma unroll
        for (int i = 0; i < 4 * chunks; i += 2) {
            const uint32_t b[2] = {inputs(step.inputs[i / 4], i % 4),
                                   inputs(step.inputs[i / 4], i % 4 + 1)};
#pragma unroll
            for (int s = 0; s < quant_squares; s++) {
                const uint32_t a[4] = {
                    weights<Unusual>(step, 2 * s, i), weights<Unusual>(step, 2 * s + 1, i),
                    weights<Unusual>(step, 2 * s, i + 1), weights<Unusual>(step, 2 * s + 1, i + 1)};
                Isa::template mma<T>(is_mx ? sums[s] : parts[s], a, b);
            }
        }
        if constexpr (!is_mx) {
#pragma unroll
            for (int i = 0; i < 4 * quant_squares; i++)
                sums[i / 4][i % 4] += step.scales[i / 2] * parts[i / 4][i % 4];
        }
    }
};

template <typename Isa, typename Format, typename T>
__global__ void __launch_bounds__(most_quant_warps * 32, quant_warps_at_once / most_quant_warps)
    quant_gemv_kernel(const QuantGemvParams<Format, T, Gate> p)
{
    constexpr int rows = quant_tile_rows, columns = quant_columns;
    constexpr int threads = fewest_quant_warps * 32, stride = columns + 4;
    __shared__ RowList<float, rows> list;
    __shared__ Pack<float> staged_packs[most_quant_warps * rows * stride / 4];
    float *const staged = reinterpret_cast<float *>(staged_packs);
    port::enter_kernel();
    RowTile<rows, columns> tile = {};
    if (!tile.find(p, &list))
        return;

    const int quad = lane_index() / 4;
    QuantProduct<Isa, Format, T> product = {p, p.in[list.in[lesser(quad, tile.count - 1)]], {}, {}};
#pragma unroll
    for (int j = 0; j < product.lines; j++)
        product.from[j] = p.line(tile, 8 * j + quad);
    product.run();

#pragma unroll
    for (int i = 0; i < 4 * quant_squares; i++) {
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

/* A step must have one scale. */
inline bool quant_gemv_takes_weights(const moe_row_gemm_desc &desc)
{
    return !(desc.head.extras & MOE_EXTRA_ENCODING) &&
           (desc.weight.dtype == MOE_E2M1 || desc.scaling.block_in % 64 == 0);
}

template <typename Isa>
struct QuantGemv {
    static constexpr RowGemmKernel entry(int tier)
    {
        return {"sm80/quant_gemv", tier, accepts, operands_start_on_packs, launch};
    }

  private:
    static bool lines_in_packs(const moe_tensor &weight)
    {
        const int pack = weight.dtype == MOE_E2M1 ? 32 : 16;
        return weight.stride[0] % pack == 0 && weight.stride[1] % pack == 0 &&
               weight.shape[2] % pack == 0;
    }

    static bool accepts(const Device &, const moe_row_gemm_desc &desc, int64_t *)
    {
        return quant_tiles_accept(desc) && quant_gemv_takes_weights(desc) &&
               lines_in_packs(desc.weight) && lines_in_packs(desc.weight2) &&
               has_packed_gate_epilogue(desc);
    }

    static moe_status launch(moe_launch *call, const moe_row_gemm_desc &desc)
    {
        return with_format(desc.weight.dtype, [&](auto format) {
            return with_16_bit_type(desc.in.dtype, [&](auto type) {
                using Format = decltype(format);
                using T = decltype(type);
                const QuantGemvParams<Format, T, Gate> params(call, desc, quant_columns);
                const int64_t room = int64_t(device_of(call).multiprocessors) * quant_warps_at_once;
                const bool is_small =
                    int64_t(params.row_tiles) * params.column_tiles * most_quant_warps <= room;
                return run_row_gemm(call, desc, quant_gemv_kernel<Isa, Format, T>, params,
                                    32 * (is_small ? most_quant_warps : fewest_quant_warps), 0);
            });
        });
    }
};

} // namespace moe::sm80
#endif
