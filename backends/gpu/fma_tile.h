/* The portable GEMMs' tile loop, on ordinary multiply-adds.
 *
 * 256 threads stand 16 by 16 over a square tile of 64 or 128, and each sums one or four squares of
 * 4 by 4, which lie 64 apart. Both operands pass through shared memory widened, as [depth][line],
 * 16 deep and twice over: the next step is on its way from global memory during this one.
 *
 * Every sum runs in order of depth, whatever the tile's size. */
#ifndef MOE_GPU_FMA_TILE_H
#define MOE_GPU_FMA_TILE_H

#include "backends/gpu/types.h"

namespace moe
{

constexpr int fma_threads = 256;
constexpr int fma_depth = 16;

template <typename T>
struct alignas(sizeof(T) == 2 ? 8 : 16) Quad {
    T at[4];
};

/* Up to four elements, `step` apart. The rest are 0. */
template <typename T>
__device__ inline Quad<T> load_quad(const T *data, int64_t step, int count)
{
    if (count >= 4 && step == 1 && reinterpret_cast<uintptr_t>(data) % alignof(Quad<T>) == 0)
        return *reinterpret_cast<const Quad<T> *>(data);
    Quad<T> quad;
#pragma unroll
    for (int i = 0; i < 4; i++)
        quad.at[i] = i < count ? data[i * step] : T{};
    return quad;
}

/* The quad that a thread fetches from each 64 lines of a step. It runs along the depth or across
 * the lines, whichever way the operand's elements are neighbours. */
struct QuadPlace {
    bool along_depth;

    __device__ int line() const
    {
        return along_depth ? threadIdx.x / 4 : threadIdx.x % 16 * 4;
    }

    __device__ int depth() const
    {
        return along_depth ? threadIdx.x % 4 * 4 : threadIdx.x / 16;
    }
};

template <typename T, int Tile>
struct FmaTile {
    using R = Real<T>;
    static constexpr int parts = Tile / 64, own = 4 * parts, stride = Tile + 4;
    /* Sums of more terms than this are made in blocks, to keep their rounding errors down. */
    static constexpr int block_depth = 4096;

    /* Two steps of two operands. Afterwards it stages 64 rows of sums at a time. */
    struct alignas(16) Shared {
        R values[4 * fma_depth][stride];
    };

    R sums[own][own] = {};

    /* Adds the product of two operands over `depth`. fetch(part, first) gives the caller's quad of
     * the 64 lines `part`, in the step that starts at depth `first`. */
    template <typename FetchA, typename FetchB>
    __device__ void multiply(Shared *shared, int depth, QuadPlace a_place, FetchA fetch_a,
                             QuadPlace b_place, FetchB fetch_b)
    {
        volatile R earlier[own][own]; /* volatile keeps it out of the registers */
        Quad<T> a[parts], b[parts];
        const auto fetch = [&](int first) {
#pragma unroll
            for (int part = 0; part < parts; part++) {
                a[part] = fetch_a(part, first);
                b[part] = fetch_b(part, first);
            }
        };
        fetch(0);
        for (int first = 0, left = depth; left > 0; left -= fma_depth) {
            R(*step)[stride] = shared->values + first / fma_depth % 2 * 2 * fma_depth;
            put(step, a_place, a);
            put(step + fma_depth, b_place, b);
            __syncthreads();
            if (left > fma_depth)
                fetch(first += fma_depth);
            accumulate(step, step + fma_depth);
            if (first % block_depth == 0 && left > fma_depth)
                each_sum([&](int i, int j) {
                    earlier[i][j] = sums[i][j] + (first > block_depth ? earlier[i][j] : R(0));
                    sums[i][j] = 0;
                });
        }
        if (depth > block_depth)
            each_sum([&](int i, int j) { sums[i][j] += earlier[i][j]; });
        __syncthreads();
    }

    /* Calls use(staged, stride, first, end) for each 64 of the tile's first `rows` rows. */
    template <typename Use>
    __device__ void drain(Shared *shared, int rows, Use use)
    {
#pragma unroll 1
        for (int first = 0; first < rows; first += 64) {
#pragma unroll
            for (int i = 0; i < 4; i++) {
#pragma unroll
                for (int j = 0; j < own; j++)
                    shared->values[threadIdx.x / 16 * 4 + i]
                                  [j / 4 * 64 + threadIdx.x % 16 * 4 + j % 4] =
                        first ? sums[own - 4 + i][j] : sums[i][j];
            }
            __syncthreads();
            use(shared->values[0], stride, first, lesser(first + 64, rows));
            __syncthreads();
        }
    }

  private:
    template <typename Body>
    __device__ static void each_sum(Body body)
    {
#pragma unroll
        for (int i = 0; i < own * own; i++)
            body(i / own, i % own);
    }

    __device__ static void put(R (*to)[stride], QuadPlace place, const Quad<T> *quads)
    {
#pragma unroll
        for (int part = 0; part < parts; part++) {
            const T *at = quads[part].at;
            const Quad<R> wide = {{widen(at[0]), widen(at[1]), widen(at[2]), widen(at[3])}};
            R *first = &to[place.depth()][part * 64 + place.line()];
            if (place.along_depth) {
#pragma unroll
                for (int i = 0; i < 4; i++)
                    first[i * stride] = wide.at[i];
            } else {
                *reinterpret_cast<Quad<R> *>(first) = wide;
            }
        }
    }

    __device__ void accumulate(const R (*a)[stride], const R (*b)[stride])
    {
#pragma unroll
        for (int d = 0; d < fma_depth; d++) {
            Quad<R> down[parts], across[parts];
#pragma unroll
            for (int part = 0; part < parts; part++) {
                down[part] =
                    *reinterpret_cast<const Quad<R> *>(&a[d][part * 64 + threadIdx.x / 16 * 4]);
                across[part] =
                    *reinterpret_cast<const Quad<R> *>(&b[d][part * 64 + threadIdx.x % 16 * 4]);
            }
            each_sum([&](int i, int j) {
                sums[i][j] += down[i / 4].at[i % 4] * across[j / 4].at[j % 4];
            });
        }
    }
};

} // namespace moe
#endif
