/* Decoding with quantised weights on mma.sync: weights on its wide side and up to 8 rows on its
 * narrow one. Codes go from global memory to registers and are decoded there.
 *
 * A tile is Shape::squares times 16 lines, and its warps take turns along the depth. In a *step*,
 * each of a quad's four lanes takes a 16-byte pack of the same lines. The order of a sum's terms is
 * free, so a lane feeds the instruction its own pack and the inputs that go with it. */
#ifndef MOE_CUDA_SM80_CODED_DECODE_H
#define MOE_CUDA_SM80_CODED_DECODE_H

#include "backends/gpu/coded_row_gemm.h"
#include "backends/gpu/matrix_row_gemm.h"

namespace moe::sm80
{

struct CodedShape {
    static constexpr int squares = 2, warps = 4;
    static constexpr int blocks = 6;     /* on a multiprocessor: other warps hide a step's loads */
    static constexpr int prefetched = 0; /* bytes of each line */
};

template <typename Isa, typename Shape, typename Format, typename T>
struct CodedProduct {
    static constexpr bool is_mx = is_same<Format, Mxfp4>;
    static constexpr int lines = 2 * Shape::squares; /* of a lane: 8 apart */
    static constexpr int pack_depth = 128 / Format::width, step_depth = 4 * pack_depth;
    static constexpr int mantissa = 15 - exponent_width<T>;
    static constexpr int bias = (1 << (exponent_width<T> - 1)) - 1;

    /* An MXFP4 scale in this range, with the shortfall made good, is a normal number of type T. */
    static constexpr unsigned lowest_scale = greater(128 - bias - shortfall<Format, T>, 1);
    static constexpr unsigned highest_scale = 127 + bias - shortfall<Format, T>;

    struct Step {
        Pack<T> codes[lines];
        decltype(+typename Format::Scale{}) scales[lines];
    };

    const CodedRowGemm<Format, T, Gate> &p;
    const T *in;
    CodedLine<Format> from[lines];
    float sums[Shape::squares][4];

    __device__ void run()
    {
        const int own = lane_index() % 4 * pack_depth;
#pragma unroll 1
        for (int first = warp_in_block() * step_depth; first < p.depth;
             first += Shape::warps * step_depth) {
            const Step step = fetch(first, own);
            if (port::ballot(is_unusual(step)))
                multiply<true>(step, first + own);
            else
                multiply<false>(step, first + own);
        }
    }

