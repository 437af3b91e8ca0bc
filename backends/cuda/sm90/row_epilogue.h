/* The row GEMM's epilogues. Each warp finishes its own 16 rows of a tile, with no other's help.
 *
 * Half of the rounded product goes at once to the warp's staging area, as 16 rows of 16 packs, and
 * the other half waits in registers for its turn. Slices then read whole packs back, so that every
 * access to global memory is 16 bytes a lane along a row. */
#ifndef MOE_SM90_ROW_EPILOGUE_H
#define MOE_SM90_ROW_EPILOGUE_H

#include "backends/cuda/sm90/row_params.h"

namespace moe::sm90
{

enum class Epilogue { none, wide, activation, gradient }; /* wide is none with an fp32 output */

constexpr int warp_rows = 16;
constexpr int half_words = tile_sums / 4;

/* A tile's bias, spread over a warp's lanes. It is fetched as bits, and widened only when it is
 * added, so that the loads overlap each other and the last step. */
struct Bias {
    static constexpr int count = tile_width / 32;
    uint32_t bits[count];

    template <typename Bits>
    __device__ void fetch_run(const RowParams &p, const RowTile &tile, const Floats &bias,
                              int parity)
    {
#pragma unroll
        for (int j = 0; j < count / 2; j++) {
            const int i = j / 2 * 4 + 2 * parity + j % 2;
            const int column =
                p.columns.start_of(tile.across, i / 2) + i % 2 * 32 + threadIdx.x % 32;
            if (bias.data && column < p.columns.width)
                bits[i] = static_cast<const Bits *>(bias.data)[bias.at(tile.expert, column)];
        }
    }

    __device__ void fetch(const RowParams &p, const RowTile &tile)
    {
#pragma unroll
        for (uint32_t &value : bits)
            value = 0;
#pragma unroll
        for (int parity = 0; parity < 2; parity++) {
            const Floats &bias = p.bias[p.columns.run_of(parity)];
            if (bias.dtype == MOE_F32)
                fetch_run<uint32_t>(p, tile, bias, parity);
            else
                fetch_run<uint16_t>(p, tile, bias, parity);
        }
    }

    __device__ void add(const RowParams &p, float *staging, float (&sums)[tile_sums]) const
    {
        const int lane = threadIdx.x % 32;
        __syncwarp();
#pragma unroll
        for (int i = 0; i < count; i++) {
            const moe_dtype dtype = p.bias[p.columns.run_of(i / 2)].dtype;
            staging[32 * i + lane] = dtype == MOE_F32    ? bit_cast<float>(bits[i])
                                     : dtype == MOE_BF16 ? widen_low<bf16>(bits[i])
                                                         : widen_low<f16>(bits[i]);
        }
        __syncwarp();
#pragma unroll
        for (int i = 0; i < tile_sums; i += 4) {
            const float2 bias = reinterpret_cast<const float2 *>(staging)[i + lane % 4];
            sums[i] += bias.x;
            sums[i + 1] += bias.y;
            sums[i + 2] += bias.x;
            sums[i + 3] += bias.y;
        }
        __syncwarp();
    }
};

/* `tile` is cut down to the warp's rows, here and below. */
template <typename T>
__device__ inline void add_and_scale(const RowParams &p, const RowTile &tile,
                                     float (&sums)[tile_sums])
{
    const int lane = threadIdx.x % 32;
    if (!p.addend.data && !p.scale.data)
        return;
#pragma unroll
    for (int lower = 0; lower < 2; lower++) {
        const int row = tile.first_row + lesser(lane / 4 + 8 * lower, tile.rows - 1);
        const float scale = p.scale.load_slot(p.map.slot_of(row), 1.0f);
        const int first = tile.across * tile_width + 2 * (lane % 4);
        const uint16_t *addend = p.addend[row] + first;
        const int width = p.addend.data ? p.columns.width - first : 0;
#pragma unroll
        for (int i = 0; i < tile_width / 8; i++) {
            const uint32_t pair =
                8 * i < width ? *reinterpret_cast<const uint32_t *>(addend + 8 * i) : 0;
            float *two = sums + 4 * i + 2 * lower;
            two[0] = scale * (two[0] + widen_low<T>(pair));
            two[1] = scale * (two[1] + widen_high<T>(pair));
        }
    }
}

/* An fp32 output is rare and narrow (a router's logits), so it goes straight from the registers. */
__device__ inline void store_wide(const RowParams &p, const RowTile &tile,
                                  const float (&sums)[tile_sums])
{
    const int lane = threadIdx.x % 32;
    const int first = tile.across * tile_width + 2 * (lane % 4);
#pragma unroll
    for (int lower = 0; lower < 2; lower++) {
        if (lane / 4 + 8 * lower >= tile.rows)
            return;
        const int place = p.map.place(p.out_at, tile.first_row + lane / 4 + 8 * lower);
        float *out = reinterpret_cast<float *>(p.out.data) + place * p.out.stride + first;
#pragma unroll
        for (int i = 0; i < tile_width / 4; i++)
            if (first + i / 2 * 8 + i % 2 < p.columns.width)
                out[i / 2 * 8 + i % 2] = sums[i / 2 * 4 + 2 * lower + i % 2];
    }
}

/* Eight gates and their ups, from the two packs of z that hold them, and back. */
template <typename T>
__device__ inline void separate(Pack<T> &first, Pack<T> &second)
{
    const Pack<T> both[] = {first, second};
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const uint32_t *two = both[i / 2].words + i % 2 * 2;
        first.words[i] = __byte_perm(two[0], two[1], 0x5410);
        second.words[i] = __byte_perm(two[0], two[1], 0x7632);
    }
}

