/* How wgmma's operands lie in shared memory: under the 128-byte swizzle. */
#ifndef MOE_SM90_SWIZZLE_H
#define MOE_SM90_SWIZZLE_H

#include "backends/gpu/support/types.h"

namespace moe::sm90
{

/* Operands lie in boxes of 64 lines of 64 elements. A line runs along the sum's depth, or, if the
 * operand is transposed, across it. */
constexpr int box = 64;
constexpr int line_bytes = 128;
constexpr int box_bytes = box * line_bytes;
constexpr int instruction_depth = 16;

/* Where the swizzle puts a line's pack of 16 bytes. */
__device__ inline uint32_t swizzled(int line, int pack)
{
    return line * line_bytes + (pack ^ line % 8) * 16;
}

/* A descriptor of the boxes that lie `bytes` further on, from 16*parts deeper. */
template <bool transposed>
__device__ inline uint64_t further(uint64_t descriptor, int bytes, int parts)
{
    constexpr int part_bytes = instruction_depth * (transposed ? line_bytes : 2);
    return descriptor >> 32 << 32 | (uint32_t(descriptor) + (bytes + parts * part_bytes) / 16);
}

/* Describes depths 16*part and on of the boxes that start at `address`. */
template <bool transposed>
__device__ inline uint64_t describe(uint32_t address, int part)
{
    constexpr uint64_t swizzle_128 = uint64_t(1) << 62;
    constexpr uint64_t next_eight_lines = uint64_t(8 * line_bytes / 16) << 32;
    constexpr uint32_t next_box = (transposed ? box_bytes / 16 : 1) << 16;
    return further<transposed>(
        swizzle_128 | next_eight_lines | (((address & 0x3ffff) >> 4) + next_box), 0, part);
}

} // namespace moe::sm90
#endif
