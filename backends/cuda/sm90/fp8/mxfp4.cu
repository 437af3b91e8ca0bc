/* A warp converts a block of 64 outputs by 128 inputs. The block's scale is 2^-6 of the largest of
 * its groups' scales, so the largest value, 6, becomes 384. A group whose scale is up to 2^14 times
 * smaller is still exact in E4M3, and any other is rounded to nearest.
 *
 * Eight lanes share a line, with half a group each, so that a store fills whole sectors. */
#include "backends/cuda/sm90/fp8/mxfp4.h"

#include "backends/cuda/sm90/ptx.h"
#include "backends/gpu/support/divisor.h"
#include "backends/gpu/support/row_map.h"
#include "backends/gpu/support/warp.h"

namespace moe::sm90
{
namespace
{

constexpr int block_out = 64, block_in = MOE_FP8_RUN, group = 32;
constexpr int threads = 128, lane_codes = 16, line_lanes = block_in / lane_codes;
constexpr int round_lines = 32 / line_lanes, rounds = block_out / round_lines;
constexpr uint32_t headroom = 6, nan_scale = 255, magnitudes = 0x77777777;

/* As much as core takes to dequantise, unless one expert's copies are more. The emulator has less,
 * so that its small cases go in batches too. */
#ifndef MOE_MOST_CONVERTED_BYTES
#define MOE_MOST_CONVERTED_BYTES (256 << 20)
#endif
constexpr int64_t most_bytes = MOE_MOST_CONVERTED_BYTES;

struct Params {
    RowMap map;
    const char *codes;
    int64_t code_stride[2];
    const uint8_t *scales;
    int64_t scale_stride[3];
    char *out;
    float *out_scales;
    int lines, width;
    uint32_t across, blocks; /* of a line, and of an expert */
    Divisor by_across;
};

/* Lane i holds the eight magnitudes of a group that lies i binades below its block's largest. They
 * are all zero well before the last lane, which holds NaNs. */
struct Tables {
    static constexpr uint32_t of_nan = 31;
    uint32_t low, high;

    __device__ Tables()
    {
        const float values[] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6};
        const uint32_t lane = lane_index(), nans = lane == of_nan ? 0x7f7f7f7f : 0;
        const float factor = bit_cast<float>((127 + headroom - lane) << 23);
        low = four_as_e4m3(values, factor) | nans;
        high = four_as_e4m3(values + 4, factor) | nans;
    }

    /* Only zeros have a scale above `largest`, and any finite table serves them. */
    __device__ uint4 look_up(uint2 codes, uint32_t scale, uint32_t largest) const
    {
        const int lane = scale == nan_scale ? of_nan : lesser(largest - scale, of_nan - 1);
        const uint2 table = {port::shuffle(low, lane), port::shuffle(high, lane)};
        const auto four = [&](uint32_t word, int half) {
            const uint32_t signs = __byte_perm(word << 4, word, half ? 0x7362 : 0x5140);
            return __byte_perm(table.x, table.y, (word & magnitudes) >> 16 * half) |
                   (signs & 0x80808080);
        };
        return {four(codes.x, 0), four(codes.x, 1), four(codes.y, 0), four(codes.y, 1)};
    }
};

__global__ void __launch_bounds__(threads) convert_kernel(const Params p)
{
    /* Last expert first, so that the GEMM starts on what is still in L2. */
    const int64_t expert = p.map.experts - 1 - int(blockIdx.y);
    const uint32_t block = uint32_t(warp_in_grid()), down = p.by_across.divide(block);
    const int first = down * block_out + lane_index() / line_lanes;
    const int column =
        (block - down * p.across) * block_in + lane_index() % line_lanes * lane_codes;
    const int lines_left = column < p.width ? p.lines - first : 0;
    port::enter_kernel();
    if (block >= p.blocks || p.map.rows_of(int(expert)).size() == 0)
        return;

    const char *from = p.codes + expert * p.code_stride[0] + first * p.code_stride[1] + column / 2;
    const uint8_t *scale = p.scales + expert * p.scale_stride[0] + first * p.scale_stride[1] +
                           column / group * p.scale_stride[2];
    uint2 codes[rounds] = {};
    uint32_t scales[rounds] = {};
#pragma unroll
    for (int i = 0; i < rounds; i++) {
        if (i * round_lines < lines_left) {
            codes[i] = __ldg(reinterpret_cast<const uint2 *>(from));
            scales[i] = __ldg(scale);
        }
        from += round_lines * p.code_stride[1];
        scale += round_lines * p.scale_stride[1];
    }

    uint32_t largest = headroom + 1; /* so that the block's scale is a normal number */
#pragma unroll
    for (int i = 0; i < rounds; i++) {
        const bool counts = ((codes[i].x | codes[i].y) & magnitudes) && scales[i] != nan_scale;
        largest = greater(largest, counts ? scales[i] : 0);
    }
    largest = warp_max(largest);
    if (lane_index() == 0)
        p.out_scales[expert * p.blocks + block] = bit_cast<float>((largest - headroom) << 23);

    const Tables tables;
    char *to = p.out + (expert * p.lines + first) * p.width + column;
#pragma unroll
    for (int i = 0; i < rounds; i++, to += int64_t(round_lines) * p.width) {
        const uint4 converted = tables.look_up(codes[i], scales[i], largest);
        if (i * round_lines < lines_left)
            *reinterpret_cast<uint4 *>(to) = converted;
    }
}

moe_status convert_weight(moe_launch *launch, const moe_row_map &map, const moe_tensor &codes,
                          const moe_tensor &scales, const moe_tensor &out,
                          const moe_tensor &out_scales)
{
    const auto across = uint32_t(out_scales.shape[2]);
    const Params p = {map,
                      data_of(codes),
                      {stride_bytes(codes, 0), stride_bytes(codes, 1)},
                      data_of<uint8_t>(scales),
                      {scales.stride[0], scales.stride[1], scales.stride[2]},
                      data_of(out),
                      data_of<float>(out_scales),
                      int(out.shape[1]),
                      int(out.shape[2]),
                      across,
                      uint32_t(out_scales.shape[1] * across),
                      Divisor(across)};
    return enqueue(launch, convert_kernel,
                   {ceil_div(p.blocks, threads / 32), threads, 0, p.map.experts}, p);
}

int64_t blocks_in(const moe_tensor &weight)
{
    return ceil_div(weight.shape[1], block_out) * ceil_div(weight.shape[2], block_in);
}

bool has_lines_in_packs(const moe_tensor &codes)
{
    return codes.dtype == MOE_E2M1 && codes.stride[2] == 1 &&
           (codes.shape[0] == 1 || stride_bytes(codes, 0) % 16 == 0) &&
           (codes.shape[1] == 1 || stride_bytes(codes, 1) % 16 == 0);
}

} // namespace