template <typename T>
__device__ inline void interleave(Pack<T> &first, Pack<T> &second)
{
    const Pack<T> gates = first;
    const Pack<T> ups = second;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const uint32_t selector = i % 2 ? 0x7632 : 0x5410;
        first.words[i] = __byte_perm(gates.words[i / 2], ups.words[i / 2], selector);
        second.words[i] = __byte_perm(gates.words[2 + i / 2], ups.words[2 + i / 2], selector);
    }
}

/* The part of a tile's epilogue that is still to run. */
template <typename T, Epilogue kind>
struct Backlog {
    static constexpr int slices_per_half = kind == Epilogue::none         ? 2
                                           : kind == Epilogue::activation ? 4
                                                                          : 8;
    static constexpr int slice_rows = warp_rows / slices_per_half;
    /* The gradient starts with a slice that only fetches. */
    static constexpr int first_slice = kind == Epilogue::gradient ? -1 : 0;
    static constexpr int most_slices = 2 * slices_per_half - first_slice;

    const RowParams &p;
    const uint32_t staging;
    const int lane = threadIdx.x % 32;
    RowTile tile = {};
    int slice = 0;
    int slices = 0;
    uint32_t second_half[half_words] = {};
    float row_scale = 1;    /* of row lane%16 */
    Pack<T> next_z[2] = {}; /* for the next slice */

    __device__ uint32_t staged(int row, int pack) const
    {
        return staging + row * 256 + (pack ^ row % 8) * 16;
    }

    __device__ void stage(const uint32_t *words) const
    {
        __syncwarp();
#pragma unroll
        for (int i = 0; i < half_words; i += 4)
            store_matrices<false>(staged(lane % 16, i / 2 + lane / 16), words + i);
        __syncwarp();
    }

    __device__ void begin(const RowTile &finished, const float (&sums)[tile_sums])
    {
        uint32_t first_half[half_words];
        round_sums<T, half_words>(first_half, sums);
        stage(first_half);
        round_sums<T, half_words>(second_half, sums + tile_sums / 2);
        tile = finished;
        slice = first_slice;
        slices = p.columns.halves_in(tile.across) * slices_per_half;
    }

    __device__ bool is_done() const
    {
        return kind == Epilogue::wide || slice >= slices;
    }

    __device__ void run_slice()
    {
        if (slice == slices_per_half)
            stage(second_half);
        const int half = slice >= slices_per_half;
        const int row = (slice - half * slices_per_half) * slice_rows;
        if constexpr (kind == Epilogue::none) {
            store(half, row + lane / 16);
        } else if constexpr (kind == Epilogue::activation) {
            activate(half, row + lane / 8);
        } else if constexpr (kind == Epilogue::gradient) {
            /* The next step waits for the fetch, so it had better start first. */
            const Pack<T> z[] = {next_z[0], next_z[1]};
            fetch_z(slice + 1);
            if (slice < 0)
                prepare_gradient();
            else
                differentiate(half, row + lane / 16, z[0], z[1]);
        }
        slice++;
    }

    template <typename U>
    __device__ static T *row_in(const Vectors<U> &vectors, int row)
    {
        return reinterpret_cast<T *>(vectors.data) + row * vectors.stride;
    }

    __device__ void store(int half, int row) const
    {
        const int box_index = 2 * half + lane % 16 / 8;
        const int column = p.columns.start_of(tile.across, box_index) + lane % 8 * 8;
        const int offset = p.columns.run_of(box_index) * p.columns.width + column;
        Pack<T> packs[slice_rows / 2];
#pragma unroll
        for (int i = 0; i < slice_rows / 2; i++)
            packs[i] = load_shared_pack<T>(staged(row + 2 * i, lane % 16));
#pragma unroll
        for (int i = 0; i < slice_rows / 2; i++)
            if (row + 2 * i < tile.rows && column < p.columns.width)
                store_global_pack(
                    row_in(p.out, p.map.place(p.out_at, tile.first_row + row + 2 * i)) + offset,
                    packs[i]);
    }

