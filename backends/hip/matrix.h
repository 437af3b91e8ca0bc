/* The Matrices and Shapes of backends/gpu/gemm/matrix_tile.h for AMD's matrix cores. `Isa` is the
 * instruction itself, so that the emulator can stand in for it. Both kinds multiply 16 by 16 by 16,
 * and in both a lane holds a run along the depth of line lane % 16. */
#ifndef MOE_HIP_MATRIX_H
#define MOE_HIP_MATRIX_H

#include "backends/gpu/support/types.h"

namespace moe::amd
{

template <typename Isa, int Lanes, int Run>
struct RunMatrix {
    using Instructions = Isa;
    static constexpr int lanes = Lanes;
    static constexpr bool in_this_pass = Isa::in_this_pass;
    static constexpr bool copies_async = false;

    struct Fragment {
        uint16_t bits[Run];
    };

    __device__ static int lane()
    {
        return int(threadIdx.x % Lanes);
    }

    template <typename Panel, bool, typename T>
    __device__ static Fragment load(const T *panel, int line_corner, int depth_corner)
    {
        /* As many elements at a time as are neighbours in the panel. */
        constexpr int together = Panel::along_depth ? lesser(Run, 8) : 1;
        Fragment fragment;
#pragma unroll
        for (int i = 0; i < Run; i += together) {
            const T *from = panel + Panel::at(line_corner, depth_corner, lane() % 16,
                                              lane() / 16 * Run % 16 + i);
            __builtin_memcpy(fragment.bits + i, __builtin_assume_aligned(from, 2 * together),
                             2 * together);
        }
        return fragment;
    }

    /* An operand that is made of one pack from each lane of a line. The order of a sum's terms is
     * free, so a lane feeds the instruction its own pack. Only a run of 16 needs both. */
    static constexpr int fragments = ceil_div(8, Run);
    struct Terms {
        Fragment at[fragments];
    };

    template <typename T>
    __device__ static Terms terms_of(const Pack<T> &own)
    {
        if constexpr (Run == 16) {
            const Pack<T> other = Isa::from_other_half(own);
            uint32_t words[8];
#pragma unroll
            for (int i = 0; i < 8; i++)
                words[i] = (lane() < 16) == (i < 4) ? own.words[i % 4] : other.words[i % 4];
            return bit_cast<Terms>(words);
        } else {
            return bit_cast<Terms>(own);
        }
    }

    /* Likewise, when those packs lie in memory, `stride` apart. */
    template <typename T>
    __device__ static Terms terms_at(const Pack<T> *first, int stride, int own_lane)
    {
        if constexpr (Run == 16) {
            const Pack<T> both[2] = {first[0], first[stride]};
            return bit_cast<Terms>(both);
        } else {
            return terms_of(Pack<T>(first[own_lane / 16 * stride]));
        }
    }

    template <typename T>
    __device__ static void multiply(float *sums, const Fragment &left, const Fragment &right)
    {
        Isa::template multiply<T>(sums, left, right);
    }

    __device__ static int column(int)
    {
        return lane() % 16;
    }
};

/* CDNA: each 16 lanes hold a quarter of the depth, and four neighbouring rows of sums. */
template <typename Isa>
struct Mfma : RunMatrix<Isa, 64, 4> {
    /* On CDNA 2 the 16-bit instructions take subnormal inputs for zero. That is harmless in bf16,
     * but fp16's start at 6.1e-5, so fp16 goes to the fp32 instruction, whose sums lie the same
     * way. */
    template <typename T, typename Fragment>
    __device__ static void multiply(float *sums, const Fragment &left, const Fragment &right)
    {
        if (!is_same<T, f16> || !Isa::flushes_subnormals())
            return Isa::template multiply<T>(sums, left, right);
#pragma unroll
        for (int i = 0; i < 4; i++)
            Isa::multiply_floats(sums, widen(T{left.bits[i]}), widen(T{right.bits[i]}));
    }

    __device__ static int row(int i)
    {
        return Mfma::lane() / 16 * 4 + i;
    }
};

/* RDNA 3: both halves of the wave hold all of the depth, a run of 16, and they take alternate rows
 * of sums. RDNA 4: each half holds 8 of the depth, and 8 neighbouring rows. The instruction numbers
 * those 8 as two runs of 4, but in both operands alike, so the product is the same. */
template <typename Isa>
struct Wmma : RunMatrix<Isa, 32, Isa::run> {
    __device__ static int row(int i)
    {
        return Isa::run == 16 ? 2 * i + Wmma::lane() / 16 : Wmma::lane() / 16 * 8 + i;
    }
};

struct MfmaShape {
    static constexpr int rows = 128, columns = 128, depth = 32, stages = 2;
    static constexpr int warps_down = 2, warps_across = 2, staged_rows = 64;
};

/* RDNA 3's fragment takes four times the registers of an MFMA one, and a larger tile spills. */
struct WmmaShape {
    static constexpr int rows = 64, columns = 64, depth = 64, stages = 2;
    static constexpr int warps_down = 2, warps_across = 2, staged_rows = 64;
};

struct GemvShape {
    static constexpr int rows = 32, columns = 64, depth = 128, stages = 2;
    static constexpr int warps_down = 1, warps_across = 4, staged_rows = 32;
};

} // namespace moe::amd
#endif