Mxfp4Batches::Mxfp4Batches(const moe_row_gemm_desc &desc, moe_buffer where)
    : whole(desc), room(where)
{
    const int64_t *shape = desc.weight.shape;
    const int64_t each =
        (shape[1] * shape[2] + blocks_in(desc.weight) * 4) * (present(desc.weight2) ? 2 : 1);
    count = ceil_div(shape[0], clamp<int64_t>(most_bytes / each, 1, UINT16_MAX));
    bytes = ceil_div(shape[0], count) * each;
}

bool Mxfp4Batches::takes(const moe_row_gemm_desc &desc)
{
    return !(desc.head.extras & MOE_EXTRA_ENCODING) && !desc.scaling.is_transposed &&
           has_lines_in_packs(desc.weight) && blocks_in(desc.weight) < INT32_MAX / 2 &&
           (!present(desc.weight2) || has_lines_in_packs(desc.weight2));
}

moe_tensor Mxfp4Batches::share(const moe_tensor &by_expert, int64_t batch, int64_t more) const
{
    const int64_t experts = whole.weight.shape[0], first = experts * batch / count;
    moe_tensor part = by_expert;
    if (present(part)) {
        part.offset += first * stride_bytes(part, 0);
        part.shape[0] = experts * (batch + 1) / count - first + more;
    }
    return part;
}

moe_row_gemm_desc Mxfp4Batches::gemm(int64_t batch) const
{
    moe_row_gemm_desc desc = whole;
    const int64_t experts = share(whole.weight, batch).shape[0], *shape = whole.weight.shape;
    desc.head.flags &= ~uint32_t(MOE_SETTLED);
    desc.map.experts = int32_t(experts);
    desc.map.offsets = share(whole.map.offsets, batch, 1);
    desc.bias = share(whole.bias, batch);
    desc.bias2 = share(whole.bias2, batch);
    desc.encoding.format = desc.encoding2.format = MOE_FORMAT_FP8;

    int64_t offset = room.offset;
    const auto take = [&](moe_dtype dtype, int64_t lines, int64_t width) {
        moe_tensor taken = moe_tensor_3d(room.memory, dtype, experts, lines, width);
        taken.offset = offset;
        offset += experts * lines * width * size_of(dtype);
        return taken;
    };
    const auto take_scales = [&] {
        return moe_scaling{
            take(MOE_F32, ceil_div(shape[1], block_out), ceil_div(shape[2], block_in)), block_out,
            block_in, 0, 0};
    };
    desc.weight = take(MOE_E4M3, shape[1], shape[2]);
    if (present(whole.weight2)) {
        desc.weight2 = take(MOE_E4M3, shape[1], shape[2]);
        desc.scaling2 = take_scales();
    }
    desc.scaling = take_scales();
    return desc;
}

moe_status Mxfp4Batches::convert(moe_launch *launch, int64_t batch) const
{
    const moe_row_gemm_desc to = gemm(batch);
    const moe_status status =
        convert_weight(launch, to.map, share(whole.weight, batch),
                       share(whole.scaling.scales, batch), to.weight, to.scaling.scales);
    if (status != MOE_OK || !present(whole.weight2))
        return status;
    return convert_weight(launch, to.map, share(whole.weight2, batch),
                          share(whole.scaling2.scales, batch), to.weight2, to.scaling2.scales);
}

} // namespace moe::sm90
