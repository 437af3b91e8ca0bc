/* The portable GEMMs' tile loop, on ordinary multiply-adds.
 *
 * 256 threads stand 16 by 16 over a square tile of 64 or 128, and each sums one or four squares of
 * 4 by 4, which lie 64 apart. Both operands pass through shared memory widened, as [depth][line],
 * 16 deep and twice over: the next step is on its way from global memory during this one.
 *
 * Every sum runs in order of depth, whatever the tile's size. */
#ifndef MOE_GPU_GEMM_FMA_TILE_H
#define MOE_GPU_GEMM_FMA_TILE_H

#include "backends/gpu/support/long_sum.h"
#include "backends/gpu/support/operands.h"

namespace moe
{

constexpr int fma_threads = 256;
constexpr int fma_depth = 16;

template <typename T>
struct alignas(sizeof(T) == 2 ? 8 : 16) Quad {
    T at[4];
};

template <typename T>
__device__ inline Quad<T> load_quad(const T *data)
{
    return *reinterpret_cast<const Quad<T> *>(data);
}

/* Up to four elements at any address, `step` apart. The rest are 0. */
template <typename T>
__device__ inline Quad<T> load_quad(const T *data, int64_t step, int count)
{
    Quad<T> quad;
#pragma unroll
    for (int i = 0; i < 4; i++)
        quad.at[i] = i < count ? data[i * step] : T{};
    return quad;
}

/* Whether a tensor can be read in whole, aligned quads along dimension `inner`. */
inline bool in_quads(const moe_tensor &tensor, int inner)
{
    return !present(tensor) || (strides_in_packs(tensor, inner) && starts_on_pack(tensor) &&
                                tensor.shape[inner] % 4 == 0);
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

    /* Two steps of two operands. Afterwards it stages 64 rows of sums at a time. */
    struct alignas(16) Shared {
        R values[4 * fma_depth][stride];
    };

    R sums[own][own] = {};

    /* Adds the product of two operands over `depth`. An operand has a QuadPlace `place`, and gives
     * the caller's quads of the step that starts at depth `first` in two ways:
     *  - whole(first, quads) gives them all, and is used only if `quads` is set and the step is
     *    complete. For lines that do not exist it may give anything.
     *  - any(part, first) gives the one of the 64 lines `part`, with zeros past the depth.
     * The sums are made in runs of `run_depth` terms. */
    template <int run_depth = 4096, typename A, typename B>
    __device__ void multiply(Shared *shared, int depth, bool quads, const A &a, const B &b)
    {
        TileTotals<R, own * own> totals;
#pragma unroll 1
        for (int begin = 0; begin < depth;) {
            const int end = begin + lesser(run_depth, depth - begin);
            const int whole_end = quads ? end / fma_depth * fma_depth : begin;
            whole_steps(shared, begin, whole_end, a, b);
            any_steps(shared, whole_end, end, a, b);
            if (depth > run_depth)
                totals.carry(reinterpret_cast<R *>(sums), begin / run_depth, end == depth);
            begin = end;
        }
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

    template <typename A, typename B>
    __device__ void whole_steps(Shared *shared, int begin, int end, const A &a, const B &b)
    {
        Quad<T> from_a[parts], from_b[parts];
        const auto fetch = [&](int first) {
            a.whole(first, from_a);
            b.whole(first, from_b);
        };
        if (begin == end)
            return;
        fetch(begin);
        for (int first = begin; first < end; first += fma_depth) {
            R(*step)[stride] = shared->values + (first & fma_depth) * 2;
#pragma unroll
            for (int part = 0; part < parts; part++) {
                put(step, a.place, part, from_a[part]);
                put(step + fma_depth, b.place, part, from_b[part]);
            }
            __syncthreads();
            if (first + fma_depth < end)
                fetch(first + fma_depth);
#pragma unroll
            for (int d = 0; d < fma_depth; d++)
                accumulate(step[d], step[fma_depth + d]);
        }
        __syncthreads();
    }

    /* Kept apart and rolled up, so that it takes no registers from the loop above. */
    template <typename A, typename B>
    __device__ void any_steps(Shared *shared, int begin, int end, const A &a, const B &b)
    {
        for (int left = end - begin; left > 0; left -= fma_depth) {
#pragma unroll 1
            for (int part = 0; part < parts; part++) {
                const Quad<T> from_a = a.any(part, end - left), from_b = b.any(part, end - left);
                put(shared->values, a.place, part, from_a);
                put(shared->values + fma_depth, b.place, part, from_b);
            }
            __syncthreads();
#pragma unroll 1
            for (int d = 0; d < lesser(left, fma_depth); d++)
                accumulate(shared->values[d], shared->values[fma_depth + d]);
            __syncthreads();
        }
    }

    __device__ static void put(R (*to)[stride], QuadPlace place, int part, const Quad<T> &quad)
    {
        const T *at = quad.at;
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

    __device__ void accumulate(const R *a, const R *b)
    {
        Quad<R> down[parts], across[parts];
#pragma unroll
        for (int part = 0; part < parts; part++) {
            down[part] = load_quad(a + part * 64 + threadIdx.x / 16 * 4);
            across[part] = load_quad(b + part * 64 + threadIdx.x % 16 * 4);
        }
        each_sum(
            [&](int i, int j) { sums[i][j] += down[i / 4].at[i % 4] * across[j / 4].at[j % 4]; });
    }
};

} // namespace moe
#endif
