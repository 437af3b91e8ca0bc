/* An operand's vectors as the loader reads them. The copy engine cannot gather, so vectors that are
 * not at their rows come by 16-byte copies, straight into the swizzled boxes. */
#ifndef MOE_SM90_SOURCE_H
#define MOE_SM90_SOURCE_H

#include "backends/cuda/sm90/pipeline.h"
#include "backends/cuda/sm90/tensor_map.h"
#include "backends/gpu/support/divisor.h"

namespace moe::sm90
{

struct Source {
    CUtensorMap boxes; /* unless it is gathered */
    const char *data;
    const int32_t *row_to_slot; /* null if a row is its own slot, or its own place */
    uint32_t stride_bytes;
    uint32_t last_slot;
    Divisor divisor; /* from a slot to its place */
    int width;
    bool gathered;

    static bool takes(const moe_tensor &vectors)
    {
        return strides_in_packs(vectors, 1) &&
               (vectors.shape[0] == 1 || vectors.stride[0] * size_of(vectors.dtype) <= INT32_MAX);
    }

    static bool must_gather(const moe_tensor &vectors, moe_place at)
    {
        return at != MOE_AT_ROW || !can_map(vectors);
    }

    moe_status set(moe_launch *launch, const moe_row_map &map, const moe_tensor &vectors,
                   moe_place at)
    {
        divisor = Divisor(at == MOE_AT_TOKEN ? map.top_k : 1);
        data = data_of(vectors);
        row_to_slot = at == MOE_AT_ROW ? nullptr : data_of<int32_t>(map.row_to_slot);
        stride_bytes = uint32_t(vectors.stride[0] * size_of(vectors.dtype));
        last_slot = uint32_t(map.rows - 1);
        width = int(vectors.shape[1]);
        gathered = must_gather(vectors, at);
        return gathered ? MOE_OK : map_boxes(launch, vectors, &boxes);
    }

    /* In two parts, so that the load can be in flight. Any row may be asked for. */
    __device__ uint32_t slot_of(uint32_t row) const
    {
        return row_to_slot ? row_to_slot[lesser(row, last_slot)] : row;
    }

    __device__ uint32_t place_of(uint32_t slot) const
    {
        return divisor.divide(lesser(slot, last_slot));
    }

    __device__ const char *vector_at(uint32_t place) const
    {
        return data + uint64_t(place) * stride_bytes;
    }

    /* How many bytes of the 16-bit pack at `column` exist. */
    __device__ int bytes_at(int column) const
    {
        return 2 * clamp(width - column, 0, 8);
    }
};

/* Loader thread t copies pack t%8 of lines t/8, t/8 + 16 and so on. */
constexpr int lines_per_copy = loader_threads / 8;

} // namespace moe::sm90
#endif
