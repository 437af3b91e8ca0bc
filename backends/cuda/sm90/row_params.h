/* The row GEMM's arguments on the device, and where a tile's columns lie. */
#ifndef MOE_SM90_ROW_PARAMS_H
#define MOE_SM90_ROW_PARAMS_H

#include "backends/cuda/sm90/source.h"
#include "backends/gpu/gemm/gate.h"
#include "backends/gpu/quant/formats.h"

namespace moe::sm90
{

/* The product's columns are one run, or two of equal width: gate and up, or two joined weights.
 * With two, a tile's boxes alternate between them, so each half of it holds matching columns. */
struct Columns {
    int width; /* of a run */
    int runs;
    int tiles;

    __device__ int run_of(int box_index) const
    {
        return box_index & (runs - 1);
    }

    /* A box's first column within its run. */
    __device__ int start_of(int tile, int box_index) const
    {
        return ((tile * b_boxes + box_index) >> (runs - 1)) * box;
    }

    /* How many halves of a tile have any columns. */
    __device__ int halves_in(int tile) const
    {
        return (start_of(tile, 0) < width) + (start_of(tile, 2) < width);
    }
};

/* Of one run of columns, which starts at the weight's `first_output`. */
struct Scales {
    const void *data;
    int64_t stride[3];
    int first_output;
};

enum class Epilogue { none, wide, activation, gradient }; /* wide is none with an fp32 output */

/* Into how many slices a warp cuts its epilogue for each half of a tile. */
__host__ __device__ constexpr int slices_for(Epilogue kind)
{
    return kind == Epilogue::none ? 2 : kind == Epilogue::activation ? 4 : 8;
}

constexpr int warp_rows = 16;   /* of a tile, in its epilogue */
constexpr int whole_step = 256; /* in the units of `spacing` */

struct RowParams {
    Source in;
    CUtensorMap weight[2]; /* by run of columns, or of depth */
    RowMap map;
    uint32_t *counter; /* see claims.h */
    Columns columns;
    int depth;   /* of one weight */
    int steps;   /* among which an epilogue is spread */
    int spacing; /* between slices: close enough to finish one tile's epilogue during the next */
    moe_place out_at;
    Floats bias[2]; /* by run */
    Floats scale;
    const float *a_scale;
    Vectors<uint16_t> addend;
    Vectors<char> out; /* its stride counts its own elements */

    Scales scales[2]; /* if the weights are quantised */
    Divisor block_out;
    Divisor block_in;
    const float *in_scales; /* these two under FP8 arithmetic */
    float *out_scales;

    Gate gate;
    bool is_plain_swiglu; /* and not interleaved */
    bool interleaved;
    int pairs; /* I */
    Vectors<uint16_t> z;
    Vectors<uint16_t> scaled_a;
    float *scale_parts; /* [halves of tiles][rows] */

    const void *zero_points[2]; /* these three complete `scales` */
    TensorScale tensor_scales[2];
    moe_dtype scale_dtype;

    /* An adapter's steps follow the weight's. Beside codes they are half as deep, and are not among
     * `steps`. */
    int weight_steps, low_steps;
    Source low_in;
    CUtensorMap low_weight[2]; /* by run of columns */
};

/* A tile with no expert is the last, and has one empty step. */
struct RowTile {
    int expert;
    int first_row;
    int rows;
    int across;

    __device__ RowTile of_warp(int warp) const
    {
        return {expert, first_row + warp * warp_rows, lesser(rows - warp * warp_rows, warp_rows),
                across};
    }
};

} // namespace moe::sm90
#endif