    /* Where the two packs that hold pairs `column` and on lie in a row of z. */
    __device__ int first_of_z(int column) const
    {
        return column << p.interleaved;
    }

    __device__ int second_of_z() const
    {
        return p.interleaved ? 8 : p.pairs;
    }

    template <typename Body>
    __device__ void with_gate(Body body) const
    {
        if (p.is_swiglu)
            body(SwiGlu{});
        else
            body(p.gate);
    }

    __device__ void activate(int half, int row) const
    {
        const int column = (2 * tile.across + half) * box + lane % 8 * 8;
        const int pack = lane % 8 << p.interleaved;
        Pack<T> gates = load_shared_pack<T>(staged(row, pack));
        Pack<T> ups = load_shared_pack<T>(staged(row, pack + (p.interleaved ? 1 : 8)));
        if (row >= tile.rows || column >= p.pairs)
            return;
        if (p.z.data) {
            T *z = row_in(p.z, tile.first_row + row) + first_of_z(column);
            store_global_pack(z, gates);
            store_global_pack(z + second_of_z(), ups);
        }
        if (p.interleaved)
            separate(gates, ups);
        float a[8];
        with_gate([&](const auto &gate) {
#pragma unroll
            for (int i = 0; i < 8; i++)
                a[i] = gate(gates[i], ups[i]);
        });
        store_global_pack(row_in(p.out, tile.first_row + row) + column, Pack<T>::of(a));
    }

    __device__ int gradient_column(int half) const
    {
        return tile.across * tile_width + half * (tile_width / 2) + lane % 16 * 8;
    }

    /* Loads the rows' scales, and sends for their z, so that each slice finds its own in L2. */
    __device__ void prepare_gradient()
    {
        const int row = tile.first_row + lesser(lane % 16, tile.rows - 1);
#pragma unroll
        for (int i = 0; i < b_boxes; i++) {
            const int column = tile.across * tile_width + i * box;
            const int other = lane / 16 * (p.interleaved ? box : p.pairs);
            if (first_of_z(column) + other < 2 * p.pairs)
                prefetch_to_l2(row_in(p.z, row) + first_of_z(column) + other);
        }
        row_scale = p.scale.load_slot(p.map.slot_of(row), 1.0f);
    }

    __device__ void fetch_z(int for_slice)
    {
        const int row = for_slice % slices_per_half * slice_rows + lane / 16;
        const int column = gradient_column(for_slice / slices_per_half);
        if (for_slice < slices && row < tile.rows && column < p.pairs) {
            const T *z = row_in(p.z, tile.first_row + row) + first_of_z(column);
            next_z[0] = load_global_pack(z);
            next_z[1] = load_global_pack(z + second_of_z());
        }
    }

    __device__ void differentiate(int half, int row, Pack<T> gates, Pack<T> ups)
    {
        const int column = gradient_column(half);
        const Pack<T> d_a = load_shared_pack<T>(staged(row, lane % 16));
        const float scale = port::shuffle(row_scale, row);
        float dot = 0;
        if (row < tile.rows && column < p.pairs) {
            Pack<T> scaled_a;
            if (p.interleaved)
                separate(gates, ups);
            with_gate([&](const auto &gate) {
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    float a[2], by_gate[2], by_up[2];
#pragma unroll
                    for (int j = 0; j < 2; j++) {
                        a[j] = gate(gates[2 * i + j], ups[2 * i + j], by_gate + j, by_up + j);
                        dot += a[j] * d_a[2 * i + j];
                        by_gate[j] *= scale * d_a[2 * i + j];
                        by_up[j] *= scale * d_a[2 * i + j];
                    }
                    scaled_a.words[i] = narrow_pair<T>(scale * a[0], scale * a[1]);
                    gates.words[i] = narrow_pair<T>(by_gate[0], by_gate[1]);
                    ups.words[i] = narrow_pair<T>(by_up[0], by_up[1]);
                }
            });
            if (p.interleaved)
                interleave(gates, ups);
            T *d_z = row_in(p.out, tile.first_row + row) + first_of_z(column);
            store_global_pack(d_z, gates);
            store_global_pack(d_z + second_of_z(), ups);
            if (p.scaled_a.data)
                store_global_pack(row_in(p.scaled_a, tile.first_row + row) + column, scaled_a);
        }
#pragma unroll
        for (int distance = 8; distance > 0; distance /= 2)
            dot += port::shuffle_xor(dot, distance);
        if (p.scale_parts && row < tile.rows && lane % 16 == 0)
            p.scale_parts[int64_t(2 * tile.across + half) * p.map.rows + tile.first_row + row] =
                dot;
    }
};

} // namespace moe::sm90
#endif
