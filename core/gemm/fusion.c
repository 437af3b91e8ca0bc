/* The three forms of a GEMM: whole, without its epilogue, and plain. Core offers them to the driver
 * in that order, and runs what is left over as separate kernels. A quantised weight that the driver
 * takes in neither of the first two is dequantised, and the offers start again. An adapter that it
 * takes in neither becomes an addend. */
#include "core/gemm/fusion.h"
#include "core/quant/dequantise.h"
#include "core/quant/weight.h"
#include "core/runtime/kernels.h"

enum { EPILOGUES = MOE_EXTRA_ACTIVATION | MOE_EXTRA_GRADIENT };

/* Up to so many rows an expert, on average, reading the weights sets the pace. An adapter's addend
 * then costs little, and leaves the GEMM to a driver's decoding kernels. */
enum { DECODING_ROWS = 64 };

static bool may_fuse(const moe_call *call, uint32_t extras)
{
    const moe_fusion fusion = call->context.device->fusion;
    return fusion == MOE_FUSE_ALL || !(fusion == MOE_FUSE_NOTHING ? extras : extras & EPILOGUES);
}

/* Launches the descriptor if the device fuses all of it. */
static bool launch_whole(moe_call *call, const char *step, moe_op op, moe_desc *desc)
{
    if (desc->extras && !(may_fuse(call, desc->extras) && moe_call_accepts(call, op, desc)))
        return false;
    moe_call_launch(call, step, op, desc);
    return true;
}

static uint32_t quantised_extras(const moe_row_gemm_desc *desc)
{
    const moe_scaling *first = &desc->scaling;
    const moe_scaling *second = &desc->scaling2;
    const bool differ =
        moe_present(&desc->weight2) &&
        (desc->encoding2.format != desc->encoding.format ||
         second->scales.dtype != first->scales.dtype || second->block_out != first->block_out ||
         second->block_in != first->block_in);
    return MOE_EXTRA_QUANTIZED | (differ ? MOE_EXTRA_ENCODING : 0) |
           moe_encoding_extra(&desc->weight, first, &desc->encoding);
}

/* The descriptor as a driver sees it. */
static moe_row_gemm_desc finished(moe_row_gemm_desc desc)
{
    uint32_t *extras = &desc.head.extras;
    if (moe_present(&desc.map.ids)) {
        *extras |= MOE_EXTRA_IDS;
        desc.map.offsets = desc.map.row_to_slot = MOE_ABSENT;
    }
    desc.in_at = moe_simplest_place(&desc.map, desc.in_at);
    desc.out_at = moe_simplest_place(&desc.map, desc.out_at);
    if (desc.in_at != MOE_AT_ROW || desc.out_at != MOE_AT_ROW)
        *extras |= MOE_EXTRA_PLACES;
    if (moe_present(&desc.bias) || moe_present(&desc.bias2))
        *extras |= MOE_EXTRA_BIAS;
    if (moe_present(&desc.addend))
        *extras |= MOE_EXTRA_ADDEND;
    if (moe_present(&desc.low_in))
        *extras |= MOE_EXTRA_ADAPTER;
    if (moe_present(&desc.scale))
        *extras |= MOE_EXTRA_SCALE;
    if (moe_present(&desc.a_scale))
        *extras |= MOE_EXTRA_NORMALIZED;
    if (moe_present(&desc.in_scales) || moe_present(&desc.out_scales))
        *extras |= MOE_EXTRA_FP8;
    if (moe_is_quantised(&desc.weight))
        *extras |= quantised_extras(&desc);
    return desc;
}

static int64_t product_width(const moe_row_gemm_desc *desc)
{
    return desc->weight.shape[1] * (desc->head.extras & MOE_EXTRA_JOIN_OUT ? 2 : 1);
}

