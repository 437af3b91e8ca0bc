/* The row GEMM for 16-bit types on wgmma: 128 of an expert's rows by 256 columns a tile, with the
 * gather, the bias and either epilogue fused. pipeline.h describes the block. */
#include "backends/cuda/sm90/kernels.h"
#include "backends/cuda/sm90/row_epilogue.h"
#include "backends/cuda/sm90/row_loader.h"
#include "backends/gpu/coded_row_gemm.h"

namespace moe::sm90
{
namespace
{

template <typename T, bool transposed, Epilogue kind>
__device__ inline void multiply_rows(const RowParams &p, int warp)
{
    char *staging = shared_state().staging[warp];
    Backlog<T, kind> backlog = {p, shared_address(staging)};
    Reader ring;
    float sums[tile_sums] = {};
    for (bool more = true; more;) {
        RowTile tile = ring.next_tile<RowTile>();
        more = tile.expert >= 0;
        const bool has_rows = tile.rows > warp / 4 * box;
        const bool biased = kind != Epilogue::gradient && (p.bias[0].data || p.bias[1].data);
        const int steps = more ? p.steps : 1;
        const int spacing = more ? p.spacing : 0;
        /* The warpgroups take their slices at different steps, so one can keep multiplying. */
        unsigned slice_due = warp < 4 ? 0 : spacing / 2;
        const auto next_due = [&] {
            return backlog.is_done() ? steps - biased : int(slice_due / whole_step);
        };
        const Work work = {has_rows ? p.columns.halves_in(tile.across) * (tile_width / 2) : 0,
                           steps, 0, next_due()};
        Bias bias;
        multiply_tile<T, false, transposed, false>(sums, ring, warp / 4, work, [&](int step) {
            if (biased && has_rows && step == steps - 1)
                bias.fetch(p, tile);
#pragma unroll 1
            for (; !backlog.is_done() && int(slice_due / whole_step) <= step; slice_due += spacing)
                backlog.run_slice();
            return next_due();
        });

        tile.first_row += warp * warp_rows;
        tile.rows = lesser(tile.rows - warp * warp_rows, warp_rows);
        if (tile.rows <= 0)
            continue;
        if (biased)
            bias.add(p, reinterpret_cast<float *>(staging), sums);
        if constexpr (kind == Epilogue::none || kind == Epilogue::wide)
            add_and_scale<T>(p, tile, sums);
        if constexpr (kind == Epilogue::wide)
            store_wide(p, tile, sums);
        else
            backlog.begin(tile, sums);
    }
}

/* The weight is `transposed` if it is contiguous along the product's columns. */
template <typename T, bool transposed, Epilogue kind>
__global__ void __launch_bounds__(block_threads, 1) row_kernel(const __grid_constant__ RowParams p)
{
    constexpr bool may_decode =
        !transposed && (kind == Epilogue::none || kind == Epilogue::activation);
    if (threadIdx.x == 32)
        prefetch_map(p.weight[0]);
    run_block<may_decode ? 72 : 56>(
        p.in.gathered,
        [&](int warp) {
            if constexpr (transposed)
                load_rows<T, Weights::transposed>(p, warp);
            else if (may_decode && p.scales[0].data)
                load_rows<T, Weights::coded>(p, warp);
            else
                load_rows<T, Weights::along_depth>(p, warp);
        },
        [&](int warp) { multiply_rows<T, transposed, kind>(p, warp); });
}

Epilogue epilogue_of(const moe_row_gemm_desc &desc)
{
    if (desc.head.extras & epilogue_extras)
        return desc.head.extras & MOE_EXTRA_ACTIVATION ? Epilogue::activation : Epilogue::gradient;
    return desc.out.dtype == MOE_F32 ? Epilogue::wide : Epilogue::none;
}

bool is_transposed(const moe_row_gemm_desc &desc)
{
    return !can_map(desc.weight);
}

/* A weight with its contiguous dimension last. */
moe_tensor as_stored(const moe_row_gemm_desc &desc, const moe_tensor &weight)
{
    return is_transposed(desc) ? moe_tensor_transpose(weight) : weight;
}

/* Whether one weight holds the gates and then the ups. */
bool has_halves(const moe_row_gemm_desc &desc)
{
    return epilogue_of(desc) == Epilogue::activation && desc.act.gating == MOE_GATE_HALVES &&
           !(desc.head.extras & MOE_EXTRA_JOIN_OUT);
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

int scale_parts_of(const moe_row_gemm_desc &desc)
{
    return present(desc.d_scale) ? int(ceil_div(width_of(desc), tile_width / 2)) : 0;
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
    default:
        return Gate::covers(desc.act) && width_of(desc) % 8 == 0 &&
               !(extras & (MOE_EXTRA_ADDEND | MOE_EXTRA_BIAS | MOE_EXTRA_JOIN_OUT));
    }
}

/* A box must lie under one scale. Decoding makes a tile take nearly twice as long, so from an
 * expert's fourth row of tiles on it is cheaper to have core widen the weights once. */
bool decodes(const moe_row_gemm_desc &desc)
{
    return desc.map.rows <= int64_t(desc.map.experts) * 3 * tile_height &&
           desc.weight.dtype == MOE_E4M3 && coded_tiles_can_run(desc) && !is_transposed(desc) &&
           !(desc.head.extras & (MOE_EXTRA_JOIN_IN | MOE_EXTRA_GRADIENT)) &&
           epilogue_of(desc) != Epilogue::wide && desc.scaling.block_out % box == 0 &&
           desc.scaling.block_in % box == 0 &&
           (!has_halves(desc) || columns_of(desc).width % box == 0);
}

bool accepts(const Device &, const moe_row_gemm_desc &desc, int64_t *scratch_bytes)
{
    constexpr int64_t longest =
        1 << 28; /* keeps columns, turns and their small multiples in an int */
    constexpr uint32_t extras = (known_extras & ~MOE_EXTRA_IDS) | MOE_EXTRA_QUANTISED;
    if (desc.head.extras & ~extras || size_of(desc.in.dtype) != 2 || !has_epilogue_for(desc) ||
        (desc.weight.dtype != desc.in.dtype && !decodes(desc)))
        return false;
    const bool writes_packs = epilogue_of(desc) != Epilogue::wide;
    *scratch_bytes = scale_parts_of(desc) * desc.map.rows * int64_t(sizeof(float));
    /* One token's vector is in packs whatever its width, but a batch of them would not be. */
    if (desc.head.flags & MOE_BATCH_INVARIANT && !vectors_in_packs(desc.in))
        return false;
    return Source::takes(desc.in) && can_map(as_stored(desc, desc.weight)) &&
           (!present(desc.weight2) || can_map(as_stored(desc, desc.weight2))) &&
           (!(desc.head.extras & MOE_EXTRA_JOIN_IN) || desc.weight.shape[2] % 8 == 0) &&
           (!writes_packs || (vectors_in_packs(desc.out) && columns_of(desc).width % 8 == 0)) &&
           vectors_in_packs(desc.addend) && vectors_in_packs(desc.z) &&
           vectors_in_packs(desc.scaled_a) && width_of(desc) < longest &&
           depth_of(desc) < longest && most_turns(desc) < longest;
}

bool fits(const moe_row_gemm_desc &desc)
{
    return starts_on_pack(desc.in) && starts_on_pack(desc.weight) && starts_on_pack(desc.weight2) &&
           (epilogue_of(desc) == Epilogue::wide || starts_on_pack(desc.out)) &&
           starts_on_pack(desc.addend) && starts_on_pack(desc.z) && starts_on_pack(desc.scaled_a);
}

/* One half of the outputs of a weight or a bias. */
moe_tensor half_of(moe_tensor tensor, int half)
{
    tensor.shape[1] /= 2;
    tensor.offset += half * tensor.shape[1] * tensor.stride[1] * bytes_of(tensor.dtype);
    return tensor;
}

moe_status set_operands(moe_launch *launch, const moe_row_gemm_desc &desc, RowParams *p)
{
    const moe_tensor weights[] = {desc.weight, desc.weight2};
    const moe_tensor biases[] = {desc.bias, desc.bias2};
    moe_status status = p->in.set(launch, desc.map, desc.in, desc.in_at);
    for (int i = 0; i < 2 && status == MOE_OK; i++) {
        const moe_tensor weight = has_halves(desc) ? half_of(desc.weight, i) : weights[i];
        p->bias[i] = has_halves(desc) ? half_of(desc.bias, i) : biases[i];
        const moe_tensor &scales = (i && !has_halves(desc) ? desc.scaling2 : desc.scaling).scales;
        p->scales[i] = {present(scales) ? data_of<float>(scales) : nullptr,
                        {scales.stride[0], scales.stride[1], scales.stride[2]},
                        has_halves(desc) ? i * int(weight.shape[1]) : 0};
        if (present(weight))
            status = map_boxes(launch, as_stored(desc, weight), &p->weight[i]);
    }
    return status;
}

template <typename T, Epilogue kind>
moe_status start(moe_launch *launch, const moe_row_gemm_desc &desc, RowParams *p)
{
    constexpr int slices = Backlog<T, kind>::most_slices;
    p->spacing = lesser(p->steps, 4 * slices) * whole_step / slices;
    return enqueue(launch,
                   is_transposed(desc) ? row_kernel<T, true, kind> : row_kernel<T, false, kind>,
                   persistent_grid(device_of(launch), most_turns(desc)), *p);
}

moe_status launch_rows(moe_launch *launch, const moe_row_gemm_desc &desc)
{
    RowParams p = {};
    moe_status status = set_operands(launch, desc, &p);
    if (status != MOE_OK)
        return status;
    const Epilogue kind = epilogue_of(desc);
    p.map = desc.map;
    p.columns = columns_of(desc);
    p.depth = int(desc.weight.shape[2]);
    p.steps = ceil_div(p.depth, box) * (desc.head.extras & MOE_EXTRA_JOIN_IN ? 2 : 1);
    p.block_out = desc.scaling.block_out;
    p.block_in = desc.scaling.block_in;
    p.out_at = desc.out_at;
    p.scale = desc.scale;
    p.addend = desc.addend;
    p.out = desc.out;
    p.gate = desc.act;
    p.is_swiglu = SwiGlu::covers(desc.act);
    p.interleaved = desc.act.gating == MOE_GATE_INTERLEAVED;
    p.pairs = int(width_of(desc) / (kind == Epilogue::activation ? 2 : 1));
    p.z = desc.z;
    p.scaled_a = desc.scaled_a;
    p.scale_parts = present(desc.d_scale) ? scratch_of<float>(launch) : nullptr;

    status = with_16_bit_type(desc.in.dtype, [&](auto type) {
        using T = decltype(type);
        switch (kind) {
        case Epilogue::none:
            return start<T, Epilogue::none>(launch, desc, &p);
        case Epilogue::wide:
            return start<T, Epilogue::wide>(launch, desc, &p);
        case Epilogue::activation:
            return start<T, Epilogue::activation>(launch, desc, &p);
        default:
            return start<T, Epilogue::gradient>(launch, desc, &p);
        }
    });
    if (status != MOE_OK || !p.scale_parts)
        return status;
    return add_scale_parts(launch, desc, p.scale_parts, scale_parts_of(desc));
}

} // namespace

const RowGemmKernel row_gemm = {"sm90/row_gemm", port::tier_sm90, accepts, fits, launch_rows};

} // namespace moe::sm90
