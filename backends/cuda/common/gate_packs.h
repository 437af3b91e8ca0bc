/* Gates and ups that alternate, in packs of a 16-bit type. */
#ifndef MOE_CUDA_COMMON_GATE_PACKS_H
#define MOE_CUDA_COMMON_GATE_PACKS_H

#include "backends/gpu/support/types.h"

namespace moe
{

/* Eight gates and their ups, from the two packs of z that hold them, and back. */
template <typename T>
__device__ inline void separate(Pack<T> &first, Pack<T> &second)
{
    const Pack<T> both[] = {first, second};
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const uint32_t *two = both[i / 2].words + i % 2 * 2;
        first.words[i] = __byte_perm(two[0], two[1], 0x5410);
        second.words[i] = __byte_perm(two[0], two[1], 0x7632);
    }
}

template <typename T>
__device__ inline void interleave(Pack<T> &first, Pack<T> &second)
{
    const Pack<T> gates = first;
    const Pack<T> ups = second;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const uint32_t selector = i % 2 ? 0x7632 : 0x5410;
        first.words[i] = __byte_perm(gates.words[i / 2], ups.words[i / 2], selector);
        second.words[i] = __byte_perm(gates.words[2 + i / 2], ups.words[2 + i / 2], selector);
    }
}

} // namespace moe
#endif
