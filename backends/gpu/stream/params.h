/* The streaming GEMM's arguments on the device, and the shape of its work.
 *
 * A *line* is the weights of one output, and a *strip* is 32 lines: the two halves of a RowTile. A
 * *round* is about 128 bytes of each line of a strip, which one warp multiplies by up to 32 rows.
 * An *item* is one tile of an expert's rows by up to eight strips, over the whole depth. For each
 * item, a block's eight warps stand some strips wide and some rounds deep, and take each *step*
 * together. */
#ifndef MOE_GPU_STREAM_PARAMS_H
#define MOE_GPU_STREAM_PARAMS_H

#include "backends/gpu/gemm/gate.h"
#include "backends/gpu/gemm/row_tile.h"
#include "backends/gpu/quant/formats.h"
#include "backends/gpu/support/divisor.h"

namespace moe::streaming
{

constexpr int warps_log2 = 3, warps = 1 << warps_log2, threads = warp * warps;
constexpr int strip_lines = 32;
constexpr int most_rows = 32;

/* How many tiles a block's share may touch. The launch has enough blocks for that. */
constexpr int most_tiles = 4;

/* The time that a strip of up to eight rows takes. Each further eight add one. */
constexpr int strip_cost = 4;

constexpr int staged_stride = strip_lines + 4; /* of a strip's sums */

/* The weights behind one half of every strip. Strides are in bytes. */
struct Half {
    const char *data;
    int64_t expert_stride;
    uint32_t line_stride;
    const char *scales;
    int64_t scale_stride[3];
    const char *zero_points; /* or null */
    int first_line;          /* of strip 0 */
    int last_line;
};

struct Strip {
    int expert;
    int first; /* line, from each half's first */

    /* The first of eight lines that exist. */
    __device__ unsigned first_in(const Half &half) const
    {
        return unsigned(lesser(half.first_line + first, half.last_line - 7));
    }

    __device__ bool has_sixteen_in(const Half &half) const
    {
        return half.first_line + first + 8 <= half.last_line;
    }

    /* Lines past the last read that one, and their sums go unused. */
    __device__ unsigned line_in(const Half &half, int line) const
    {
        return unsigned(lesser(half.first_line + first + line % 16, half.last_line));
    }
};

template <typename T>
struct Params : RowGemm<T, Gate> { /* whose column tiles are strips */
    using RowGemm<T, Gate>::RowGemm;

    Half halves[2];
    int strip_stride; /* from a strip's first line to the next one's */
    int line_bytes;
    Divisor block_out, block_in;

    int rounds;              /* of a line */
    int least_deep_log2 = 0; /* of an item whose inputs fit */
    int tile_rows;
    unsigned most_cost; /* of one strip of every tile */
    int input_room;     /* in a stage: for this many rows of one round */
    int stage_bytes;
    bool starts_early; /* the kernel before this one writes neither the weights nor the map */
    TensorScale tensor_scales[2];
};

/* What is left of a block's run of strips. */
struct Run {
    int strips_left;
    int first_strip; /* in its tile */
    int tile = 0;
};

} // namespace moe::streaming
#endif