  private:
    /* Past the depth the codes are zeros. An FP8 scale is the whole quad's. */
    __device__ Step fetch(int first, int own) const
    {
        const unsigned column = first + own, scaled = is_mx ? column : first;
        const int64_t scale_at = p.coded[0].scale_at(scaled);
        Step step;
#pragma unroll
        for (int j = 0; j < lines; j++) {
            step.codes[j] = {};
            step.scales[j] = highest_scale;
            if (column < unsigned(p.depth))
                Isa::load_once(step.codes[j].words, from[j].codes + column / (8 / Format::width));
            if (scaled < unsigned(p.depth))
                step.scales[j] = from[j].scales[scale_at];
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

    __device__ static uint32_t power_of_two_pair(uint32_t exponent)
    {
        return (exponent + bias) * (0x10001u << mantissa);
    }

    /* Pair i of a pack. MXFP4 scales differ within a quad, so they multiply the weights. */
    template <bool Unusual>
    __device__ static uint32_t weights(const Step &step, int line, int i)
    {
        constexpr int pairs = 16 / Format::width;
        const uint32_t small =
            decode_pair<Format, T, Unusual>(step.codes[line].words[i / pairs], i % pairs);
        if constexpr (is_mx && !Unusual)
            return Isa::template multiply_pairs<T>(
                small, power_of_two_pair(step.scales[line] - 127 + shortfall<Format, T>));
        const uint32_t unscaled =
            Isa::template multiply_pairs<T>(small, power_of_two_pair(shortfall<Format, T>));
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
    __device__ void multiply(const Step &step, int column)
    {
        constexpr int chunks = pack_depth / chunk_size;
        Pack<T> held[chunks] = {};
#pragma unroll
        for (int c = 0; c < chunks; c++) {
            if (column < p.depth)
                held[c] = reinterpret_cast<const Pack<T> *>(in + column)[c];
        }
        float parts[Shape::squares][4] = {};
#pragma unroll
        for (int i = 0; i < 4 * chunks; i += 2) {
            const uint32_t b[2] = {inputs(held[i / 4], i % 4), inputs(held[i / 4], i % 4 + 1)};
#pragma unroll
            for (int s = 0; s < Shape::squares; s++) {
                const uint32_t a[4] = {
                    weights<Unusual>(step, 2 * s, i), weights<Unusual>(step, 2 * s + 1, i),
                    weights<Unusual>(step, 2 * s, i + 1), weights<Unusual>(step, 2 * s + 1, i + 1)};
                Isa::template mma<T>(is_mx ? sums[s] : parts[s], a, b);
            }
        }
        if constexpr (!is_mx) {
#pragma unroll
            for (int i = 0; i < 4 * Shape::squares; i++)
                sums[i / 4][i % 4] += step.scales[i / 2] * parts[i / 4][i % 4];
        }
    }
};

/* Starts on the tile's weights before the kernel ahead has finished. That one may yet write the
 * ids, so this is a guess, and is read past the cache that the real read will go through. */
template <typename Isa, typename Shape, typename Format, typename T>
__device__ inline void prefetch_tile(const CodedRowGemm<Format, T, Gate> &p)
{
    constexpr int columns = 16 * Shape::squares, across = Shape::warps * 32 / columns;
    RowTile<coded_tile_rows, columns> tile;
    const int64_t at = p.ids.at_slot(tile.locate(p)) * (p.ids.dtype == MOE_I64 ? 2 : 1);
    tile.expert = static_cast<const volatile int32_t *>(p.ids.data)[at];
    if (unsigned(tile.expert) >= unsigned(p.map.experts))
        return;
    const CodedLine<Format> line = p.line(tile, threadIdx.x / across);
    const int bytes = lesser(p.depth / (8 / Format::width), Shape::prefetched);
    for (int byte = threadIdx.x % across * 128; byte < bytes; byte += across * 128)
        Isa::prefetch(line.codes + byte);
    Isa::prefetch(line.scales);
}

template <typename Isa, typename Shape, typename Format, typename T>
__global__ void __launch_bounds__(Shape::warps * 32, Shape::blocks)
    coded_decode_kernel(const CodedRowGemm<Format, T, Gate> p)
{
    constexpr int rows = coded_tile_rows, columns = 16 * Shape::squares;
    constexpr int threads = Shape::warps * 32, stride = columns + 4;
    __shared__ RowList<float, rows> list;
    __shared__ Pack<float> staged_packs[Shape::warps * rows * stride / 4];
    float *const staged = reinterpret_cast<float *>(staged_packs);
    if (Shape::prefetched && p.ids.data)
        prefetch_tile<Isa, Shape>(p);
    port::enter_kernel();
    RowTile<rows, columns> tile;
    if (!tile.find(p, &list))
        return;

    const int quad = lane_index() / 4;
    CodedProduct<Isa, Shape, Format, T> product = {
        p, p.in[list.in[lesser(quad, tile.count - 1)]], {}, {}};
#pragma unroll
    for (int j = 0; j < product.lines; j++)
        product.from[j] = p.line(tile, 8 * j + quad);
    product.run();

#pragma unroll
    for (int i = 0; i < 4 * Shape::squares; i++) {
        const int row = lane_index() % 4 * 2 + i % 2;
        staged[(warp_in_block() * rows + row) * stride + i / 2 * 8 + quad] =
            product.sums[i / 4][i % 4];
    }
    __syncthreads();
    for (int i = threadIdx.x; i < tile.count * columns; i += threads) {
        float *const sum = staged + i / columns * stride + i % columns;
#pragma unroll
        for (int w = 1; w < Shape::warps; w++)
            *sum += sum[w * rows * stride];
    }
    __syncthreads();
    RowEpilogue<T, Gate, rows, columns, threads, true>{p, tile, list, staged, stride, 0, tile.count}
        .finish_forward();
}

template <typename Isa, typename Shape = CodedShape>
struct CodedDecode {
    static constexpr RowGemmKernel entry(int tier)
    {
        return {"sm80/decode_quantised", tier, accepts, operands_start_on_packs, launch};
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
        const bool one_scale_a_step = desc.scaling.block_in % 64 == 0;
        return coded_tiles_accept(desc) && (desc.weight.dtype == MOE_E2M1 || one_scale_a_step) &&
               lines_in_packs(desc.weight) && lines_in_packs(desc.weight2) &&
               has_packed_gate_epilogue(desc);
    }

    static moe_status launch(moe_launch *call, const moe_row_gemm_desc &desc)
    {
        return with_format(desc.weight.dtype, [&](auto format) {
            return with_16_bit_type(desc.in.dtype, [&](auto type) {
                using Format = decltype(format);
                using T = decltype(type);
                return run_row_gemm(call, desc, coded_decode_kernel<Isa, Shape, Format, T>,
                                    CodedRowGemm<Format, T, Gate>(call, desc, 16 * Shape::squares),
                                    Shape::warps * 32, 0);
            });
        });
    }
};

} // namespace moe::sm80
#endif
