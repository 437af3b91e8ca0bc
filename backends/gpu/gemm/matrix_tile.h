/* The tile loop of the matrix tiers, for 16-bit types. Both operands go through a ring of stages in
 * shared memory, and each warp multiplies its part of the tile in squares of 16 by 16 by 16.
 *
 * A vendor supplies a Matrix:
 *   lanes                  the width of its warps
 *   Fragment               16 lines by 16 deep of an operand, spread over a warp
 *   load<Panel, Left>      a fragment, from shared memory
 *   multiply<T>            sums += left * right, where a lane holds 256 / lanes of the sums
 *   row(i), column(i)      where a lane's i-th sum lies in the square
 *   copies_async           if set, it also has copy, commit and wait<N>, which act as cp.async does
 *
 * and a Shape: rows, columns, depth (of a stage), stages, warps_down, warps_across, and
 * staged_rows, the rows of sums that pass through shared memory at once on their way out. */
#ifndef MOE_GPU_GEMM_MATRIX_TILE_H
#define MOE_GPU_GEMM_MATRIX_TILE_H

#include "backends/gpu/support/types.h"

namespace moe
{

/* One stage of one operand. It keeps the orientation that it has in global memory: [line][depth] if
 * its elements run along the depth, else [depth][line]. Within each of its rows the packs are
 * permuted, so that any 8 neighbouring rows of a column fall in different banks.
 *
 * A thread copies the packs at row(pass) and column(span), for every pass and span. */
template <int Lines, int Depth, bool AlongDepth, int Threads>
struct Panel {
    static constexpr bool along_depth = AlongDepth;
    /* NOLINTNEXTLINE(bugprone-branch-clone): a panel may be square */
    static constexpr int height = AlongDepth ? Lines : Depth, width = AlongDepth ? Depth : Lines;
    static constexpr int size = height * width;
    static constexpr int across = lesser(width / 8, 8), down = Threads / across;
    static constexpr int passes = height / down, spans = width / 8 / across;
    static_assert(passes * down == height && down % 16 == 0);

    __device__ static int row(int pass)
    {
        return pass * down + threadIdx.x / across;
    }

    __device__ static int column(int span)
    {
        return (span * across + threadIdx.x % across) * 8;
    }

    __device__ static int copied(int pass, int span)
    {
        return pass * down * width + span * across * 8 + offset(row(0), column(0));
    }

    /* Where an element lies, given the corner of its square and its place within that. */
    __device__ static int at(int line_corner, int depth_corner, int line, int depth)
    {
        return AlongDepth ? line_corner * width + (offset(line, depth) ^ depth_corner)
                          : depth_corner * width + (offset(depth, line) ^ line_corner);
    }

  private:
    __device__ static int offset(unsigned r, unsigned c)
    {
        return int(r * width + (c ^ r / (8 / across) % across * 8));
    }
};

/* Brings a thread's packs of a panel into shared memory. The Source has find(pass, span, &exists)
 * for the step that it is at, and advance(). A pack that does not exist, as none does past the last
 * step, is not read and becomes zeros. */
template <typename Matrix, typename T, typename Source>
struct PanelCopier {
    using Layout = typename Source::Layout;
    static constexpr int count = Layout::passes * Layout::spans;

    Source source;
    Pack<T> held[Matrix::copies_async ? 1 : count];

    /* Starts one of a step's equal `parts`. They go in order. */
    __device__ void start(T *panel, int part = 0, int parts = 1)
    {
#pragma unroll
        for (int i = count * part / parts; i < count * (part + 1) / parts; i++) {
            bool exists;
            const T *from = source.find(i / Layout::spans, i % Layout::spans, &exists);
            if constexpr (Matrix::copies_async) {
                Matrix::copy(target(panel, i), from, exists);
            } else {
                held[i] = {};
                if (exists)
                    assign(held + i, *reinterpret_cast<const Pack<T> *>(from));
            }
        }
        if (part == parts - 1)
            source.advance();
    }

    /* Without asynchronous copies, the packs wait in registers until now. */
    __device__ void finish(T *panel) const
    {
#pragma unroll
        for (int i = 0; i < count; i++)
            assign(target(panel, i), held[i]);
    }

  private:
    /* Clang keeps a pack that is only ever copied whole in memory, not in registers. */
    __device__ static void assign(Pack<T> *to, const Pack<T> &from)
    {
#pragma unroll
        for (int w = 0; w < 4; w++)
            to->words[w] = from.words[w];
    }

    __device__ static Pack<T> *target(T *panel, int i)
    {
        return reinterpret_cast<Pack<T> *>(panel +
                                           Layout::copied(i / Layout::spans, i % Layout::spans));
    }
};

template <typename Matrix, typename Shape, typename T>
struct MatrixTile {
    static constexpr int threads = Shape::warps_down * Shape::warps_across * Matrix::lanes;
    static constexpr int down = Shape::rows / Shape::warps_down / 16; /* a warp's squares */
    static constexpr int across = Shape::columns / Shape::warps_across / 16;
    static constexpr int own = 256 / Matrix::lanes;
    static constexpr int stage_size = (Shape::rows + Shape::columns) * Shape::depth;
    static constexpr int staged_stride = Shape::columns + 8;
    static constexpr int shared_bytes =
        greater(2 * Shape::stages * stage_size, 4 * Shape::staged_rows * staged_stride);
    static_assert(Shape::depth % 32 == 0 && (Matrix::copies_async || Shape::stages == 2));

