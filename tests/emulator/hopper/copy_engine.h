/* Hopper's tensor copies, from the PTX manual. A load spoils its box at once and lands as late as
 * it can, and a store reads its box as late as it can. So a missing wait shows. */
#ifndef MOE_EMULATOR_HOPPER_COPY_ENGINE_H
#define MOE_EMULATOR_HOPPER_COPY_ENGINE_H

#include <stdint.h>

namespace moe::emulator
{

/* Innermost first. A box is one deep, and its swizzle is as wide as its lines. */
struct TensorMap {
    char *data;
    int64_t lengths[3];
    int64_t strides[3]; /* in bytes */
    int line_bytes, lines;
    bool is_floating; /* bf16 or fp32 */

    bool is_legal() const;
};

struct Corner {
    int inner, outer, plane;
};

/* Where a swizzle of lines that wide puts the byte at a shared address. */
inline uint32_t swizzle(uint32_t address, int line_bytes)
{
    return address ^ address / 128 % (line_bytes / 16) * 16;
}

void load_box(uint32_t to, const TensorMap &map, Corner corner, uint32_t barrier);
void store_box(const TensorMap &map, Corner corner, uint32_t from, bool adds);

/* Those of the calling thread. */
void finish_box_stores();

} // namespace moe::emulator
#endif
