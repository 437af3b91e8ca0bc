/* What a port that has not been run on its hardware proves when a device is opened: that its warps
 * are as wide as it was compiled for, that routing and the plan come out right, and that each
 * matrix kernel gives what the portable one does, on subnormal fp16 inputs and on
 * quantised weights too. */
#include <stdlib.h>
#include <string.h>

#include "backends/common/formats/traits.h"
#include "backends/gpu/gemm/gemm_table.h"
#include "backends/gpu/slots.h"
#include "backends/gpu/support/warp.h"

namespace moe
{
namespace
{

constexpr int probe_threads = 128;
constexpr int tokens = 16, experts = 256, top_k = 8, slots = tokens * top_k;
constexpr int rows = 32, width = 128;
constexpr int quant_rows = 17, quant_lines = 32, quant_depth = 256;
constexpr int most_scales = quant_lines * quant_depth / 16;

/* Everything that the checks read and write. There is one on the host and one on the device. */
struct Arena {
    struct Factors {
        uint16_t in[rows * width], weight[width * width];
    } whole, subnormal;
    uint8_t nibbles[quant_lines * quant_depth / 2], e4m3_codes[quant_lines * quant_depth];
    uint8_t e8m0_scales[most_scales], e4m3_scales[most_scales], zero_points[most_scales];
    float float_scales[most_scales];
    float out[width * width], expected[width * width];
    float logits[tokens * experts], weights[slots];
    int32_t ids[slots], row_to_slot[slots], slot_to_row[slots], offsets[experts + 1];
    int32_t compiled_warp, voters[probe_threads], last_lane[probe_threads];
};

__global__ void __launch_bounds__(probe_threads) probe_kernel(Arena *arena)
{
    port::enter_kernel();
    arena->voters[threadIdx.x] = count_lanes(port::ballot(true));
    arena->last_lane[threadIdx.x] = port::shuffle(int(threadIdx.x), warp - 1);
    if (threadIdx.x == 0)
        arena->compiled_warp = warp;
}

/* A token's j-th best expert. The odd step visits every expert, and scatters the best over lanes.
 */
int ranked_expert(int token, int j)
{
    return (11 * token + 37 * j) % experts;
}

/* Zero, and two magnitudes with either sign. */
void fill_factors(Arena::Factors *factors, uint16_t one, uint16_t other)
{
    const int values[] = {0, one, one | 0x8000, other, other | 0x8000};
    uint32_t state = 1;
    const auto draw = [&] { return uint16_t(values[((state = state * 69069 + 1) >> 16) % 5]); };
    for (uint16_t &value : factors->in)
        value = draw();
    for (uint16_t &value : factors->weight)
        value = draw();
}

/* Every code of four bits, FP8's smallest, and scales from 1 to 4. So sums are still exact. */
void fill_quantised(Arena *arena)
{
    uint32_t state = 1;
    const auto draw = [&] { return uint8_t((state = state * 69069 + 1) >> 24); };
    for (uint8_t &codes : arena->nibbles)
        codes = draw();
    for (uint8_t &code : arena->e4m3_codes)
        code = draw() & 0x9f;
    for (int i = 0; i < most_scales; i++) {
        arena->e8m0_scales[i] = uint8_t(127 + draw() % 3);
        arena->e4m3_scales[i] = uint8_t(0x38 + draw() % 5 * 4);
        arena->zero_points[i] = draw() % 16;
        arena->float_scales[i] = float(1 + draw() % 4);
    }
}

void fill_inputs(Arena *arena)
{
    /* Small multiples of one unit, in fp16 and in bf16 alike, so that every sum is exact in any
     * order. */
    fill_factors(&arena->whole, 0x4000, 0x4200);
    fill_factors(&arena->subnormal, 0x100, 0x200);
    fill_quantised(arena);
    for (int i = 0; i < tokens * experts; i++)
        arena->logits[i / experts * experts + ranked_expert(i / experts, i % experts)] =
            float(-(i % experts));
}

bool routing_is_right(const Arena &arena)
{
    bool right = true;
    int row = 0;
    for (int expert = 0; expert < experts; expert++) {
        right = right && arena.offsets[expert] == row;
        for (int slot = 0; slot < slots; slot++) {
            if (ranked_expert(slot / top_k, slot % top_k) != expert)
                continue;
            right = right && arena.ids[slot] == expert && arena.row_to_slot[row] == slot &&
                    arena.slot_to_row[slot] == row;
            row++;
        }
    }
    return right && arena.offsets[experts] == slots;
}

/* After a failure, each further step does nothing. */
struct Trial {
    Device *device;
    moe_launch launch;
    Arena *host;
    void *memory;
    moe_status status;

