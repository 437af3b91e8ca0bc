/* What the row GEMM does to a tile's fp32 sums before they are rounded. */
#ifndef MOE_SM90_ROW_SUMS_H
#define MOE_SM90_ROW_SUMS_H

#include "backends/cuda/sm90/row_params.h"

namespace moe::sm90
{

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

/* An fp32 output goes straight from the registers, as the staging area holds only 16 bits. */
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
        const bool in_pairs = reinterpret_cast<uintptr_t>(out) % sizeof(float2) == 0;
#pragma unroll
        for (int i = 0; i < tile_width / 8; i++) {
            const float *two = sums + 4 * i + 2 * lower;
            const int left = p.columns.width - first - 8 * i;
            if (in_pairs && left > 1)
                *reinterpret_cast<float2 *>(out + 8 * i) = {two[0], two[1]};
            if (left == 1 || (!in_pairs && left > 0))
                out[8 * i] = two[0];
            if (!in_pairs && left > 1)
                out[8 * i + 1] = two[1];
        }
    }
}

} // namespace moe::sm90
#endif
