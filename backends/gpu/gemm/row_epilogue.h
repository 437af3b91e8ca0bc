/* The three epilogues of the row GEMM. A kernel stages some rows of its tile's sums in shared
 * memory, in whatever order its threads hold them. Here a thread then takes one chunk of columns
 * down those rows, so that global memory is read and written in whole packs. */
#ifndef MOE_GPU_GEMM_ROW_EPILOGUE_H
#define MOE_GPU_GEMM_ROW_EPILOGUE_H

#include "backends/gpu/gemm/row_tile.h"
#include "backends/gpu/rows/chunk_pair.h"

namespace moe
{

/* Adds an adapter's terms to the staged sums, one at a time. This is for a kernel that only stands
 * in for one that takes adapters. Every thread of the block calls it. */
template <typename T, typename Act, int Rows, int Columns>
__device__ inline void add_adapter(const RowGemm<T, Act> &p, const RowTile<Rows, Columns> &tile,
                                   const RowList<Real<T>, Rows> &list, Real<T> *staged, int stride,
                                   int first, int end)
{
    if (p.rank == 0)
        return;
#pragma unroll 1
    for (int at = threadIdx.x; at < (end - first) * Columns; at += blockDim.x) {
        const WeightLines<T> line = tile.lines(p, 1, at % Columns);
        const T *low = p.low_in[list.row[first + at / Columns]];
#pragma unroll 1
        for (int i = 0; i < p.rank && line.count > 0; i++)
            staged[at / Columns * stride + at % Columns] +=
                widen(line.data[i * line.depth_stride]) * widen(low[i]);
    }
    __syncthreads();
}

/* `Packed` is as in chunk.h, of every operand but the biases. */
template <typename T, typename Act, int Rows, int Columns, int Threads, bool Packed>
struct RowEpilogue {
    using R = Real<T>;

    const RowGemm<T, Act> &p;
    const RowTile<Rows, Columns> &tile;
    const RowList<R, Rows> &list;
    const R *staged;
    int stride; /* of `staged`: whole packs */
    int first;  /* the tile's rows from `first` up to `end` are staged */
    int end;
    unsigned thread = threadIdx.x; /* among the `Threads` that do this */

    __device__ void finish() const
    {
        if (p.extras & MOE_EXTRA_GRADIENT)
            gradient();
        else
            finish_forward();
    }

    /* For a kernel that is never given the gradient epilogue. */
    __device__ void finish_forward() const
    {
        if (p.extras & MOE_EXTRA_ACTIVATION)
            activation();
        else
            plain();
    }

    /* And for one that is never given the activation. */
    __device__ void finish_backward() const
    {
        if (p.extras & MOE_EXTRA_GRADIENT)
            gradient();
        else
            plain();
    }

  private:
    /* The chunk that a thread takes in every row. */
    struct Strip {
        int in_tile, column, count;
        Chunk<R> bias;
    };

    __device__ Strip strip(int in_tile) const
    {
        Strip s = {in_tile, 0, 0, {}};
        s.column = tile.column(p, in_tile, &s.count);
        const bool joined = (p.extras & MOE_EXTRA_JOIN_OUT) && in_tile >= Columns / 2;
        const Floats bias = joined ? p.biases[1] : p.biases[0];
        if (bias.data && s.count > 0)
            s.bias =
                load_chunk<R>(bias, list.expert, s.column - (joined ? p.width / 2 : 0), s.count);
        return s;
    }

    __device__ Chunk<R> sums(const Strip &s, int i) const
    {
        Chunk<R> v = load_chunk<true>(staged + (i - first) * stride + s.in_tile, chunk_size);
        v.add(s.bias);
        if (p.addend.data)
            v.add(load_chunk<Packed>(p.addend[list.row[i]] + s.column, s.count));
        return v;
    }

    template <typename Out>
    __device__ Out *out_row(int i) const
    {
        return p.out ? static_cast<Out *>(p.out) + list.out[i] * p.out_stride : nullptr;
    }

    __device__ void plain() const
    {
        constexpr int across = Columns / chunk_size;
        const Strip s = strip(thread % across * chunk_size);
        if (s.count <= 0)
            return;
#pragma unroll 2
        for (int i = first + thread / across; i < end; i += Threads / across) {
            const Chunk<R> v = sums(s, i).times(list.scale[i]);
            if (sizeof(T) == 2 && p.real_out) /* NOLINT(bugprone-branch-clone): R may be T */
                store_chunk<Packed>(out_row<R>(i) + s.column, s.count, v);
            else
                store_chunk<Packed>(out_row<T>(i) + s.column, s.count, v);
        }
    }

    __device__ void activation() const
    {
        const bool gated = p.gating != MOE_GATE_NONE;
        const int across = Columns / chunk_size / (gated ? 2 : 1);
        const int width = gated ? p.width / 2 : p.width;
        const int in_tile = thread % across * chunk_size;
        const int column = tile.column_tile * across * chunk_size + in_tile;
        if (column >= width)
            return;
        const PairPlace within(p.gating, in_tile, Columns / 2), place(p.gating, column, width);
        const Strip one = strip(within.first), other = strip(gated ? within.second : within.first);
        for (int i = first + thread / across; i < end; i += Threads / across) {
            ChunkPair<Chunk<R>> z = {sums(one, i), sums(other, i)};
            if (p.z.data)
                store_pair<Packed>(p.z[list.row[i]], place, z);
#pragma unroll
            for (int c = 0; c < chunk_size; c++) {
                z.first[c] = round_to<T>(z.first[c]);
                z.second[c] = round_to<T>(z.second[c]);
            }
            store_chunk<Packed>(out_row<T>(i) + column, width - column,
                                activate(p.act, p.gating, z));
        }
    }

    __device__ R a_scale(int i) const
    {
        return is_same<T, f16> && p.a_scale ? p.a_scale[p.map.slot_of(list.row[i])] : list.scale[i];
    }

    /* z is fetched some rows ahead, as nothing else would hide its latency. */
    __device__ void gradient() const
    {
        constexpr int across = Columns / chunk_size, down = Threads / across;
        constexpr int ahead = Packed ? 4 : 1;
        const Strip s = strip(thread % across * chunk_size);
        const PairPlace place(p.gating, s.column, p.width);
        for (int base = first; base < end; base += ahead * down) {
            ChunkPair<StoredChunk<T>> z[ahead] = {};
#pragma unroll
            for (int a = 0; a < ahead; a++) {
                const int i = base + a * down + thread / across;
                if (i < end && s.count > 0)
                    z[a] = fetch_pair<Packed>(p.z[list.row[i]], place);
            }
#pragma unroll
            for (int a = 0; a < ahead; a++) {
                const int i = base + a * down + thread / across;
                R dot = 0;
                if (i < end && s.count > 0)
                    dot = differentiate<Packed>(p.act, p.gating, s.column, p.width, z[a],
                                                sums(s, i), list.scale[i], a_scale(i),
                                                out_row<T>(i), p.scaled_a.find(list.row[i]));
                dot = warp_sum(dot, across);
                if (p.scale_parts && i < end && s.in_tile == 0)
                    p.scale_parts[int64_t(tile.column_tile) * p.map.rows + list.row[i]] = dot;
            }
        }
    }
};

} // namespace moe
#endif
