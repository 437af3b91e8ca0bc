#include "backends/cuda/sm90/row_setup.h"

#include "backends/common/formats/traits.h"
#include "backends/cuda/sm90/claims.h"
#include "backends/gpu/gemm/row_tile.h"

namespace moe::sm90
{
namespace
{

/* How many of a weight's elements the copy engine takes for one. The only bytes that come here are
 * int4. */
int packing_of(const moe_tensor &weight)
{
    return weight.dtype == MOE_E2M1 || weight.dtype == MOE_U8 ? 2 : 1;
}

/* Codes of four bits as bytes, and any other weight as it is. */
moe_tensor as_copied(moe_tensor weight)
{
    if (packing_of(weight) == 2) {
        weight.shape[2] /= 2;
        weight.stride[0] = moe_stored_stride(&weight, 0);
        weight.stride[1] = moe_stored_stride(&weight, 1);
        weight.dtype = MOE_E4M3;
    }
    return weight;
}

/* A weight with its contiguous dimension last. */
moe_tensor as_stored(const moe_row_gemm_desc &desc, const moe_tensor &weight)
{
    return as_copied(is_transposed(desc) ? moe_tensor_transpose(weight) : weight);
}

Columns columns_of(const moe_row_gemm_desc &desc)
{
    const int runs = has_halves(desc) || desc.head.extras & MOE_EXTRA_JOIN_OUT ? 2 : 1;
    return {int(width_of(desc) / runs), runs, int(ceil_div(width_of(desc), tile_width))};
}

int64_t most_turns(const moe_row_gemm_desc &desc)
{
    const int64_t groups = lesser<int64_t>(desc.map.experts, desc.map.rows);
    const int64_t across = columns_of(desc).tiles;
    return (desc.map.rows / tile_height + groups) * ceil_div(across, 2);
}

/* What each epilogue leaves out, to stay small. Core never asks for those combinations. */
bool has_epilogue_for(const moe_row_gemm_desc &desc)
{
    const uint32_t extras = desc.head.extras;
    switch (epilogue_of(desc)) {
    case Epilogue::none:
        return !(extras & MOE_EXTRA_ADDEND && extras & MOE_EXTRA_JOIN_OUT);
    case Epilogue::wide:
        return !(extras & MOE_EXTRA_JOIN_OUT);
    case Epilogue::activation:
        return Gate::covers(desc.act) && !(extras & (MOE_EXTRA_ADDEND | MOE_EXTRA_JOIN_IN));
    case Epilogue::gradient:
        return Gate::covers(desc.act) && width_of(desc) % 8 == 0 && present(desc.out) &&
               !(extras & (MOE_EXTRA_ADDEND | MOE_EXTRA_BIAS | MOE_EXTRA_JOIN_OUT));
    }
    return false;
}

bool slices_reach(const moe_tensor &vectors)
{
    return vectors_in_packs(vectors) && (vectors.shape[0] <= 1 || vectors.stride[0] <= UINT32_MAX);
}

/* One half of the outputs of a weight or a bias. */
moe_tensor half_of(moe_tensor tensor, int half)
{
    tensor.shape[1] /= 2;
    tensor.offset += half * tensor.shape[1] * tensor.stride[1] * size_of(tensor.dtype);
    return tensor;
}

moe_status set_operands(moe_launch *launch, const moe_row_gemm_desc &desc, RowParams *p)
{
    const moe_tensor weights[] = {desc.weight, desc.weight2};
    const moe_tensor biases[] = {desc.bias, desc.bias2};
    moe_status status = p->in.set(launch, desc.map, desc.in, desc.in_at);
    for (int i = 0; i < 2 && status == MOE_OK; i++) {
        const moe_tensor weight =
            has_halves(desc) ? half_of(as_copied(desc.weight), i) : weights[i];
        p->bias[i] = has_halves(desc) ? half_of(desc.bias, i) : biases[i];
        const bool is_second = i && !has_halves(desc);
        const moe_tensor &scales = (is_second ? desc.scaling2 : desc.scaling).scales;
        const moe_encoding &rest = is_second ? desc.encoding2 : desc.encoding;
        p->zero_points[i] = data_of(rest.zero_points);
        p->tensor_scales[i] = rest.tensor_scale;
        p->scales[i] = {data_of(scales),
                        {scales.stride[0], scales.stride[1], scales.stride[2]},
                        has_halves(desc) ? i * int(weight.shape[1]) : 0};
        if (present(weight))
            status = map_boxes(launch, as_stored(desc, weight), &p->weight[i],
                               box / packing_of(desc.weight));
    }
    return status;
}

int low_step_depth(const moe_row_gemm_desc &desc)
{
    return desc.head.extras & MOE_EXTRA_QUANTIZED ? box / 2 : box;
}

moe_status set_adapter(moe_launch *launch, const moe_row_gemm_desc &desc, RowParams *p)
{
    const int depth = low_step_depth(desc);
    const bool transposed = is_transposed(desc);
    p->low_steps = int(ceil_div(desc.low_in.shape[1], depth));
    moe_status status = p->low_in.set(launch, desc.map, desc.low_in, MOE_AT_ROW);
    for (int i = 0; i < columns_of(desc).runs && status == MOE_OK; i++) {
        const moe_tensor weight = has_halves(desc) ? half_of(desc.low_weight, i) : desc.low_weight;
        status = map_boxes(launch, as_stored(desc, weight), &p->low_weight[i],
                           transposed ? box : depth, transposed ? depth : box);
    }
    return status;
}

/* Its weight must run the way that the GEMM's own does. */
bool takes_adapter(const moe_row_gemm_desc &desc)
{
    return !(desc.head.extras & MOE_EXTRA_ADAPTER) ||
           (Source::takes(desc.low_in) && can_map(desc.low_in) && vectors_in_packs(desc.low_in) &&
            can_map(as_stored(desc, desc.low_weight)));
}

} // namespace

Epilogue epilogue_of(const moe_row_gemm_desc &desc)
{
    if (desc.head.extras & epilogue_extras)
        return desc.head.extras & MOE_EXTRA_ACTIVATION ? Epilogue::activation : Epilogue::gradient;
    return desc.out.dtype == MOE_F32 ? Epilogue::wide : Epilogue::none;
}

bool is_transposed(const moe_row_gemm_desc &desc)
{
    return desc.head.extras & MOE_EXTRA_QUANTIZED ? desc.scaling.is_transposed
                                                  : !can_map(desc.weight);
}

bool has_halves(const moe_row_gemm_desc &desc)
{
    return epilogue_of(desc) == Epilogue::activation && desc.act.gating == MOE_GATE_HALVES &&
           !(desc.head.extras & MOE_EXTRA_JOIN_OUT);
}

bool has_scale_for_each_box(const moe_row_gemm_desc &desc)
{
    return desc.scaling.block_out % box == 0 && desc.scaling.block_in % box == 0 &&
           (!has_halves(desc) || width_of(desc) / 2 % box == 0);
}

int64_t rows_scratch(const moe_row_gemm_desc &desc)
{
    return counter_bytes + scale_parts_bytes(desc, tile_width / 2);
}

bool rows_accept(const moe_row_gemm_desc &desc)
{
    constexpr uint32_t extras =
        (known_extras & ~MOE_EXTRA_IDS) | MOE_EXTRA_QUANTIZED | MOE_EXTRA_ADAPTER;
    if (desc.head.extras & ~extras || size_of(desc.in.dtype) != 2 || !has_epilogue_for(desc))
        return false;
    const bool writes_packs = epilogue_of(desc) != Epilogue::wide;
    /* One token's vector is in packs whatever its width, but a batch of them would not be. */
    if (desc.head.flags & MOE_BATCH_INVARIANT && !vectors_in_packs(desc.in))
        return false;
    return Source::takes(desc.in) && takes_adapter(desc) && can_map(as_stored(desc, desc.weight)) &&
           (!present(desc.weight2) || can_map(as_stored(desc, desc.weight2))) &&
           (!(desc.head.extras & MOE_EXTRA_JOIN_IN) || desc.weight.shape[2] % 8 == 0) &&
           (!writes_packs || (slices_reach(desc.out) && columns_of(desc).width % 8 == 0)) &&
           vectors_in_packs(desc.addend) && slices_reach(desc.z) && slices_reach(desc.scaled_a) &&
           width_of(desc) < longest && depth_of(desc) < longest && most_turns(desc) < longest;
}

bool rows_fit(const moe_row_gemm_desc &desc)
{
    return starts_on_pack(desc.in) && starts_on_pack(desc.weight) && starts_on_pack(desc.weight2) &&
           starts_on_pack(desc.low_in) && starts_on_pack(desc.low_weight) &&
           (epilogue_of(desc) == Epilogue::wide || starts_on_pack(desc.out)) &&
           starts_on_pack(desc.addend) && starts_on_pack(desc.z) && starts_on_pack(desc.scaled_a);
}

moe_status run_rows(moe_launch *launch, const moe_row_gemm_desc &desc, RowKernel kernel)
{
    RowParams p = {};
    moe_status status = set_operands(launch, desc, &p);
    if (status == MOE_OK && desc.head.extras & MOE_EXTRA_ADAPTER)
        status = set_adapter(launch, desc, &p);
    if (status != MOE_OK)
        return status;
    const Epilogue kind = epilogue_of(desc);
    p.map = desc.map;
    p.columns = columns_of(desc);
    p.depth = int(desc.weight.shape[2]);
    p.weight_steps = ceil_div(p.depth, box) * (desc.head.extras & MOE_EXTRA_JOIN_IN ? 2 : 1);
    p.steps = p.weight_steps + (low_step_depth(desc) == box ? p.low_steps : 0);
    const int slices = 2 * slices_for(kind) + (kind == Epilogue::gradient);
    p.spacing = lesser(p.steps, 4 * slices) * whole_step / slices;
    p.block_out = Divisor(greater(desc.scaling.block_out, 1));
    p.block_in = Divisor(greater(desc.scaling.block_in, 1));
    p.scale_dtype = desc.scaling.scales.dtype;
    p.out_at = desc.out_at;
    p.scale = desc.scale;
    p.a_scale = data_of<float>(desc.a_scale);
    p.addend = desc.addend;
    p.out = desc.out;
    p.gate = desc.act;
    p.interleaved = desc.act.gating == MOE_GATE_INTERLEAVED;
    p.is_plain_swiglu = SwiGlu::covers(desc.act) && !p.interleaved;
    p.pairs = int(width_of(desc) / (kind == Epilogue::activation ? 2 : 1));
    p.z = desc.z;
    p.scaled_a = desc.scaled_a;
    p.scale_parts =
        present(desc.d_scale) ? scratch_of<float>(launch) + counter_bytes / sizeof(float) : nullptr;
    p.in_scales = data_of<float>(desc.in_scales);
    p.out_scales = data_of<float>(desc.out_scales);

    Grid grid = {};
    status = prepare_claims(launch, most_turns(desc), &grid, &p.counter);
    if (status == MOE_OK)
        status = enqueue(launch, kernel, grid, p);
    if (status != MOE_OK || !p.scale_parts)
        return status;
    return add_scale_parts(launch, desc, p.scale_parts, column_tiles_of(desc, tile_width / 2));
}

} // namespace moe::sm90
