/* Hopper's barriers and asynchronous copies. Shared memory goes by its 32-bit address. */
#ifndef MOE_SM90_PTX_H
#define MOE_SM90_PTX_H

#include <cuda.h>

#include "backends/cuda/common/registers.h"

namespace moe::sm90
{

using port::shared_address;

/* Swizzled boxes start on 1024 bytes, which dynamic shared memory does when a kernel has no other.
 */
__device__ inline char *shared_for_boxes()
{
    extern __shared__ __align__(1024) char sm90_shared[];
    return sm90_shared;
}

__device__ inline void let_next_kernel_start()
{
    asm volatile("griddepcontrol.launch_dependents;");
}

/* True in one lane of a converged warp, always the same one. */
__device__ inline bool elect_one()
{
    uint32_t elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
                 : "=r"(elected));
    return elected;
}

template <int count>
__device__ inline void take_registers()
{
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(count));
}

template <int count>
__device__ inline void give_up_registers()
{
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(count));
}

/* Two codes as a pair of fp16, which holds them exactly. */
__device__ inline uint32_t e4m3_as_f16(uint16_t codes)
{
    uint32_t pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
    return pair;
}

/* Four values as codes, the first in the lowest byte. */
__device__ inline uint32_t four_as_e4m3(const float *values, float factor)
{
    uint16_t low, high;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;"
        : "=h"(low)
        : "f"(values[1] * factor), "f"(values[0] * factor));
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;"
        : "=h"(high)
        : "f"(values[3] * factor), "f"(values[2] * factor));
    return low | uint32_t(high) << 16;
}

/* ---- Barriers -------------------------------------------------------------------------------- */

/* Orders no memory but what publish_barriers has. */
__device__ inline void sync_cluster()
{
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

__device__ inline void sync_warpgroup(int warpgroup)
{
    asm volatile("bar.sync %0, 128;" ::"r"(warpgroup + 1) : "memory");
}

/* Both multiplying warpgroups. */
__device__ inline void sync_multipliers()
{
    asm volatile("bar.sync 3, 256;" ::: "memory");
}

__device__ inline void barrier_init(uint32_t barrier, int arrivals)
{
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals));
}

__device__ inline void publish_barriers()
{
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

__device__ inline void barrier_wait(uint32_t barrier, uint32_t parity)
{
    asm volatile("{ .reg .pred done;\n"
                 "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
                 "@!done bra again; }" ::"r"(barrier),
                 "r"(parity)
                 : "memory");
}

__device__ inline void barrier_arrive(uint32_t barrier)
{
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

/* Arrives, and makes the phase wait for that many bytes of tensor copies too. */
__device__ inline void barrier_expect(uint32_t barrier, int bytes)
{
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
                 : "memory");
}

/* This block's `address`, as it lies in block `rank` of the cluster. */
__device__ inline uint32_t address_in_block(uint32_t address, int rank)
{
    uint32_t mapped;
    asm volatile("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
    return mapped;
}

/* Arrives at a barrier of this block and at one anywhere in the cluster, if `really`. */
__device__ inline void barrier_arrive_at_both(uint32_t own, uint32_t other, bool really)
{
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0;\n"
                 "@p mbarrier.arrive.shared::cluster.b64 _, [%1];\n"
                 "@p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(own),
                 "r"(other), "r"(int(really))
                 : "memory");
}

/* Stores a word anywhere in the cluster, and completes a phase of the barrier beside it. */
__device__ inline void send_word(uint32_t to, uint32_t word, uint32_t barrier)
{
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%2], 4;\n"
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];" ::"r"(to),
        "r"(word), "r"(barrier)
        : "memory");
}

/* Arrives once this thread's copy_pack calls so far have landed. wgmma then reads them with no
 * proxy fence, which only ordinary stores are given. */
__device__ inline void barrier_arrive_after_copies(uint32_t barrier)
{
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

/* ---- Copies ---------------------------------------------------------------------------------- */

__device__ inline void copy_pack(uint32_t to, const void *from)
{
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(to), "l"(from)
                 : "memory");
}

/* Copies the first `bytes` of a pack, and zeroes the rest. */
__device__ inline void copy_pack(uint32_t to, const void *from, int bytes)
{
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(bytes)
                 : "memory");
}

__device__ inline void copy_word(uint32_t to, const void *from)
{
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 4;" ::"r"(to), "l"(from)
                 : "memory");
}

