/* The kernels that count and copy, and so are the same for every instruction set. */
#include "backends/common/factor.h"
#include "backends/cpu/cpu.h"

static int64_t plan_scratch(const void *desc)
{
    return moe_host_plan_scratch(desc);
}

static moe_status plan(const moe_launch *launch, const void *desc)
{
    moe_host_plan(launch, moe_cpu_loop, desc);
    return MOE_OK;
}

static moe_status tiles(const moe_launch *launch, const void *desc)
{
    (void)launch;
    moe_host_tiles(desc);
    return MOE_OK;
}

static moe_status blocks(const moe_launch *launch, const void *desc)
{
    (void)launch;
    moe_host_blocks(desc);
    return MOE_OK;
}

static moe_status update_bias(const moe_launch *launch, const void *argument)
{
    (void)launch;
    const moe_bias_desc *desc = argument;
    const int64_t experts = desc->counts.shape[0];
    /* The mean is whole + rest / E, which is exact and cannot overflow. */
    int64_t whole = 0;
    int64_t rest = 0;
    for (int64_t expert = 0; expert < experts; expert++) {
        const int64_t count = host_get_integer(&desc->counts, expert, 0);
        whole += count / experts;
        rest += count % experts;
    }
    whole += rest / experts;
    rest %= experts;
    float *bias = host_data(&desc->bias);
    for (int64_t expert = 0; expert < experts; expert++) {
        const int64_t count = host_get_integer(&desc->counts, expert, 0);
        const int sign = count == whole ? (rest > 0) - (rest < 0) : count < whole ? 1 : -1;
        bias[expert] += (float)desc->rate * (float)sign;
    }
    return MOE_OK;
}

static void dispatch_rows(const void *argument, int64_t begin, int64_t end)
{
    const moe_dispatch_desc *desc = argument;
    const size_t bytes = (size_t)(desc->rows.shape[1] * moe_dtype_bytes(desc->rows.dtype));
    for (int64_t row = begin; row < end; row++) {
        const int64_t slot =
            host_get_index(&desc->row_to_slot, row, 0, desc->x.shape[0] * desc->top_k);
        if (slot < 0)
            memset(host_at(&desc->rows, row, 0), 0, bytes);
        else
            memcpy(host_at(&desc->rows, row, 0), host_at(&desc->x, slot / desc->top_k, 0), bytes);
    }
}

static moe_status dispatch(const moe_launch *launch, const void *argument)
{
    const moe_dispatch_desc *desc = argument;
    moe_cpu_loop(launch, desc->rows.shape[0], cpu_grain(desc->rows.shape[1]), dispatch_rows, desc);
    return MOE_OK;
}

static void fill_line(const moe_fill_desc *desc, char *line, int64_t length, int64_t stride)
{
    const int64_t bytes = moe_dtype_bytes(desc->out.dtype);
    if (stride == 1 && desc->value == 0)
        memset(line, 0, (size_t)(length * bytes));
    else
        for (int64_t i = 0; i < length; i++)
            host_store(line + i * stride * bytes, desc->out.dtype, desc->value);
}

static void fill_unused(const void *argument, int64_t begin, int64_t end)
{
    const moe_fill_desc *desc = argument;
    const moe_row_map *map = &desc->map;
    for (int64_t place = begin; place < end; place++) {
        const int used = desc->at == MOE_AT_ROW
                             ? host_map_has_row(map, place)
                             : place < map->rows && host_map_row(map, place) >= 0;
        if (!used)
            fill_line(desc, host_at(&desc->out, place, 0), desc->out.shape[1], 1);
    }
}

static void fill_lines(const void *argument, int64_t begin, int64_t end)
{
    const moe_fill_desc *desc = argument;
    const moe_tensor *out = &desc->out;
    for (int64_t line = begin; line < end; line++)
        fill_line(desc, host_at(out, line / out->shape[1], line % out->shape[1]), out->shape[2],
                  out->stride[2]);
}

static moe_status fill(const moe_launch *launch, const void *argument)
{
    moe_fill_desc desc = *(const moe_fill_desc *)argument;
    const moe_tensor *out = &desc.out;
    if (desc.map.offsets.dtype) {
        moe_cpu_loop(launch, out->shape[0], cpu_grain(out->shape[1]), fill_unused, &desc);
        return MOE_OK;
    }
    if (out->stride[2] != 1 && out->stride[1] == 1)
        desc.out = moe_tensor_transpose(desc.out);
    moe_cpu_loop(launch, out->shape[0] * out->shape[1], cpu_grain(out->shape[2]), fill_lines,
                 &desc);
    return MOE_OK;
}

static moe_status homes(const moe_launch *launch, const void *argument)
{
    const moe_homes_desc *desc = argument;
    moe_cpu_loop(launch, desc->out.shape[0], cpu_grain(8 * desc->out.shape[1]), moe_host_homes,
                 desc);
    return MOE_OK;
}

static void normalize_experts(const void *argument, int64_t begin, int64_t end)
{
    const moe_normalize_desc *desc = argument;
    for (int64_t expert = begin; expert < end; expert++) {
        const host_range rows = host_map_rows(&desc->map, expert, expert + 1);
        uint32_t largest = MOE_LEAST_FACTOR_BITS;
        for (int64_t row = rows.begin; row < rows.end; row++) {
            const uint32_t bits = host_float_bits(
                (float)host_slot_weight(&desc->scale, host_map_slot(&desc->map, row)));
            largest = MOE_FACTOR_BITS(bits) > largest ? MOE_FACTOR_BITS(bits) : largest;
        }
        const float factor = host_bits_float(largest);
        ((float *)host_data(&desc->factors))[expert] = factor;
        for (int64_t row = rows.begin; row < rows.end; row++) {
            const int64_t slot = host_map_slot(&desc->map, row);
            host_set_slot(&desc->normalized, slot, host_slot_weight(&desc->scale, slot) / factor);
        }
    }
}

static moe_status normalize(const moe_launch *launch, const void *argument)
{
    const moe_normalize_desc *desc = argument;
    const int64_t experts = desc->map.experts;
    moe_cpu_loop(launch, experts, cpu_grain(16 * (desc->map.rows / experts + 1)), normalize_experts,
                 desc);
    return MOE_OK;
}

const cpu_kernels moe_cpu_bookkeeping = {
    .storage = ~0U,
    .of = {
        [MOE_OP_BIAS] = {"portable/bias", update_bias, NULL},
        [MOE_OP_PLAN] = {"portable/plan", plan, plan_scratch},
        [MOE_OP_TILES] = {"portable/tiles", tiles, NULL},
        [MOE_OP_BLOCKS] = {"portable/blocks", blocks, NULL},
        [MOE_OP_DISPATCH] = {"portable/dispatch", dispatch, NULL},
        [MOE_OP_FILL] = {"portable/fill", fill, NULL},
        [MOE_OP_HOMES] = {"portable/homes", homes, NULL},
        [MOE_OP_NORMALIZE] = {"portable/normalize", normalize, NULL},
    }};
