/* An activation and its gradient on one chunk of a row, for the activation kernels and the GEMMs'
 * epilogues alike. `Act` is Activation or Gate. */
#ifndef MOE_GPU_ROWS_CHUNK_PAIR_H
#define MOE_GPU_ROWS_CHUNK_PAIR_H

#include "backends/gpu/support/chunk.h"

namespace moe
{

/* The two chunks of z behind one chunk of the activation, as they lie in z: gate and up, or
 * sixteen alternating values. Without a gating, the second is unused. */
template <typename C>
struct ChunkPair {
    C first;
    C second;
};

/* Where they lie, for the activation's chunk at `column` of `width`. */
struct PairPlace {
    int first, first_count;
    int second, second_count;

    __device__ PairPlace(moe_gating gating, int column, int width)
    {
        const bool interleaved = gating == MOE_GATE_INTERLEAVED;
        first = interleaved ? 2 * column : column;
        second = interleaved ? first + chunk_size : width + column;
        first_count = (interleaved ? 2 : 1) * (width - column);
        second_count = interleaved               ? first_count - chunk_size
                       : gating == MOE_GATE_NONE ? 0
                                                 : first_count;
    }
};

template <bool Packed, typename T>
__device__ inline ChunkPair<StoredChunk<T>> fetch_pair(const T *z, const PairPlace &place)
{
    return {fetch_chunk<Packed>(z + place.first, place.first_count),
            fetch_chunk<Packed>(z + place.second, place.second_count)};
}

template <typename T>
__device__ inline ChunkPair<Chunk<Real<T>>> widened(const ChunkPair<StoredChunk<T>> &pair)
{
    return {pair.first.widened(), pair.second.widened()};
}

template <bool Packed, typename T>
__device__ inline void store_pair(T *z, const PairPlace &place,
                                  const ChunkPair<Chunk<Real<T>>> &pair)
{
    store_chunk<Packed>(z + place.first, place.first_count, pair.first);
    store_chunk<Packed>(z + place.second, place.second_count, pair.second);
}

/* From z's order to gate first and up second. */
template <typename R>
__device__ inline ChunkPair<Chunk<R>> separate(moe_gating gating, const ChunkPair<Chunk<R>> &z)
{
    if (gating != MOE_GATE_INTERLEAVED)
        return z;
    ChunkPair<Chunk<R>> result;
#pragma unroll
    for (int i = 0; i < chunk_size; i++) {
        const Chunk<R> &from = 2 * i < chunk_size ? z.first : z.second;
        result.first[i] = from[2 * i % chunk_size];
        result.second[i] = from[2 * i % chunk_size + 1];
    }
    return result;
}

/* And back. */
template <typename R>
__device__ inline ChunkPair<Chunk<R>> interleave(moe_gating gating,
                                                 const ChunkPair<Chunk<R>> &apart)
{
    if (gating != MOE_GATE_INTERLEAVED)
        return apart;
    ChunkPair<Chunk<R>> z;
#pragma unroll
    for (int i = 0; i < chunk_size; i++) {
        Chunk<R> &to = 2 * i < chunk_size ? z.first : z.second;
        to[2 * i % chunk_size] = apart.first[i];
        to[2 * i % chunk_size + 1] = apart.second[i];
    }
    return z;
}

template <typename R, typename Act>
__device__ inline Chunk<R> activate(const Act &act, moe_gating gating, const ChunkPair<Chunk<R>> &z)
{
    const ChunkPair<Chunk<R>> apart = separate(gating, z);
    Chunk<R> a;
#pragma unroll
    for (int i = 0; i < chunk_size; i++)
        a[i] = act(apart.first[i], apart.second[i]);
    return a;
}

/* Writes this chunk of the rows d_z and scaled_a, either of which may be null, and returns its part
 * of <d_a, act(z)>. `a_scale` is what scaled_a takes for `scale`. */
template <bool Packed, typename T, typename Act, typename R = Real<T>>
__device__ inline R differentiate(const Act &act, moe_gating gating, int column, int width,
                                  const ChunkPair<StoredChunk<T>> &z, const Chunk<R> &d_a, R scale,
                                  R a_scale, T *d_z, T *scaled_a)
{
    const ChunkPair<Chunk<R>> apart = separate(gating, widened(z));
    ChunkPair<Chunk<R>> gradient;
    Chunk<R> a;
#pragma unroll
    for (int i = 0; i < chunk_size; i++) {
        R by_gate, by_up;
        a[i] = act(apart.first[i], apart.second[i], &by_gate, &by_up);
        gradient.first[i] = scale * d_a[i] * by_gate;
        gradient.second[i] = scale * d_a[i] * by_up;
    }
    if (d_z)
        store_pair<Packed>(d_z, PairPlace(gating, column, width), interleave(gating, gradient));
    if (scaled_a)
        store_chunk<Packed>(scaled_a + column, width - column, a.times(a_scale));
    return d_a.dot(a, 0); /* past the end z reads as 0, and so act(z) is 0 */
}

} // namespace moe
#endif
