/* What every tiled reduce GEMM shares. A block owns one tile of one expert's output and walks that
 * expert's rows, or one split of them when there are too few tiles to fill the device. */
#ifndef MOE_GPU_GEMM_REDUCE_TILE_H
#define MOE_GPU_GEMM_REDUCE_TILE_H

#include "backends/gpu/gemm/gemm_table.h"
#include "backends/gpu/support/chunk.h"
#include "backends/gpu/support/divisor.h"

namespace moe
{

struct TileSize {
    int rows, columns;

    TileSize(int side) : rows(side), columns(side)
    {
    }
    TileSize(int height, int width) : rows(height), columns(width)
    {
    }
};

/* Stores run along N, so a transposed output is made as the transposed product. */
inline bool is_transposed(const moe_reduce_gemm_desc &desc)
{
    return desc.out.stride[2] != 1 && desc.out.stride[1] == 1;
}

inline int64_t tiles_of(const moe_reduce_gemm_desc &desc, TileSize tile)
{
    const int64_t *shape = desc.out.shape;
    const int transposed = is_transposed(desc);
    return shape[0] * ceil_div(shape[1 + transposed], tile.rows) *
           ceil_div(shape[2 - transposed], tile.columns);
}

inline int splits_of(const Device &device, const moe_reduce_gemm_desc &desc, TileSize tile)
{
    return count_splits(desc.map, tiles_of(desc, tile), 2 * device.multiprocessors);
}

inline int64_t splits_bytes(const Device &device, const moe_reduce_gemm_desc &desc, TileSize tile)
{
    const int splits = splits_of(device, desc, tile);
    const int64_t *shape = desc.out.shape;
    const int size = size_of(real_of(desc.left.dtype));
    return splits > 1 ? splits * shape[0] * shape[1] * shape[2] * size : 0;
}

template <typename T>
struct ReduceOperand {
    Vectors<T> vectors;
    moe_place at;
    int width;
    Divisor divisor; /* from a slot to its place */

    ReduceOperand(const moe_tensor &tensor, moe_place place, const moe_row_map &map)
        : vectors(tensor), at(place), width(int(tensor.shape[1])),
          divisor(place == MOE_AT_TOKEN ? map.top_k : 1)
    {
    }
};

template <typename T>
struct ReduceGemm {
    RowMap map;
    ReduceOperand<T> left, right;
    Floats out;           /* one expert's [M,N] */
    int64_t expert_bytes; /* from one of those to the next */
    bool accumulate;
    bool packed;          /* both operands are in whole chunks */
    bool plain_out;       /* the output is whole chunks of T, and is overwritten */
    const float *factors; /* optional, and only beside fp16 */
};

template <typename T>
moe_status run_reduce_gemm(moe_launch *launch, const moe_reduce_gemm_desc &desc, TileSize tile,
                           void (*kernel)(ReduceGemm<T>), int threads, int shared_bytes)
{
    const ReduceOperand<T> left(desc.left, desc.left_at, desc.map);
    const ReduceOperand<T> right(desc.right, desc.right_at, desc.map);
    const bool swap = is_transposed(desc);
    const moe_tensor out = swap ? moe_tensor_transpose(desc.out) : desc.out;
    const int splits = splits_of(device_of(launch), desc, tile);
    moe_tensor target = out;
    if (splits > 1) {
        target = moe_tensor_3d(launch->scratch.memory, real_of(desc.left.dtype),
                               splits * out.shape[0], out.shape[1], out.shape[2]);
        target.offset = launch->scratch.offset;
    }
    ReduceGemm<T> params = {desc.map,
                            swap ? right : left,
                            swap ? left : right,
                            target,
                            target.stride[0] * size_of(target.dtype),
                            splits == 1 && desc.accumulate,
                            in_whole_chunks(desc.left) && in_whole_chunks(desc.right),
                            !desc.accumulate && target.dtype == desc.left.dtype &&
                                in_whole_chunks(target),
                            data_of<float>(desc.factors)};
    params.out.stride[0] = target.stride[1];
    params.out.stride[1] = target.stride[2];
    const moe_status status =
        enqueue(launch, kernel, {tiles_of(desc, tile), threads, shared_bytes, splits}, params);
    if (status != MOE_OK || splits == 1)
        return status;
    return add_splits(launch, scratch_of(launch), splits, desc.left.dtype, out, desc.accumulate);
}

template <int Rows, int Columns = Rows>
struct ReduceTile {
    int expert;
    int top, left; /* its first line and column in the output */
    Span rows;

    /* Tiles are visited in bands of 8 lines, so that L2 holds what is reused. */
    template <typename T>
    __device__ explicit ReduceTile(const ReduceGemm<T> &p)
    {
        constexpr unsigned band = 8;
        const unsigned down = ceil_div(p.left.width, Rows),
                       across = ceil_div(p.right.width, Columns);
        const unsigned within = blockIdx.x % (down * across), at = within % (band * across);
        const unsigned first = within / (band * across) * band, height = lesser(band, down - first);
        expert = int(blockIdx.x / (down * across));
        top = int(first + at % height) * Rows;
        left = int(at / height) * Columns;
        rows = p.map.rows_of(expert).part(blockIdx.y, gridDim.y);
    }

    /* Stores the tile's lines from `first` up to `end`, which are staged in shared memory. */
    template <int Threads, typename T>
    __device__ void store(const ReduceGemm<T> &p, const Real<T> *staged, int stride, int first,
                          int end) const
    {
        constexpr int across = Columns / chunk_size;
        const int in_tile = threadIdx.x % across * chunk_size;
        const int column = left + in_tile, count = p.right.width - column;
        Floats out = p.out;
        out.data = static_cast<char *>(out.data) +
                   (int64_t(blockIdx.y) * p.map.experts + expert) * p.expert_bytes;
        end = count > 0 ? lesser(end, p.left.width - top) : 0;
        const Real<T> factor = is_same<T, f16> && p.factors ? p.factors[expert] : 1;
        const auto sums_of = [&](int i) {
            return load_chunk<true>(staged + (i - first) * stride + in_tile, chunk_size)
                .times(factor);
        };
        if (p.plain_out) {
            T *const corner = static_cast<T *>(out.data) + top * out.stride[0] + column;
#pragma unroll 4
            for (int i = first + threadIdx.x / across; i < end; i += Threads / across)
                store_chunk<true>(corner + i * out.stride[0], count, sums_of(i));
            return;
        }
        for (int i = first + threadIdx.x / across; i < end; i += Threads / across) {
            auto sums = sums_of(i);
            if (p.accumulate)
                sums.add(load_chunk<Real<T>>(out, top + i, column, count));
            store_chunk(out, top + i, column, count, sums);
        }
    }
};

} // namespace moe
#endif
