/* The row GEMM's epilogues. Each warp finishes its own 16 rows of a tile, with no other's help.
 *
 * Half of the rounded product goes at once to the warp's staging area, as 16 rows of 16 packs, and
 * the other half waits in registers for its turn. Slices then read whole packs back, so that every
 * access to global memory is 16 bytes a lane along a row. */
#ifndef MOE_SM90_ROW_EPILOGUE_H
#define MOE_SM90_ROW_EPILOGUE_H

#include "backends/cuda/common/gate_packs.h"
#include "backends/cuda/sm90/row_params.h"

namespace moe::sm90
{

constexpr int half_words = tile_sums / 4;

/* Where a staging area holds a pack. */
__device__ inline uint32_t staged_at(unsigned row, unsigned pack)
{
    return row * 256 + (pack ^ row % 8) * 16;
}

/* The part of a tile's epilogue that is still to run, with `tile` cut down to the warp's rows.
 * Given a `half_distance`, it finds both halves staged, that far apart. */
template <typename T, Epilogue kind, int half_distance = 0>
struct Backlog {
    static constexpr unsigned slices_per_half = slices_for(kind);
    static constexpr unsigned slice_rows = warp_rows / slices_per_half;
    /* The gradient starts with a slice that only fetches. */
    static constexpr int first_slice = kind == Epilogue::gradient ? -1 : 0;

    const RowParams &p;
    const uint32_t staging;
    uint32_t lane = threadIdx.x % 32;
    RowTile tile = {};
    int slice = 0;
    int slices = 0;
    uint32_t second_half[half_words] = {};
    float row_scale = 1;    /* of row lane%16; in fp16, lanes 16 and on hold scaled_a's */
    Pack<T> next_z[2] = {}; /* for the next slice */

    __device__ void begin(const RowTile &finished, const float (&sums)[tile_sums])
    {
        uint32_t first_half[half_words];
        round_sums<T, half_words>(first_half, sums);
        stage(first_half);
        round_sums<T, half_words>(second_half, sums + tile_sums / 2);
        begin(finished);
    }

    __device__ void begin(const RowTile &finished)
    {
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
        keep(lane); /* or all that follows from it would hold registers between slices */
        if (half_distance == 0 && slice == slices_per_half)
            stage(second_half);
        const unsigned half = slice / slices_per_half;
        const unsigned row = slice % slices_per_half * slice_rows;
        if constexpr (kind == Epilogue::none) {
            store(half, row + lane / 16);
        } else if constexpr (kind == Epilogue::activation) {
            activate(half, row + lane / 8, [&](const float *a) {
                store_global_pack(
                    place_in(p.out, tile.first_row + row + lane / 8, activation_column(half)),
                    Pack<T>::of(a));
            });
        } else if constexpr (kind == Epilogue::gradient) {
            /* The next step waits for the fetch, so it had better start first. */
            const Pack<T> z[] = {next_z[0], next_z[1]};
            fetch_z();
            if (slice < 0) {
                fetch_scale();
            } else {
                differentiate(half, row + lane / 16, z[0], z[1]);
                if (row + slice_rows == warp_rows && p.scale_parts)
                    add_dots(half);
            }
        }
        slice++;
    }

    __device__ uint32_t staged(unsigned row, unsigned pack) const
    {
        return staging + (half_distance ? slice / slices_per_half * half_distance : 0) +
               staged_at(row, pack);
    }

    __device__ void stage(const uint32_t *words)
    {
        keep(lane);
        const uint32_t first = staged(lane % 16, lane / 16);
        __syncwarp();
#pragma unroll
        for (int i = 0; i < half_words; i += 4)
            store_matrices<false>((first ^ i % 16 * 8) + i / 16 * 128, words + i);
        __syncwarp();
    }

    __device__ bool has_row(unsigned row) const
    {
        return int(row) < tile.rows;
    }

    template <typename U>
    __device__ static T *place_in(const Vectors<U> &vectors, uint32_t row, uint32_t column)
    {
        return reinterpret_cast<T *>(vectors.data) +
               (uint64_t(row) * uint32_t(vectors.stride) + column);
    }

    __device__ void store(unsigned half, unsigned row) const
    {
        const int box_index = 2 * half + lane % 16 / 8;
        const int column = p.columns.start_of(tile.across, box_index) + lane % 8 * 8;
        const int offset = p.columns.run_of(box_index) * p.columns.width + column;
        Pack<T> packs[slice_rows / 2];
#pragma unroll
        for (unsigned i = 0; i < slice_rows / 2; i++)
            packs[i] = load_shared_pack<T>(staged(row + 2 * i, lane % 16));
#pragma unroll
        for (unsigned i = 0; i < slice_rows / 2; i++)
            if (has_row(row + 2 * i) && column < p.columns.width)
                store_global_pack(
                    place_in(p.out, p.map.place(p.out_at, tile.first_row + row + 2 * i), offset),
                    packs[i]);
    }

    /* Where the two packs that hold pairs `column` and on lie in a row of z. */
    __device__ int first_of_z(int column) const
    {
        return column << p.interleaved;
    }

    __device__ uint32_t second_of_z() const
    {
        return p.interleaved ? 8 : p.pairs;
    }

    /* Calls body(gate, interleaved). */
    template <typename Body>
    __device__ void with_gate(Body body) const
    {
        if (p.is_plain_swiglu)
            body(SwiGlu{}, false);
        else
            body(p.gate, p.interleaved);
    }

