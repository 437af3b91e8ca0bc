/* Eight neighbouring elements of a vector, widened. They move as whole packs where the address
 * allows and one by one elsewhere, so that a kernel's arithmetic is the same at every alignment. */
#ifndef MOE_GPU_SUPPORT_CHUNK_H
#define MOE_GPU_SUPPORT_CHUNK_H

#include "backends/gpu/support/operands.h"

namespace moe
{

constexpr int chunk_size = 8;

/* Below, `count` is how many elements are left in the vector: any more read as 0, and are not
 * written. `Packed` promises that the chunk is whole and starts on a pack. */
template <typename R>
struct Chunk {
    R values[chunk_size];

    __device__ R &operator[](int i)
    {
        return values[i];
    }

    __device__ R operator[](int i) const
    {
        return values[i];
    }

    __device__ void add(const Chunk &other, R factor = 1)
    {
#pragma unroll
        for (int i = 0; i < chunk_size; i++)
            values[i] += factor * other[i];
    }

    __device__ Chunk times(R factor) const
    {
        Chunk result;
#pragma unroll
        for (int i = 0; i < chunk_size; i++)
            result[i] = factor * values[i];
        return result;
    }

    /* Adds the products with another chunk to `sum`. */
    __device__ R dot(const Chunk &other, R sum) const
    {
#pragma unroll
        for (int i = 0; i < chunk_size; i++)
            sum += values[i] * other[i];
        return sum;
    }
};

/* Whether every chunk of these vectors is whole and starts on a pack. True if they are absent. */
inline bool in_whole_chunks(const moe_tensor &tensor)
{
    return !present(tensor) || (vectors_in_packs(tensor) && starts_on_pack(tensor) &&
                                tensor.shape[tensor.rank - 1] % chunk_size == 0);
}

__device__ inline bool is_whole_pack(const void *data, int count, int64_t step)
{
    return count >= chunk_size && step == 1 && reinterpret_cast<uintptr_t>(data) % 16 == 0;
}

/* A chunk as it is stored. Loads of these overlap, since none is waited for until it is widened. */
template <typename T>
struct StoredChunk {
    Pack<T> packs[chunk_size / Pack<T>::size];

    __device__ Chunk<Real<T>> widened() const
    {
        Chunk<Real<T>> chunk;
#pragma unroll
        for (int i = 0; i < chunk_size; i++)
            chunk[i] = packs[i / Pack<T>::size][i % Pack<T>::size];
        return chunk;
    }
};

template <bool Packed = false, typename T>
__device__ inline StoredChunk<T> fetch_chunk(const T *data, int count, int64_t step = 1)
{
    if constexpr (!Packed) {
        if (!is_whole_pack(data, count, step)) {
            T elements[chunk_size];
#pragma unroll
            for (int i = 0; i < chunk_size; i++)
                elements[i] = i < count ? data[i * step] : T{};
            return bit_cast<StoredChunk<T>>(elements);
        }
    }
    return *reinterpret_cast<const StoredChunk<T> *>(data);
}

template <bool Packed = false, typename T>
__device__ inline Chunk<Real<T>> load_chunk(const T *data, int count, int64_t step = 1)
{
    return fetch_chunk<Packed>(data, count, step).widened();
}

template <bool Packed = false, typename T>
__device__ inline void store_chunk(T *data, int count, const Chunk<Real<T>> &chunk,
                                   int64_t step = 1)
{
    if constexpr (!Packed) {
        if (!is_whole_pack(data, count, step)) {
#pragma unroll
            for (int i = 0; i < chunk_size; i++) {
                if (i < count)
                    data[i * step] = narrow<T>(chunk[i]);
            }
            return;
        }
    }
#pragma unroll
    for (int i = 0; i < chunk_size; i += Pack<T>::size)
        *reinterpret_cast<Pack<T> *>(data + i) = Pack<T>::of(chunk.values + i);
}

/* Columns from j on, in line i of an "any float" operand. */
template <typename R>
__device__ inline Chunk<R> load_chunk(const Floats &from, int64_t i, int j, int count)
{
    const int64_t at = from.at(i, j);
    if constexpr (is_same<R, double>) {
        Chunk<R> chunk;
#pragma unroll
        for (int c = 0; c < chunk_size; c++)
            chunk[c] = c < count ? from.load<R>(i, j + c) : 0;
        return chunk;
    } else if (from.dtype == MOE_F32) {
        return load_chunk(static_cast<const float *>(from.data) + at, count, from.stride[1]);
    } else {
        const auto stored =
            fetch_chunk(static_cast<const bf16 *>(from.data) + at, count, from.stride[1]);
        return from.dtype == MOE_BF16 ? stored.widened()
                                      : bit_cast<StoredChunk<f16>>(stored).widened();
    }
}

template <typename R>
__device__ inline void store_chunk(const Floats &to, int64_t i, int j, int count,
                                   const Chunk<R> &chunk)
{
    const int64_t at = to.at(i, j);
    if constexpr (is_same<R, double>) {
#pragma unroll
        for (int c = 0; c < chunk_size; c++) {
            if (c < count)
                to.store(i, j + c, chunk[c]);
        }
    } else if (to.dtype == MOE_F32) {
        store_chunk(static_cast<float *>(to.data) + at, count, chunk, to.stride[1]);
    } else if (to.dtype == MOE_BF16) {
        store_chunk(static_cast<bf16 *>(to.data) + at, count, chunk, to.stride[1]);
    } else {
        store_chunk(static_cast<f16 *>(to.data) + at, count, chunk, to.stride[1]);
    }
}

} // namespace moe
#endif