static moe_row_gemm_desc without_epilogue(moe_row_gemm_desc desc, moe_tensor product)
{
    desc.head.extras &= ~(uint32_t)EPILOGUES;
    desc.out = product;
    desc.act = (moe_act){0};
    desc.z = desc.scale = desc.scaled_a = desc.a_scale = desc.d_scale = MOE_ABSENT;
    return desc;
}

/* The product stays in the real type until everything has been added, so it is rounded once. */
static void run_plain(moe_call *call, const char *step, const moe_row_gemm_desc *desc)
{
    const moe_row_map *map = &desc->map;
    const int64_t width = desc->weight.shape[1];
    const int64_t depth = desc->weight.shape[2];
    const moe_dtype real = moe_real_dtype(desc->in.dtype);
    const bool join_in = desc->head.extras & MOE_EXTRA_JOIN_IN;
    const moe_tensor in = moe_gather_rows(call, map, desc->in, desc->in_at, MOE_ABSENT);
    const moe_tensor product = moe_take(call, real, map->rows, width);

    for (int64_t part = 0; part * width < product_width(desc); part++) {
        moe_row_gemm_desc plain = {.map = *map,
                                   .in = moe_columns(in, 0, depth),
                                   .weight = part ? desc->weight2 : desc->weight,
                                   .out = product};
        moe_call_launch(call, step, MOE_OP_ROW_GEMM, &plain.head);
        if (join_in) {
            plain.in = moe_columns(in, depth, depth);
            plain.weight = desc->weight2;
            plain.out = moe_take(call, real, map->rows, width);
            moe_call_launch(call, step, MOE_OP_ROW_GEMM, &plain.head);
            moe_gather(call, (moe_gather_desc){
                                 .map = *map, .in = plain.out, .addend = product, .out = product});
        }
        moe_gather(call, (moe_gather_desc){.map = *map,
                                           .out_at = desc->out_at,
                                           .in = product,
                                           .bias = part ? desc->bias2 : desc->bias,
                                           .addend = moe_columns(desc->addend, part * width, width),
                                           .scale = desc->scale,
                                           .out = moe_columns(desc->out, part * width, width)});
    }
}

static void run_product(moe_call *call, const char *step, moe_row_gemm_desc desc)
{
    const int64_t mark = call->top;
    moe_row_gemm_desc whole = finished(desc);
    if (!launch_whole(call, step, MOE_OP_ROW_GEMM, &whole.head))
        run_plain(call, step, &desc);
    call->top = mark;
}

static void run_gradient(moe_call *call, const moe_row_gemm_desc *desc, moe_tensor d_a)
{
    const moe_activation_grad_desc inputs = {
        .map = desc->map, .act = desc->act, .z = desc->z, .d_a = d_a};
    moe_activation_grad_desc gradient = inputs;
    gradient.d_z = desc->out;
    gradient.scale = desc->scale;
    gradient.d_scale = desc->d_scale;
    if (moe_present(&desc->a_scale)) {
        moe_activate_grad(call, gradient);
        gradient = inputs;
        gradient.scale = desc->a_scale;
    }
    gradient.scaled_a = desc->scaled_a;
    moe_activate_grad(call, gradient);
}

static void run_unfused(moe_call *call, const char *step, const moe_row_gemm_desc *desc)
{
    const int64_t mark = call->top;
    const bool is_forward = desc->head.extras & MOE_EXTRA_ACTIVATION;
    const moe_tensor product =
        is_forward && moe_present(&desc->z)
            ? desc->z
            : moe_take(call, desc->in.dtype, desc->map.rows, product_width(desc));
    run_product(call, step, without_epilogue(*desc, product));

    moe_row_map map = desc->map;
    map.ids = MOE_ABSENT;
    if (is_forward)
        moe_activate(call, (moe_activation_desc){
                               .map = map, .act = desc->act, .z = product, .a = desc->out});
    else
        run_gradient(call, desc, product);
    call->top = mark;
}

