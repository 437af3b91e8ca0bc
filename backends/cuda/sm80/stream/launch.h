/* The shape that NVIDIA's streaming GEMM gives a launch, whatever the format. */
#ifndef MOE_CUDA_SM80_STREAM_LAUNCH_H
#define MOE_CUDA_SM80_STREAM_LAUNCH_H

#include "backends/cuda/sm80/stream/kernel.h"
#include "backends/gpu/stream/launch.h"

namespace moe::sm80::stream
{

constexpr int static_bytes = sizeof(Share) + 256; /* of shared memory */

/* How a stage is divided. */
struct Stage {
    int part_bytes;       /* for each warp */
    int row_bytes;        /* for one row's inputs of one round */
    int most_input_bytes; /* that leave room for a second block on Hopper, which fills the pauses */
    int least_deep_log2 = 0; /* that the format cannot do without */

    int input_room(const Device &device) const
    {
        const int left = (device.shared_limit - static_bytes) / stages - warps * part_bytes;
        return clamp(left, 0, most_input_bytes) / row_bytes;
    }

    int tile_rows(const Device &device) const
    {
        const int room = input_room(device) >> least_deep_log2;
        return room < 8 ? room : lesser(room / 8 * 8, most_rows);
    }
};

/* Fills in what every format has of `p`. */
template <typename Isa, typename Product, typename P>
moe_status launch_product(moe_launch *call, const moe_row_gemm_desc &desc, const Stage &stage, P &p)
{
    const Device &device = device_of(call);
    describe(p, desc, Product::L::round_bytes, stage.input_room(device), stage.tile_rows(device));
    p.least_deep_log2 = greater(p.least_deep_log2, stage.least_deep_log2);
    p.stage_bytes = warps * stage.part_bytes + p.input_room * stage.row_bytes;
    return enqueue(call, stream_kernel<Isa, Product, P>,
                   {count_blocks(device, p), threads, stages * p.stage_bytes}, p);
}

} // namespace moe::sm80::stream
#endif