    __device__ int activation_column(unsigned half) const
    {
        return (2 * tile.across + half) * box + lane % 8 * 8;
    }

    /* Stores z, and calls use(a) with the lane's eight activations, if it has any. */
    template <typename Use>
    __device__ void activate(unsigned half, unsigned row, Use use) const
    {
        const int column = activation_column(half);
        const int pack = lane % 8 << p.interleaved;
        Pack<T> gates = load_shared_pack<T>(staged(row, pack));
        Pack<T> ups = load_shared_pack<T>(staged(row, pack + (p.interleaved ? 1 : 8)));
        if (!has_row(row) || column >= p.pairs)
            return;
        if (p.z.data) {
            T *z = place_in(p.z, tile.first_row + row, first_of_z(column));
            store_global_pack(z, gates);
            store_global_pack(z + second_of_z(), ups);
        }
        with_gate([&](const auto &gate, bool interleaved) {
            if (interleaved)
                separate(gates, ups);
            float a[8];
#pragma unroll
            for (int i = 0; i < 8; i++)
                a[i] = gate(gates[i], ups[i]);
            use(a);
        });
    }

    __device__ int gradient_column(unsigned half) const
    {
        return tile.across * tile_width + half * (tile_width / 2) + lane % 16 * 8;
    }

    __device__ void fetch_scale()
    {
        const int row = tile.first_row + lesser<int>(lane % 16, tile.rows - 1);
        const int slot = p.map.slot_of(row);
        row_scale = is_same<T, f16> && p.a_scale && lane >= 16 ? p.a_scale[slot]
                                                               : p.scale.load_slot(slot, 1.0f);
    }

    /* Calls use(z) with the lane's first pack of z in a slice, if it has one. */
    template <typename Use>
    __device__ void with_z(int for_slice, Use use) const
    {
        const unsigned row = for_slice % slices_per_half * slice_rows + lane / 16;
        const int column = gradient_column(for_slice / slices_per_half);
        if (for_slice < slices && has_row(row) && column < p.pairs)
            use(place_in(p.z, tile.first_row + row, first_of_z(column)));
    }

    /* Loads the next slice's z, and sends for the one after. To send for a whole tile's at once
     * would hold up the loader's boxes. */
    __device__ void fetch_z()
    {
        with_z(slice + 1, [&](const T *z) {
            next_z[0] = load_global_pack(z);
            next_z[1] = load_global_pack(z + second_of_z());
        });
        with_z(slice + 2, [&](const T *z) { prefetch_to_l2(z + lane % 2 * second_of_z()); });
    }

    /* Each lane's part of d_scale takes the place of the row's first packs, for add_dots. */
    __device__ void differentiate(unsigned half, unsigned row, Pack<T> gates, Pack<T> ups)
    {
        const int column = gradient_column(half);
        const Pack<T> d_a = load_shared_pack<T>(staged(row, lane % 16));
        const float scale = port::shuffle(row_scale, row);
        const float a_scale = is_same<T, f16> ? port::shuffle(row_scale, row + 16) : scale;
        float dot = 0;
        if (has_row(row) && column < p.pairs) {
            with_gate([&](const auto &gate, bool interleaved) {
                Pack<T> scaled_a;
                if (interleaved)
                    separate(gates, ups);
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
                    scaled_a.words[i] = narrow_pair<T>(a_scale * a[0], a_scale * a[1]);
                    gates.words[i] = narrow_pair<T>(by_gate[0], by_gate[1]);
                    ups.words[i] = narrow_pair<T>(by_up[0], by_up[1]);
                }
                if (interleaved)
                    interleave(gates, ups);
                T *d_z = place_in(p.out, tile.first_row + row, first_of_z(column));
                store_global_pack(d_z, gates);
                store_global_pack(d_z + second_of_z(), ups);
                if (p.scaled_a.data)
                    store_global_pack(place_in(p.scaled_a, tile.first_row + row, column), scaled_a);
            });
        }
        __syncwarp();
        store_shared_word(staged(row, lane % 16 / 4) + lane % 4 * 4, bit_cast<uint32_t>(dot));
    }

    __device__ void add_dots(unsigned half) const
    {
        __syncwarp();
        float dot = 0;
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const Pack<float> four = load_shared_pack<float>(staged(lane % 16, lane / 16 * 2 + i));
            dot += (four[0] + four[1]) + (four[2] + four[3]);
        }
        dot += port::shuffle_xor(dot, 16);
        if (has_row(lane))
            p.scale_parts[int64_t(2 * tile.across + half) * p.map.rows + tile.first_row + lane] =
                dot;
    }
};

/* When a tile's steps make way for the slices of the one before it. The warpgroups take theirs at
 * different steps, so that one can keep multiplying. */
struct Pace {
    const int spacing;
    unsigned due;

    __device__ Pace(int between_slices, int warp)
        : spacing(between_slices), due(warp < 4 ? 0 : spacing / 2)
    {
    }

    template <typename Slices>
    __device__ int next_due(const Slices &backlog, int when_done) const
    {
        return backlog.is_done() ? when_done : int(due / whole_step);
    }

    template <typename Slices>
    __device__ void catch_up(Slices &backlog, int step)
    {
#pragma unroll 1
        for (; !backlog.is_done() && int(due / whole_step) <= step; due += spacing)
            backlog.run_slice();
    }
};

} // namespace moe::sm90
#endif