bool moe_row_gemm_is_taken_whole(moe_call *call, moe_row_gemm_desc desc)
{
    desc = finished(desc);
    return may_fuse(call, desc.head.extras) && moe_call_accepts(call, MOE_OP_ROW_GEMM, &desc.head);
}

bool moe_row_gemm_is_taken(moe_call *call, moe_row_gemm_desc desc)
{
    const moe_tensor product =
        moe_tensor_2d(NULL, desc.in.dtype, desc.map.rows, product_width(&desc));
    return moe_row_gemm_is_taken_whole(call, desc) ||
           (desc.head.extras & EPILOGUES &&
            moe_row_gemm_is_taken_whole(call, without_epilogue(desc, product)));
}

static moe_row_gemm_desc without_adapter(moe_row_gemm_desc desc)
{
    desc.low_in = desc.low_weight = MOE_ABSENT;
    return desc;
}

/* The addend is on the workspace. */
static moe_row_gemm_desc adapter_as_addend(moe_call *call, moe_row_gemm_desc desc)
{
    desc.addend = moe_take(call, desc.in.dtype, desc.map.rows, product_width(&desc));
    run_product(
        call, "adapter out",
        (moe_row_gemm_desc){
            .map = desc.map, .in = desc.low_in, .weight = desc.low_weight, .out = desc.addend});
    return without_adapter(desc);
}

/* A workspace must serve every smaller batch. With few rows, an adapter may need an addend or an
 * unfused product that this batch does without. */
static void leave_room_for_product(moe_call *call, const moe_row_gemm_desc *desc)
{
    const int64_t most = (int64_t)desc->map.experts * DECODING_ROWS;
    moe_take(call, desc->in.dtype, desc->map.rows < most ? desc->map.rows : most,
             product_width(desc));
}

/* If the weight is to be dequantised, the driver is asked again once it has been. */
static bool is_better_as_addend(moe_call *call, const moe_row_gemm_desc *desc)
{
    const bool has_few_rows = desc->map.rows <= (int64_t)desc->map.experts * DECODING_ROWS;
    if (has_few_rows && !(call->context.flags & MOE_BATCH_INVARIANT))
        return true;
    return !moe_row_gemm_is_taken(call, *desc) &&
           (!moe_is_quantised(&desc->weight) ||
            moe_row_gemm_is_taken(call, without_adapter(*desc)));
}

static void run_row_gemm(moe_call *call, const char *step, moe_row_gemm_desc desc)
{
    const int64_t mark = call->top;
    if (moe_present(&desc.low_in) && !moe_row_gemm_is_taken(call, desc))
        desc = adapter_as_addend(call, desc);
    const bool has_epilogue = desc.head.extras & EPILOGUES;
    if (has_epilogue && moe_present(&desc.addend) && moe_row_gemm_is_taken_whole(call, desc))
        leave_room_for_product(call, &desc);
    moe_row_gemm_desc whole = finished(desc);
    if (!has_epilogue)
        run_product(call, step, desc);
    else if (!launch_whole(call, step, MOE_OP_ROW_GEMM, &whole.head))
        run_unfused(call, step, &desc);
    call->top = mark;
}

void moe_row_gemm(moe_call *call, const char *step, moe_row_gemm_desc desc)
{
    if (desc.map.rows == 0)
        return;
    const int64_t mark = call->top;
    if (moe_present(&desc.low_in) && is_better_as_addend(call, &desc))
        desc = adapter_as_addend(call, desc);
    if (moe_present(&desc.low_in)) {
        leave_room_for_product(call, &desc);
        leave_room_for_product(call, &desc); /* and for the addend */
    }
    if (moe_is_quantised(&desc.weight) && !moe_row_gemm_is_taken(call, desc)) {
        desc.head.flags &= ~(uint32_t)MOE_SETTLED;
        moe_dequantise_and_run(call, step, &desc, run_row_gemm);
    } else {
        run_row_gemm(call, step, desc);
    }
    call->top = mark;
}

