#include "core/quant/dequantise.h"

#include "core/quant/weight.h"
#include "core/runtime/kernels.h"

/* The most that dequantised weights take of the workspace, unless one expert's are more. */
#define MOST_DEQUANTISED_BYTES (INT64_C(256) << 20)

static int64_t count_batches(const moe_row_gemm_desc *desc)
{
    const int64_t expert_bytes = desc->weight.shape[1] * desc->weight.shape[2] *
                                 moe_dtype_bytes(desc->in.dtype) *
                                 (moe_present(&desc->weight2) ? 2 : 1);
    const int64_t fitting = MOST_DEQUANTISED_BYTES / expert_bytes;
    return moe_divide_up(desc->map.experts, fitting > 0 ? fitting : 1);
}

/* Returns the values of the map's experts, which start at `first`, on the workspace. */
static moe_tensor dequantise(moe_call *call, const moe_row_map *map, int64_t first,
                             moe_tensor weight, moe_scaling scaling, moe_encoding encoding,
                             moe_dtype dtype)
{
    if (!moe_present(&weight))
        return MOE_ABSENT;
    const bool is_transposed = scaling.is_transposed;
    weight = moe_slice(is_transposed ? moe_tensor_transpose(weight) : weight, first, map->experts);
    scaling.scales = moe_slice(scaling.scales, first, map->experts);
    scaling.is_transposed = false;
    encoding.zero_points = moe_slice(encoding.zero_points, first, map->experts);
    encoding.tensor_scale = moe_slice(encoding.tensor_scale, first, map->experts);
    moe_widen_desc desc = {.head.extras = moe_encoding_extra(&weight, &scaling, &encoding),
                           .map = *map,
                           .weight = moe_as_stored(weight, encoding.format),
                           .scaling = scaling,
                           .encoding = encoding};
    const int64_t *shape = weight.shape;
    const moe_tensor room = moe_take(call, dtype, shape[0] * shape[1], shape[2]);
    desc.out = moe_tensor_3d(room.memory, dtype, shape[0], shape[1], shape[2]);
    desc.out.offset = room.offset;
    moe_call_launch(call, "dequantise", MOE_OP_WIDEN, &desc.head);
    return is_transposed ? moe_tensor_transpose(desc.out) : desc.out;
}

/* The GEMM of experts `first` up to `end`, whose rows stay where they are. */
static moe_row_gemm_desc dequantise_batch(moe_call *call, moe_row_gemm_desc desc, int64_t first,
                                          int64_t end)
{
    desc.map.experts = (int32_t)(end - first);
    desc.map.offsets = moe_slice(desc.map.offsets, first, end - first + 1);
    desc.bias = moe_slice(desc.bias, first, end - first);
    desc.bias2 = moe_slice(desc.bias2, first, end - first);
    desc.low_weight = moe_slice(desc.low_weight, first, end - first);
    desc.weight =
        dequantise(call, &desc.map, first, desc.weight, desc.scaling, desc.encoding, desc.in.dtype);
    desc.weight2 = dequantise(call, &desc.map, first, desc.weight2, desc.scaling2, desc.encoding2,
                              desc.in.dtype);
    desc.scaling = desc.scaling2 = (moe_scaling){0};
    desc.encoding = desc.encoding2 = (moe_encoding){0};
    return desc;
}

/* Whether a [T,k] tensor has one stride from each slot to the next. */
static bool is_one_run(const moe_tensor *slots)
{
    return slots->stride[0] == slots->shape[1] * slots->stride[1];
}

/* A row of T*k as a batch's d_scale. It lies choice by choice unless `whole` is one run. */
static moe_tensor part_like(moe_tensor row, const moe_tensor *whole)
{
    return is_one_run(whole)
               ? moe_reshape(row, whole->shape[0], whole->shape[1])
               : moe_tensor_transpose(moe_reshape(row, whole->shape[1], whole->shape[0]));
}

static void add_parts(moe_call *call, moe_tensor parts, moe_tensor d_scale)
{
    moe_tensor runs = moe_tensor_transpose(d_scale);
    if (is_one_run(&d_scale)) {
        runs.shape[0] = 1;
        runs.shape[1] = parts.shape[1];
        runs.stride[1] = d_scale.stride[1];
    }
    const int64_t length = runs.shape[1];
    for (int64_t i = 0; i < runs.shape[0]; i++)
        moe_column_sum(call, "d_weights",
                       (moe_column_sum_desc){.map = moe_dense_map(parts.shape[0]),
                                             .in = moe_columns(parts, i * length, length),
                                             .out = moe_slice(runs, i, 1)});
}

void moe_dequantise_and_run(moe_call *call, const char *step, const moe_row_gemm_desc *desc,
                            void (*run)(moe_call *call, const char *step, moe_row_gemm_desc desc))
{
    const int64_t mark = call->top;
    const int64_t experts = desc->map.experts;
    const int64_t batches = count_batches(desc);
    /* A batch zeroes d_scale at the slots of the others, so each has its own. */
    const bool has_parts = batches > 1 && moe_present(&desc->d_scale);
    const moe_tensor parts =
        has_parts ? moe_take(call, moe_real_dtype(desc->in.dtype), batches, desc->map.rows)
                  : MOE_ABSENT;
    const int64_t batch_mark = call->top;
    for (int64_t i = 0; i < batches; i++) {
        moe_row_gemm_desc batch =
            dequantise_batch(call, *desc, experts * i / batches, experts * (i + 1) / batches);
        if (has_parts)
            batch.d_scale = part_like(moe_slice(parts, i, 1), &desc->d_scale);
        run(call, step, batch);
        call->top = batch_mark;
    }
    if (has_parts)
        add_parts(call, parts, desc->d_scale);
    call->top = mark;
}