    moe_tensor view(const void *member, moe_dtype dtype, int64_t height, int64_t length) const
    {
        moe_tensor tensor = moe_tensor_2d(memory, dtype, height, length);
        tensor.offset = static_cast<const char *>(member) - reinterpret_cast<const char *>(host);
        return tensor;
    }

    /* The same as one expert's matrix. */
    moe_tensor stack(const void *member, moe_dtype dtype, int64_t height = width,
                     int64_t length = width) const
    {
        moe_tensor tensor = moe_tensor_3d(memory, dtype, 1, height, length);
        tensor.offset = view(member, dtype, height, length).offset;
        return tensor;
    }

    void call(port::Error error)
    {
        moe_message unheard;
        const moe_status latest =
            check(error, "checking the device", status == MOE_OK ? launch.why : &unheard);
        status = status == MOE_OK ? latest : status;
    }

    template <typename Desc>
    void run(moe_status (*slot)(moe_launch *, const Desc &), const Desc &desc)
    {
        if (status == MOE_OK)
            status = slot(&launch, desc);
    }

    void download()
    {
        if (status == MOE_OK)
            call(port::download(host, port::address(memory), sizeof *host, nullptr));
        if (status == MOE_OK)
            call(port::synchronize(nullptr));
    }

    void check_warps()
    {
        if (status == MOE_OK)
            status = enqueue(&launch, probe_kernel, {1, probe_threads},
                             reinterpret_cast<Arena *>(port::address(memory)));
        download();
        const int stated = device->warp;
        for (int i = 0; status == MOE_OK && i < probe_threads; i++) {
            if (host->compiled_warp == stated && host->voters[i] == stated &&
                host->last_lane[i] == (i | (stated - 1)))
                continue;
            snprintf(launch.why->text, sizeof launch.why->text,
                     "the device reports warps of %d and the kernels were built for "
                     "%d; in thread %d a ballot counted %d lanes, and the warp's last "
                     "thread was %d",
                     stated, host->compiled_warp, i, host->voters[i], host->last_lane[i]);
            status = MOE_ERROR_UNAVAILABLE;
        }
    }

    void check_routing()
    {
        moe_route_desc routing = {};
        routing.groups = routing.keep_groups = 1;
        routing.scale = 1;
        routing.logits = view(host->logits, MOE_F32, tokens, experts);
        routing.ids = view(host->ids, MOE_I32, tokens, top_k);
        routing.weights = view(host->weights, MOE_F32, tokens, top_k);
        run(route, routing);
        moe_plan_desc sort = {};
        sort.experts = experts;
        sort.ids = routing.ids;
        sort.offsets = view(host->offsets, MOE_I32, experts + 1, 1);
        sort.row_to_slot = view(host->row_to_slot, MOE_I32, slots, 1);
        sort.slot_to_row = view(host->slot_to_row, MOE_I32, slots, 1);
        run(plan, sort);
        download();
        if (status != MOE_OK || routing_is_right(*host))
            return;
        snprintf(launch.why->text, sizeof launch.why->text,
                 "routing to %d of %d experts, or its plan, came out wrong", top_k, experts);
        status = MOE_ERROR_UNAVAILABLE;
    }

    /* `desc` writes host->out's place on the device. */
    template <typename Desc>
    void check_kernels(const GemmKernel<Desc> *const *table, const GemmKernel<Desc> *portable,
                       const Desc &desc, bool log)
    {
        const size_t bytes = desc.out.shape[0] * desc.out.stride[0] * sizeof(float);
        Desc reference = desc;
        reference.out.offset = offsetof(Arena, expected);
        bool has_reference = false;
        for (; *table && status == MOE_OK; table++) {
            const GemmKernel<Desc> &kernel = **table;
            int64_t scratch = 0;
            if (!(device->tiers >> kernel.tier & 1) || !kernel.accepts(*device, desc, &scratch))
                continue;
            if (!has_reference)
                run(portable->launch, reference);
            has_reference = true;
            memset(host->out, 0xff, bytes);
            call(port::upload(data_of(desc.out), host->out, int64_t(bytes), nullptr));
            run(kernel.launch, desc);
            download();
            bool same = true;
            for (size_t i = 0; i < bytes / sizeof(float); i++)
                same = same && host->out[i] == host->expected[i];
            if (same || status != MOE_OK)
                continue;
            device->tiers &= ~(1u << kernel.tier);
            if (log)
                fprintf(stderr,
                        "libmoe: " MOE_PORT_NAME ": %s differs from %s, so its tier is not used\n",
                        kernel.name, portable->name);
        }
    }