__device__ inline void prefetch_to_l2(const void *address)
{
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

__device__ inline void prefetch_map(const CUtensorMap &map)
{
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

/* Loads a box, whose parts outside the tensor are zeros. */
__device__ inline void load_box(uint32_t to, const CUtensorMap &map, int inner, int outer,
                                int expert, uint32_t barrier)
{
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%2, %3, %4}], [%5];" ::"r"(to),
                 "l"(&map), "r"(inner), "r"(outer), "r"(expert), "r"(barrier)
                 : "memory");
}

/* The same, into both blocks of the cluster. */
__device__ inline void load_box_for_both(uint32_t to, const CUtensorMap &map, int inner, int outer,
                                         int expert, uint32_t barrier)
{
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
                 "l"(&map), "r"(inner), "r"(outer), "r"(expert), "r"(barrier), "h"(uint16_t(3))
                 : "memory");
}

/* Stores the part of a box that is inside the tensor. */
__device__ inline void store_box(const CUtensorMap &map, int inner, int outer, int expert,
                                 uint32_t from)
{
    asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];\n"
                 "cp.async.bulk.commit_group;" ::"l"(&map),
                 "r"(inner), "r"(outer), "r"(expert), "r"(from)
                 : "memory");
}

/* The same, but adds the box to what is there, in the map's type. */
__device__ inline void add_box(const CUtensorMap &map, int inner, int outer, int expert,
                               uint32_t from)
{
    asm volatile("cp.reduce.async.bulk.tensor.3d.global.shared::cta.add.bulk_group [%0, {%1, %2, "
                 "%3}], [%4];\n"
                 "cp.async.bulk.commit_group;" ::"l"(&map),
                 "r"(inner), "r"(outer), "r"(expert), "r"(from)
                 : "memory");
}

/* Waits until this thread's store_box calls have read their shared memory. */
__device__ inline void wait_for_box_reads()
{
    asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

__device__ inline void wait_for_box_stores()
{
    asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

/* Orders this thread's writes to shared memory before the copy engine's and wgmma's reads. */
__device__ inline void publish_shared()
{
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/* Stores four 8x8 matrices of 16-bit values. Lane l gives the address of row l%8 of matrix l/8. */
template <bool transposed>
__device__ inline void store_matrices(uint32_t row, const uint32_t *words)
{
    if constexpr (transposed)
        asm volatile(
            "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
            "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
            : "memory");
    else
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
                     "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                     : "memory");
}

__device__ inline uint2 load_shared_words(uint32_t address)
{
    uint2 two;
    asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];"
                 : "=r"(two.x), "=r"(two.y)
                 : "r"(address)
                 : "memory");
    return two;
}

template <typename T>
__device__ inline Pack<T> load_shared_pack(uint32_t address)
{
    Pack<T> pack;
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pack.words[0]), "=r"(pack.words[1]), "=r"(pack.words[2]),
                   "=r"(pack.words[3])
                 : "r"(address)
                 : "memory");
    return pack;
}

template <int bytes>
__device__ inline uint32_t load_shared(uint32_t address)
{
    uint32_t value;
    if constexpr (bytes == 1)
        asm volatile("ld.shared.u8 %0, [%1];" : "=r"(value) : "r"(address) : "memory");
    else if constexpr (bytes == 2)
        asm volatile("ld.shared.u16 %0, [%1];" : "=r"(value) : "r"(address) : "memory");
    else
        asm volatile("ld.shared.u32 %0, [%1];" : "=r"(value) : "r"(address) : "memory");
    return value;
}

__device__ inline void store_shared_word(uint32_t address, uint32_t word)
{
    asm volatile("st.shared.u32 [%0], %1;" ::"r"(address), "r"(word) : "memory");
}

__device__ inline void store_shared_words(uint32_t address, uint32_t first, uint32_t second)
{
    asm volatile("st.shared.v2.u32 [%0], {%1, %2};" ::"r"(address), "r"(first), "r"(second)
                 : "memory");
}

template <typename T>
__device__ inline Pack<T> load_global_pack(const T *address)
{
    Pack<T> pack;
    asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pack.words[0]), "=r"(pack.words[1]), "=r"(pack.words[2]),
                   "=r"(pack.words[3])
                 : "l"(address));
    return pack;
}

template <typename T>
__device__ inline void store_global_pack(T *address, const Pack<T> &pack)
{
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(pack.words[0]),
                 "r"(pack.words[1]), "r"(pack.words[2]), "r"(pack.words[3]));
}

} // namespace moe::sm90
#endif
