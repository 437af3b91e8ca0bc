/* Dispatch: tokens to their rows, bit for bit. A warp takes one segment of one row. */
#include "backends/gpu/rows/segments.h"
#include "backends/gpu/slots.h"

namespace moe
{
namespace
{

/* Every type is a whole number of these, so one kernel copies the bits of all. */
using Half = bf16;

struct DispatchParams {
    Segments segments;
    const int32_t *row_to_slot;
    Vectors<Half> x, rows;
    int64_t slots;
    int top_k;
};

__global__ void __launch_bounds__(Segments::threads) dispatch_kernel(const DispatchParams p)
{
    int column;
    const int64_t row = p.segments.locate(&column);
    const int count = p.segments.width - column;
    port::enter_kernel();
    if (count <= 0 || row >= p.segments.vectors)
        return;
    const int slot = p.row_to_slot[row];
    StoredChunk<Half> bits = {};
    if (slot >= 0 && slot < p.slots)
        bits = fetch_chunk(p.x[slot / p.top_k] + column, count);
    Half *to = p.rows[row] + column;
    if (is_whole_pack(to, count, 1)) {
        *reinterpret_cast<StoredChunk<Half> *>(to) = bits;
        return;
    }
#pragma unroll
    for (int i = 0; i < chunk_size; i++) {
        if (i < count)
            to[i].bits = uint16_t(bits.packs[0].words[i / 2] >> (i % 2 * 16));
    }
}

Vectors<Half> in_halves(const moe_tensor &tensor)
{
    Vectors<Half> vectors = tensor;
    vectors.stride *= size_of(tensor.dtype) / 2;
    return vectors;
}

} // namespace

moe_status dispatch(moe_launch *launch, const moe_dispatch_desc &desc)
{
    const Segments segments(device_of(launch), desc.rows.shape[0],
                            desc.rows.shape[1] * size_of(desc.rows.dtype) / 2);
    const DispatchParams params = {segments,
                                   data_of<int32_t>(desc.row_to_slot),
                                   in_halves(desc.x),
                                   in_halves(desc.rows),
                                   desc.x.shape[0] * desc.top_k,
                                   int(desc.top_k)};
    return enqueue(launch, dispatch_kernel, segments.grid(device_of(launch)), params);
}

} // namespace moe
