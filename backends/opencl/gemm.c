/* The two GEMMs: the choice of a kernel and of its tile. */
#include "backends/common/formats/traits.h"
#include "backends/opencl/slots.h"

/* A decoding kernel reads the weight again for each row, so it is for experts with about one. */
enum { GEMV_ROWS = 4 };

/* Whether a kernel can read aligned quads along one dimension. */
static bool in_quads(const moe_tensor *t, int along)
{
    bool aligned = t->stride[along] == 1 && t->offset % (4 * moe_dtype_bytes(t->dtype)) == 0;
    for (int i = 0; i < t->rank; i++)
        aligned = aligned && (i == along || t->shape[i] == 1 || t->stride[i] % 4 == 0);
    return aligned;
}

/* The large tile is quicker when it is mostly full and there are enough to go round. fp64 would
 * not fit its registers. */
static int32_t tile_for(const job *j, moe_dtype dtype, int64_t experts, int64_t height,
                        int64_t width)
{
    const int64_t tiles = experts * moe_divide_up(height, 128) * moe_divide_up(width, 128);
    const bool large =
        dtype != MOE_F64 && lesser(height, width) > 64 && tiles >= j->device->compute_units;
    return large ? 128 : 64;
}

static bool is_gemv(const moe_row_gemm_desc *desc)
{
    return !(desc->head.flags & MOE_BATCH_INVARIANT) &&
           desc->map.rows <= lesser(MOE_MAX_IDS, GEMV_ROWS * (int64_t)desc->map.experts);
}

static variant quantised_program(moe_dtype dtype, const moe_scaling *scaling,
                                 const moe_encoding *encoding)
{
    return (variant){.source = "quantised",
                     .storage = dtype,
                     .format = encoding->format,
                     .scales = scaling->scales.dtype};
}

/* The product with one weight, which makes the columns from `first` on. */
static void row_product(job *j, const moe_row_gemm_desc *desc, const moe_tensor *weight,
                        const moe_tensor *biases, const moe_scaling *scaling,
                        const moe_encoding *given, int64_t first)
{
    const moe_row_map *map = &desc->map;
    const int64_t width = weight->shape[1];
    const moe_tensor addend = moe_columns(desc->addend, first, width);
    const moe_tensor out = moe_columns(desc->out, first, width);
    const bool along_depth = weight->stride[2] == 1 || weight->stride[1] != 1;
    variant program = {.source = "gemv", .storage = desc->in.dtype};
    const char *name = along_depth ? "gemv_along" : "gemv_across";
    int64_t groups = map->rows * moe_divide_up(width, along_depth ? ALONG_COLUMNS : ACROSS_COLUMNS);
    const bool is_quantised = desc->head.extras & MOE_EXTRA_QUANTIZED;
    const moe_encoding *encoding = moe_encoding_of(&desc->head, weight, given);
    if (is_quantised) {
        program = quantised_program(desc->in.dtype, scaling, encoding);
        name = "quant_gemv";
    } else if (!is_gemv(desc)) {
        name = program.source = "row_gemm";
        program.tile = tile_for(j, desc->in.dtype, map->experts, map->rows / map->experts, width);
    }
    program = job_fit(j, program, name);
    if (program.tile)
        groups = (map->rows / program.tile + map->experts) * moe_divide_up(width, program.tile);
    LAUNCH(j, program, name, groups, MAP(*map), TENSOR(map->ids), TENSOR(desc->in), TENSOR(*weight),
           TENSOR(*biases), TENSOR(addend), TENSOR(desc->scale), TENSOR(out), INT(desc->in_at),
           INT(desc->out_at), INT(along_depth),
           INT(in_quads(&desc->in, 1) && (is_quantised || in_quads(weight, along_depth ? 2 : 1))),
           is_quantised ? TENSOR(scaling->scales) : (argument){0}, TENSOR(encoding->zero_points),
           TENSOR(encoding->tensor_scale), INT(scaling->block_out), INT(scaling->block_in));
}

void row_gemm(job *j, const moe_row_gemm_desc *desc)
{
    const bool is_quantised = desc->head.extras & MOE_EXTRA_QUANTIZED;
    if ((is_quantised ? desc->scaling.is_transposed : desc->weight.dtype != desc->in.dtype) ||
        (desc->head.extras & (MOE_EXTRA_IDS | MOE_EXTRA_QUANTIZED) && !is_gemv(desc))) {
        j->answer.kernel = NULL;
        return;
    }
    if (is_gemv(desc))
        j->answer.kernel = is_quantised ? "portable/quant_gemv" : "portable/gemv";
    row_product(j, desc, &desc->weight, &desc->bias, &desc->scaling, &desc->encoding, 0);
    if (desc->head.extras & MOE_EXTRA_JOIN_OUT)
        row_product(j, desc, &desc->weight2, &desc->bias2, &desc->scaling2, &desc->encoding2,
                    desc->weight.shape[1]);
}

void dequantise(job *j, const moe_widen_desc *desc)
{
    const moe_scaling *scaling = &desc->scaling;
    const moe_encoding *encoding = moe_encoding_of(&desc->head, &desc->weight, &desc->encoding);
    const variant program = quantised_program(desc->out.dtype, scaling, encoding);
    LAUNCH(j, program, "dequantise_weights", desc->out.shape[0] * desc->out.shape[1],
           MAP(desc->map), TENSOR(desc->weight), TENSOR(scaling->scales),
           TENSOR(encoding->zero_points), TENSOR(encoding->tensor_scale), INT(scaling->block_out),
           INT(scaling->block_in), TENSOR(desc->out), INT(desc->out.shape[1]));
}

void reduce_gemm(job *j, const moe_reduce_gemm_desc *desc)
{
    /* The kernel's stores are neighbours along its right operand. */
    const bool transposed = desc->out.stride[1] < desc->out.stride[2];
    const moe_tensor out = transposed ? moe_tensor_transpose(desc->out) : desc->out;
    const variant best = {
        .source = "reduce_gemm",
        .storage = desc->left.dtype,
        .tile = tile_for(j, desc->left.dtype, out.shape[0], out.shape[1], out.shape[2])};
    const variant program = job_fit(j, best, "reduce_gemm");
    const int32_t tile = program.tile;
    LAUNCH(j, program, "reduce_gemm",
           out.shape[0] * moe_divide_up(out.shape[1], tile) * moe_divide_up(out.shape[2], tile),
           MAP(desc->map), TENSOR(*(transposed ? &desc->right : &desc->left)),
           TENSOR(*(transposed ? &desc->left : &desc->right)), TENSOR(out), TENSOR(desc->factors),
           INT(transposed ? desc->right_at : desc->left_at),
           INT(transposed ? desc->left_at : desc->right_at), INT(desc->accumulate),
           INT(in_quads(&desc->left, 1) && in_quads(&desc->right, 1)));
}