/* out (+)= sums, where `out` is a matrix with any strides. */
static void store_matrix(moe_call *call, moe_tensor out, bool accumulate, moe_tensor sums)
{
    const bool is_vectors = out.stride[1] == 1;
    for (int64_t line = 0; line < (is_vectors ? 1 : out.shape[0]); line++) {
        moe_gather_desc desc = {.in = sums, .out = out};
        if (!is_vectors) { /* each element is then a vector of its own */
            desc.in = moe_tensor_transpose(moe_slice(sums, line, 1));
            desc.out = moe_tensor_transpose(moe_slice(out, line, 1));
            desc.in.stride[1] = desc.out.stride[1] = 1;
        }
        desc.map = moe_dense_map(desc.out.shape[0]);
        desc.addend = accumulate ? desc.out : MOE_ABSENT;
        moe_gather(call, desc);
    }
}

/* Each expert's sum is made in fp32, and its factor applied on the way to the output. */
static void run_unfactored(moe_call *call, const char *step, moe_reduce_gemm_desc desc)
{
    if (desc.out.stride[1] == 1) {
        const moe_tensor left = desc.left;
        desc.left = desc.right;
        desc.right = left;
        desc.out = moe_tensor_transpose(desc.out);
    }
    const moe_tensor sums = moe_take(call, MOE_F32, desc.out.shape[1], desc.out.shape[2]);
    moe_reduce_gemm_desc plain = {
        .map = desc.map, .left = desc.left, .right = desc.right, .out = moe_unsqueeze(sums)};
    const moe_row_map lines = moe_dense_map(sums.shape[0]);
    const int64_t mark = call->top;
    plain.map.experts = 1;
    for (int64_t expert = 0; expert < desc.map.experts; expert++) {
        moe_tensor factor = moe_reshape(moe_slice(desc.factors, expert, 1), lines.rows, 1);
        moe_tensor out = moe_reshape(moe_slice(desc.out, expert, 1), lines.rows, sums.shape[1]);
        factor.stride[0] = factor.stride[1] = 0;
        out.stride[0] = desc.out.stride[1];
        out.stride[1] = desc.out.stride[2];
        plain.map.offsets = moe_slice(desc.map.offsets, expert, 2);
        moe_call_launch(call, step, MOE_OP_REDUCE_GEMM, &plain.head);
        store_matrix(call, out, desc.accumulate,
                     moe_gather_rows(call, &lines, sums, MOE_AT_ROW, factor));
        call->top = mark;
    }
}

void moe_reduce_gemm(moe_call *call, const char *step, moe_reduce_gemm_desc desc)
{
    if (desc.map.rows == 0) {
        if (!desc.accumulate)
            moe_fill(call, desc.out, 0);
        return;
    }
    desc.left_at = moe_simplest_place(&desc.map, desc.left_at);
    desc.right_at = moe_simplest_place(&desc.map, desc.right_at);
    if (desc.left_at != MOE_AT_ROW || desc.right_at != MOE_AT_ROW)
        desc.head.extras = MOE_EXTRA_PLACES;
    if (moe_present(&desc.factors))
        desc.head.extras |= MOE_EXTRA_NORMALIZED;
    if (launch_whole(call, step, MOE_OP_REDUCE_GEMM, &desc.head))
        return;

    const int64_t mark = call->top;
    desc.left = moe_gather_rows(call, &desc.map, desc.left, desc.left_at, MOE_ABSENT);
    desc.right = moe_gather_rows(call, &desc.map, desc.right, desc.right_at, MOE_ABSENT);
    desc.left_at = desc.right_at = MOE_AT_ROW;
    desc.head.extras &= ~(uint32_t)MOE_EXTRA_PLACES;
    if (!launch_whole(call, step, MOE_OP_REDUCE_GEMM, &desc.head))
        run_unfactored(call, step, desc);
    call->top = mark;
}
