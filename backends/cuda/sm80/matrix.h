/* The Matrix and Shapes of backends/gpu/gemm/matrix_tile.h for mma.sync. `Isa` is the instructions
 * themselves, so that the emulator can stand in for them. */
#ifndef MOE_CUDA_SM80_MATRIX_H
#define MOE_CUDA_SM80_MATRIX_H

#include "backends/gpu/support/warp.h"

namespace moe::sm80
{

/* A square is two m16n8k16 instructions side by side. */
template <typename Isa>
struct Matrix : Isa {
    static constexpr int lanes = 32;
    static constexpr bool in_this_pass = true;
    static constexpr bool copies_async = true;

    struct Fragment {
        uint32_t words[4];
    };

    /* Each 8 lanes point at the rows of one 8 by 8 quarter. The left operand wants its quarters in
     * order of depth, and the right one in order of lines. */
    template <typename Panel, bool Left, typename T>
    __device__ static Fragment load(const T *panel, int line_corner, int depth_corner)
    {
        const int quarter = lane_index() / 8, within = lane_index() % 8;
        const int line = (Left ? quarter % 2 : quarter / 2) * 8 + (Panel::along_depth ? within : 0);
        const int depth =
            (Left ? quarter / 2 : quarter % 2) * 8 + (Panel::along_depth ? 0 : within);
        Fragment fragment;
        Isa::template ldmatrix<!Panel::along_depth>(
            fragment.words, panel + Panel::at(line_corner, depth_corner, line, depth));
        return fragment;
    }

    template <typename T>
    __device__ static void multiply(float *sums, const Fragment &left, const Fragment &right)
    {
        Isa::template mma<T>(sums, left.words, right.words);
        Isa::template mma<T>(sums + 4, left.words, right.words + 2);
    }

    __device__ static int row(int i)
    {
        return lane_index() / 4 + i / 2 % 2 * 8;
    }

    __device__ static int column(int i)
    {
        return lane_index() % 4 * 2 + i % 2 + i / 4 * 8;
    }
};

/* 68 KiB: two blocks share a multiprocessor on A100 and H100, so one's epilogue hides behind the
 * other's loop, and one fits on Ada. Smaller parts than 64 by 64 a warp would wait on ldmatrix. */
struct Large {
    static constexpr int rows = 128, columns = 128, depth = 32, stages = 4;
    static constexpr int warps_down = 2, warps_across = 2, staged_rows = 128;
};

/* 72 KiB, of which 32 KiB of weights are always on their way. */
struct GemvShape {
    static constexpr int rows = 32, columns = 64, depth = 128, stages = 3;
    static constexpr int warps_down = 1, warps_across = 4, staged_rows = 32;
};

/* For an adapter's products. 60 KiB, so that three blocks share a multiprocessor of an H100. */
template <int Rows, int Columns>
struct Narrow {
    static constexpr int rows = Rows, columns = Columns, depth = 64, stages = 3;
    static constexpr int warps_down = Rows / 32, warps_across = Columns / 32, staged_rows = Rows;
};

using Tall = Narrow<128, 32>;
using Wide = Narrow<32, 128>;

} // namespace moe::sm80
#endif