    void check_tiers(const Arena::Factors &factors, moe_dtype dtype, bool log)
    {
        moe_row_gemm_desc product = {};
        product.map.rows = rows;
        product.map.experts = product.map.top_k = 1;
        product.in = view(factors.in, dtype, rows, width);
        product.weight = stack(factors.weight, dtype);
        product.out = view(host->out, MOE_F32, rows, width);
        check_kernels(port_row_gemms(), portable_row_gemm(), product, log);
        product.weight = moe_tensor_transpose(product.weight);
        check_kernels(port_row_gemms(), portable_row_gemm(), product, log);

        moe_reduce_gemm_desc reduction = {};
        reduction.map = product.map;
        reduction.left = product.in;
        reduction.right = view(factors.weight, dtype, rows, width);
        reduction.out = stack(host->out, MOE_F32);
        check_kernels(port_reduce_gemms(), portable_reduce_gemm(), reduction, log);
    }

    void check_format(moe_format format, const void *scales, moe_dtype scale_dtype, moe_dtype dtype,
                      bool log)
    {
        const moe_traits traits = moe_traits_of(format);
        const int blocks = quant_depth / traits.block_in;
        moe_row_gemm_desc product = {};
        const bool is_implied = format == moe_implied_format(traits.codes);
        product.head.extras = MOE_EXTRA_QUANTIZED | (is_implied ? 0 : MOE_EXTRA_ENCODING);
        product.map.rows = quant_rows;
        product.map.experts = product.map.top_k = 1;
        product.in = view(host->whole.weight, dtype, quant_rows, quant_depth);
        product.weight = stack(format == MOE_FORMAT_FP8 ? host->e4m3_codes : host->nibbles,
                               traits.codes, quant_lines, quant_depth);
        if (traits.codes == MOE_U8) { /* whose strides count bytes */
            product.weight.stride[0] /= 2;
            product.weight.stride[1] /= 2;
        }
        product.scaling = {stack(scales, scale_dtype, quant_lines, blocks), 1, traits.block_in, 0,
                           0};
        product.encoding.format = format;
        if (traits.options & MOE_ZERO_POINTS)
            product.encoding.zero_points = stack(host->zero_points, MOE_U8, quant_lines, blocks);
        if (traits.options & MOE_TENSOR_SCALE)
            product.encoding.tensor_scale = view(host->float_scales, MOE_F32, 1, 1);
        product.out = view(host->out, MOE_F32, quant_rows, quant_lines);
        check_kernels(port_row_gemms(), portable_quant_gemv(), product, log);
    }

    void check_formats(moe_dtype dtype, bool log)
    {
        check_format(MOE_FORMAT_MXFP4, host->e8m0_scales, MOE_E8M0, dtype, log);
        check_format(MOE_FORMAT_NVFP4, host->e4m3_scales, MOE_E4M3, dtype, log);
        check_format(MOE_FORMAT_FP8, host->float_scales, MOE_F32, dtype, log);
        check_format(MOE_FORMAT_UINT4, host->float_scales, MOE_F32, dtype, log);
    }
};

} // namespace

moe_status check_device(Device *device, bool log, moe_message *why)
{
    Trial trial = {device, {}, static_cast<Arena *>(calloc(1, sizeof(Arena))), nullptr, MOE_OK};
    trial.launch.device = device;
    trial.launch.why = why;
    trial.launch.kernel = "checking the device";
    if (!trial.host) {
        snprintf(why->text, sizeof why->text, "out of host memory");
        return MOE_ERROR_MEMORY;
    }
    trial.call(port::allocate(&trial.memory, sizeof(Arena)));
    if (trial.status == MOE_OK) {
        fill_inputs(trial.host);
        trial.call(port::upload(port::address(trial.memory), trial.host, sizeof(Arena), nullptr));
        trial.check_warps();
        trial.check_routing();
        trial.check_tiers(trial.host->whole, MOE_F16, log);
        trial.check_tiers(trial.host->whole, MOE_BF16, log);
        trial.check_tiers(trial.host->subnormal, MOE_F16, log);
        trial.check_formats(MOE_F16, log);
        trial.check_formats(MOE_BF16, log);
        trial.call(port::release(trial.memory));
    } else {
        trial.status = MOE_ERROR_MEMORY;
    }
    free(trial.host);
    return trial.status;
}

} // namespace moe