    template <bool AlongDepth>
    using LeftPanel = Panel<Shape::rows, Shape::depth, AlongDepth, threads>;
    template <bool AlongDepth>
    using RightPanel = Panel<Shape::columns, Shape::depth, AlongDepth, threads>;

    float sums[down][across][own] = {};

    /* Whether the first half of every warp's squares make up the tile's upper half. */
    static constexpr bool can_halve = Matrix::copies_async && down >= 4;

    /* Adds the product of two Sources over `depth`, to the first `used` rows of squares. */
    template <int used = down, typename Left, typename Right>
    __device__ void multiply(int depth, const Left &left_source, const Right &right_source)
    {
        using LeftLayout = typename Left::Layout;
        using RightLayout = typename Right::Layout;
        constexpr int slices = Shape::depth / 16;
        const int steps = ceil_div(depth, Shape::depth);
        T *const ring = reinterpret_cast<T *>(port::shared_memory());
        PanelCopier<Matrix, T, Left> left = {left_source, {}};
        PanelCopier<Matrix, T, Right> right = {right_source, {}};
        typename Matrix::Fragment a[2][used], b[2][across];

        const auto start = [&](T *stage, int part, int parts) {
            left.start(stage, part, parts);
            right.start(stage + LeftLayout::size, part, parts);
            if constexpr (Matrix::copies_async)
                if (part == parts - 1)
                    Matrix::commit();
        };
        const auto load = [&](const T *stage, int slice, int set) {
#pragma unroll
            for (int i = 0; i < used; i++)
                a[set][i] = Matrix::template load<LeftLayout, true>(stage, top(i), slice * 16);
#pragma unroll
            for (int j = 0; j < across; j++)
                b[set][j] = Matrix::template load<RightLayout, false>(stage + LeftLayout::size,
                                                                      side(j), slice * 16);
        };

        const auto accumulate = [&](int set) {
#pragma unroll
            for (int i = 0; i < used * across; i++)
                Matrix::template multiply<T>(sums[i / across][i % across], a[set][i / across],
                                             b[set][i % across]);
        };

#pragma unroll 1
        for (int step = 0; step < Shape::stages - 1; step++)
            start(ring + step * stage_size, 0, 1);
        if constexpr (Matrix::copies_async) {
            constexpr int last = (Shape::stages - 1) * stage_size;
            int reading = 0, writing = last;
            Matrix::template wait<Shape::stages - 2>();
            __syncthreads();
            load(ring, 0, 0);
#pragma unroll 1
            for (int step = 0; step < steps; step++) {
                /* Fragments are loaded a slice ahead, so the last slice needs the next stage.
                 * Copies share their queue, and are spread out so as not to hold them up. */
#pragma unroll
                for (int slice = 0; slice < slices; slice++) {
                    if (slice == slices - 1) {
                        start(ring + writing, slice, slices);
                        writing = reading;
                        reading = reading == last ? 0 : reading + stage_size;
                        Matrix::template wait<Shape::stages - 2>();
                        __syncthreads();
                    }
                    load(ring + reading, (slice + 1) % slices, (slice + 1) % 2);
                    if (slice < slices - 1)
                        start(ring + writing, slice, slices);
                    accumulate(slice % 2);
                }
            }
            Matrix::template wait<0>();
        } else {
#pragma unroll 1
            for (int step = 0; step < steps; step++) {
                T *const stage = ring + step % 2 * stage_size;
                left.finish(stage);
                right.finish(stage + LeftLayout::size);
                __syncthreads();
                start(stage, 0, 1); /* the next step's, into registers */
                /* Rolled up, or the compiler loads more fragments than there are registers. */
#pragma unroll 1
                for (int slice = 0; slice < slices; slice++) {
                    load(stage, slice, 0);
                    accumulate(0);
                }
            }
        }
        __syncthreads();
    }

    /* Calls use(staged, stride, first, end) for each batch of the tile's first `rows` rows. */
    template <typename Use>
    __device__ void drain(int rows, Use use) const
    {
        constexpr bool at_once = Shape::staged_rows == Shape::rows;
        float *const staged = reinterpret_cast<float *>(port::shared_memory());
#pragma unroll 1
        for (int first = 0; first < (at_once ? 1 : rows); first += Shape::staged_rows) {
            if (first > 0)
                __syncthreads();
#pragma unroll
            for (int i = 0; i < down; i++) {
                if (!at_once && unsigned(top(i) - first) >= Shape::staged_rows)
                    continue;
#pragma unroll
                for (int s = 0; s < across * own; s++)
                    staged[(top(i) - first + Matrix::row(s % own)) * staged_stride + side(s / own) +
                           Matrix::column(s % own)] = sums[i][s / own][s % own];
            }
            __syncthreads();
            use(staged, staged_stride, first, lesser(first + Shape::staged_rows, rows));
        }
    }

  private:
    /* The first row of the warp's i-th squares, and the first column of its j-th. */
    __device__ static int top(int i)
    {
        const int level = threadIdx.x / Matrix::lanes / Shape::warps_across;
        return (can_halve ? i * Shape::warps_down + level : level * down + i) * 16;
    }

    __device__ static int side(int j)
    {
        return (threadIdx.x / Matrix::lanes % Shape::warps_across * across + j) * 16;
    }
};

} // namespace moe
#endif
