/* Codes as pairs of a 16-bit type T, without rounding and in the fewest instructions. */
#ifndef MOE_CUDA_SM80_CODE_PAIRS_H
#define MOE_CUDA_SM80_CODE_PAIRS_H

#include "backends/gpu/quant/formats.h"
#include "backends/gpu/support/warp.h"

namespace moe::sm80
{

constexpr uint32_t byte_signs = 0x80808080u, pair_signs = 0x80008000u;

/* The low two bytes of a word, or its high two. They come out 2^shortfall too small, and a NaN
 * passes for 480. */
template <typename Isa, typename T>
__device__ inline uint32_t small_e4m3_pair(uint32_t word, bool high)
{
    constexpr int shift = 8 - (exponent_width<T> - Fp8::exponent);
    return Isa::extend_bytes(word, high) << shift & (pair_signs | 0x7f007fu << shift);
}

template <typename Isa, typename T>
__device__ inline uint32_t e4m3_pair(uint32_t word, bool high)
{
    return Isa::template multiply_pairs<T>(small_e4m3_pair<Isa, T>(word, high),
                                           power_of_two_pair<T>(shortfall<Fp8, T>));
}

/* A byte's sign is set where a code is NaN. */
__device__ inline uint32_t e4m3_nans(uint32_t word)
{
    return (word & 0x7f7f7f7fu) + 0x1010101u;
}

__device__ inline bool quad_has_nan(uint32_t nans)
{
    return port::ballot(nans & byte_signs) & 15u << (lane_index() & ~3);
}

/* Pair i is codes i and i + 4, 2^shortfall too small. A code's sign must lie further from its other
 * bits than it does, and two codes of each half are stretched at once. */
template <typename Isa, typename T>
__device__ inline void e2m1_pairs(uint32_t word, uint32_t *pairs)
{
    if constexpr (is_same<T, bf16>) {
        constexpr int gap = exponent_width<T> - Mxfp4::exponent;
        constexpr uint32_t kept = pair_signs | 0x70007000u >> gap;
        const uint32_t low = Isa::select_bits(0x770077u, word, word << gap);
        const uint32_t high = Isa::select_bits(0x88008800u, word, word >> gap);
        pairs[0] = low << (12 - gap) & kept;
        pairs[1] = low << (8 - gap) & kept;
        pairs[2] = high << 4 & kept;
        pairs[3] = high & kept;
    } else {
#pragma unroll
        for (int i = 0; i < 4; i++)
            pairs[i] = dequantise_pair<Mxfp4, T>(word, i);
    }
}

/* The inputs that go with codes i and i + 4 of a word. */
template <typename Isa, typename T>
__device__ inline uint32_t inputs_for_nibbles(const Pack<T> &chunk, int i)
{
    return Isa::join_halves(chunk.words[i / 2], chunk.words[i / 2 + 2], i % 2);
}

/* From 2 to this power on, T's last bit counts ones. So a small integer becomes a number when it is
 * put there. */
template <typename T>
constexpr int unit_log2 = 15 - exponent_width<T>;

/* The bits of each half that `mask` keeps, which are fewer than unit_log2, less `zero`. */
template <typename Isa, typename T>
__device__ inline uint32_t integer_pair(uint32_t word, uint32_t mask, uint32_t zero = 0)
{
    const uint32_t unit = power_of_two_pair<T>(unit_log2<T>);
    return Isa::template add_pairs<T>(Isa::flip_masked(word, mask * 0x10001u, unit),
                                      pair_signs | unit | zero * 0x10001u);
}

/* The low byte of each half, as a signed number. bf16 has room for seven of its bits, so the sign
 * goes into what is subtracted. */
template <typename Isa, typename T>
__device__ inline uint32_t signed_pair(uint32_t word)
{
    const uint32_t unit = power_of_two_pair<T>(unit_log2<T>);
    return Isa::template add_pairs<T>(Isa::flip_masked(word, 0x7f007fu, unit),
                                      Isa::flip_masked(word, 0x800080u, pair_signs | unit));
}

/* The low four bits of each half, less a zero point that may be any byte. They are counted down
 * from 15, so that T holds the offset whatever that byte is. */
template <typename Isa, typename T>
__device__ inline uint32_t nibble_pair(uint32_t word, uint32_t offset)
{
    return Isa::template add_pairs<T>(
        Isa::flip_masked(word, 0xf000fu,
                         pair_signs | power_of_two_pair<T>(unit_log2<T>) | 0xf000fu),
        offset);
}

template <typename T>
__device__ inline uint32_t nibble_offset(int zero)
{
    const auto offset = float((1 << unit_log2<T>)+15 - zero);
    return narrow_pair<T>(offset, offset);
}

} // namespace moe::sm80
#endif
