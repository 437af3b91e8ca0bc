/* The real file says what each of these does. Fences and prefetches do nothing here. */
#ifndef MOE_EMULATOR_SM90_PTX_H
#define MOE_EMULATOR_SM90_PTX_H

#include <cuda.h>

#include "backends/cuda/common/registers.h"
#include "tests/emulator/hopper/barriers.h"
#include "tests/emulator/hopper/small_floats.h"

namespace moe::sm90
{

using emulator::in_shared;
using emulator::MemoryBarrier;

inline char *shared_for_boxes()
{
    return emulator::dynamic_shared;
}

inline uint32_t shared_address(const void *pointer)
{
    return uint32_t(static_cast<const char *>(pointer) - emulator::dynamic_shared);
}

inline bool elect_one()
{
    return emulator::lane() == 0;
}

template <int count>
void take_registers()
{
}

template <int count>
void give_up_registers()
{
}

inline void let_next_kernel_start()
{
}

inline void publish_barriers()
{
}

inline void publish_shared()
{
}

inline void prefetch_to_l2(const void *)
{
}

inline void prefetch_map(const CUtensorMap &)
{
}

inline uint32_t e4m3_as_f16(uint16_t codes)
{
    return narrow_pair<f16>(emulator::from_e4m3(codes & 255), emulator::from_e4m3(codes >> 8));
}

inline uint32_t four_as_e4m3(const float *values, float factor)
{
    uint32_t codes = 0;
    for (int i = 0; i < 4; i++)
        codes |= uint32_t(emulator::to_e4m3(values[i] * factor)) << 8 * i;
    return codes;
}

/* ---- Barriers -------------------------------------------------------------------------------- */

inline void sync_cluster()
{
    emulator::cluster_barrier(__LINE__);
}

inline void sync_warpgroup(int warpgroup)
{
    emulator::named_barrier(warpgroup + 1, 4, __LINE__);
}

inline void sync_multipliers()
{
    emulator::named_barrier(3, 8, __LINE__);
}

inline void barrier_init(uint32_t barrier, int arrivals)
{
    MemoryBarrier::at(barrier) = {int16_t(arrivals), int16_t(arrivals), 0, 0};
}

inline void barrier_wait(uint32_t barrier, uint32_t parity, int line = __builtin_LINE())
{
    emulator::wait_until([at = &MemoryBarrier::at(barrier), parity] { return at->phase != parity; },
                         line);
}

inline void barrier_arrive(uint32_t barrier)
{
    MemoryBarrier::at(barrier).arrive();
}

inline void barrier_expect(uint32_t barrier, int bytes)
{
    MemoryBarrier::at(barrier).arrive(bytes);
}

inline uint32_t address_in_block(uint32_t address, int rank)
{
    return emulator::in_block(address, rank);
}

inline void barrier_arrive_at_both(uint32_t own, uint32_t other, bool really)
{
    if (!really)
        return;
    barrier_arrive(other);
    barrier_arrive(own);
}

inline void send_word(uint32_t to, uint32_t word, uint32_t barrier)
{
    barrier_expect(barrier, sizeof word);
    emulator::later([place = in_shared(to, sizeof word), word, at = &MemoryBarrier::at(barrier)] {
        memcpy(place, &word, sizeof word);
        at->land(sizeof word);
    });
}

inline void barrier_arrive_after_copies(uint32_t barrier)
{
    emulator::later([at = &MemoryBarrier::at(barrier)] { at->arrive(); });
}

/* ---- Copies ---------------------------------------------------------------------------------- */

template <int size>
void copy_later(uint32_t to, const void *from, int bytes)
{
    char *place = in_shared(to, size);
    if (reinterpret_cast<uintptr_t>(from) % size != 0)
        emulator::fail("an asynchronous copy is misaligned");
    memset(place, 0xff, size);
    emulator::later([=] {
        memset(place, 0, size);
        memcpy(place, from, bytes);
    });
}

inline void copy_pack(uint32_t to, const void *from, int bytes = 16)
{
    copy_later<16>(to, from, bytes);
}

inline void copy_word(uint32_t to, const void *from)
{
    copy_later<4>(to, from, 4);
}

inline void load_box(uint32_t to, const CUtensorMap &map, int inner, int outer, int expert,
                     uint32_t barrier)
{
    emulator::load_box(to, map, {inner, outer, expert}, barrier);
}

inline void load_box_for_both(uint32_t to, const CUtensorMap &map, int inner, int outer, int expert,
                              uint32_t barrier)
{
    for (int rank = 0; rank < 2; rank++)
        load_box(address_in_block(to, rank), map, inner, outer, expert,
                 address_in_block(barrier, rank));
}

inline void store_box(const CUtensorMap &map, int inner, int outer, int expert, uint32_t from)
{
    emulator::store_box(map, {inner, outer, expert}, from, false);
}

inline void add_box(const CUtensorMap &map, int inner, int outer, int expert, uint32_t from)
{
    emulator::store_box(map, {inner, outer, expert}, from, true);
}

inline void wait_for_box_reads()
{
    emulator::finish_box_stores();
}

inline void wait_for_box_stores()
{
    emulator::finish_box_stores();
}

template <bool transposed>
void store_matrices(uint32_t row, const uint32_t *words)
{
    const emulator::Exchange<uint16_t *> rows(reinterpret_cast<uint16_t *>(in_shared(row, 16)));
    const int group = emulator::lane() / 4, pair = emulator::lane() % 4 * 2;
    for (int i = 0; i < 8; i++) {
        const int first = i / 2 * 8, other = pair + i % 2;
        (transposed ? rows[first + other][group] : rows[first + group][other]) =
            uint16_t(words[i / 2] >> i % 2 * 16);
    }
}

inline uint2 load_shared_words(uint32_t address)
{
    return *reinterpret_cast<const uint2 *>(in_shared(address, 8));
}

template <typename T>
Pack<T> load_shared_pack(uint32_t address)
{
    return *reinterpret_cast<const Pack<T> *>(in_shared(address, 16));
}

template <int bytes>
uint32_t load_shared(uint32_t address)
{
    uint32_t value = 0;
    memcpy(&value, in_shared(address, bytes), bytes);
    return value;
}

inline void store_shared_word(uint32_t address, uint32_t word)
{
    memcpy(in_shared(address, 4), &word, 4);
}

inline void store_shared_words(uint32_t address, uint32_t first, uint32_t second)
{
    *reinterpret_cast<uint2 *>(in_shared(address, 8)) = {first, second};
}

template <typename T>
Pack<T> load_global_pack(const T *address)
{
    return *reinterpret_cast<const Pack<T> *>(address);
}

template <typename T>
void store_global_pack(T *address, const Pack<T> &pack)
{
    *reinterpret_cast<Pack<T> *>(address) = pack;
}

} // namespace moe::sm90
#endif
