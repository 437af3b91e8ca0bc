#include "core/quant/weight.h"

#include "backends/common/formats/traits.h"

#include <inttypes.h>

/* What block_in is a multiple of, where a caller may choose it. */
enum { FREE_BLOCK_UNIT = 32 };

static void check_whole_blocks(moe_call *call, int64_t length, int32_t block, const char *unit)
{
    if (length % block != 0)
        moe_refuse(call, MOE_ERROR_INVALID, "weight",
                   "expected whole blocks of %d %s, got %" PRId64, block, unit, length);
}

/* A weight that is given as bytes comes out with the format's own type, and a shape in values. */
static void check_codes(moe_call *call, moe_tensor *weight, const moe_traits *format,
                        moe_shape shape)
{
    const bool is_bytes = weight->dtype == MOE_U8;
    if (is_bytes && shape.length[2] > 0) {
        check_whole_blocks(call, shape.length[2], format->values, "inputs");
        shape.length[2] = shape.length[2] / format->values * format->bytes;
    }
    moe_check_parameter(call, "weight", weight, MOE_VECTORS,
                        moe_only(MOE_U8) | moe_only(format->codes), shape);
    if (is_bytes && call->status == MOE_OK) {
        check_whole_blocks(call, weight->shape[2], format->bytes, "bytes");
        weight->shape[2] = weight->shape[2] / format->bytes * format->values;
        moe_check_range(call, "weight", weight->shape[2], 0, INT32_MAX);
        weight->dtype = format->codes;
        for (int i = 0; i < 2 && weight->dtype == MOE_E2M1; i++)
            weight->stride[i] *= 2;
    }
    check_whole_blocks(call, weight->shape[2], format->values, "inputs");
}

static void check_blocks(moe_call *call, moe_projection *own, const moe_traits *format)
{
    own->block_out = own->block_out ? own->block_out : format->block_out;
    own->block_in = own->block_in ? own->block_in : format->block_in;
    if (!(format->options & MOE_ANY_BLOCKS)) {
        moe_check_range(call, "block_out", own->block_out, format->block_out, format->block_out);
        moe_check_range(call, "block_in", own->block_in, format->block_in, format->block_in);
        return;
    }
    moe_check_range(call, "block_out", own->block_out, 1, INT32_MAX);
    moe_check_range(call, "block_in", own->block_in, FREE_BLOCK_UNIT, INT32_MAX);
    if (own->block_in % FREE_BLOCK_UNIT != 0)
        moe_refuse(call, MOE_ERROR_INVALID, "block_in", "expected a multiple of %d, got %d",
                   FREE_BLOCK_UNIT, own->block_in);
}

/* Returns `has`. If that is false, the tensor must be absent. */
static bool belongs(moe_call *call, const char *name, const moe_tensor *tensor, bool has,
                    const moe_traits *format)
{
    if (!has && moe_present(tensor))
        moe_refuse(call, MOE_ERROR_INVALID, name, "expected none for a weight in %s", format->name);
    return has;
}

void moe_check_quantised(moe_call *call, moe_projection *own, moe_shape shape)
{
    own->format = own->format ? own->format : moe_implied_format(own->weight.dtype);
    const moe_traits format = moe_traits_of(own->format);
    if (!format.name)
        moe_refuse(call, MOE_ERROR_INVALID, "format", "unknown value %d", own->format);
    check_codes(call, &own->weight, &format, shape);
    check_blocks(call, own, &format);
    if (call->status != MOE_OK)
        return;
    const int64_t *length = own->weight.shape;
    const moe_shape blocks = moe_stack(shape.length[0] == MOE_UNSTACKED ? MOE_UNSTACKED : length[0],
                                       moe_divide_up(length[1], own->block_out),
                                       moe_divide_up(length[2], own->block_in));
    if (belongs(call, "scales", &own->scales, format.scales, &format))
        moe_check_parameter(call, "scales", &own->scales, MOE_IN, format.scales, blocks);
    if (belongs(call, "zero_points", &own->zero_points, format.options & MOE_ZERO_POINTS, &format))
        moe_check_parameter(call, "zero_points", &own->zero_points, MOE_OPTIONAL, moe_only(MOE_U8),
                            blocks);
    if (belongs(call, "tensor_scale", &own->tensor_scale, format.options & MOE_TENSOR_SCALE,
                &format))
        moe_check_tensor(call, "tensor_scale", &own->tensor_scale, MOE_IN, moe_only(MOE_F32),
                         moe_list(length[0]));
}

void moe_check_not_quantised(moe_call *call, const moe_projection *own)
{
    const char *name = moe_present(&own->scales) || own->block_out || own->block_in ? "scales"
                       : moe_present(&own->zero_points)                             ? "zero_points"
                       : moe_present(&own->tensor_scale)                            ? "tensor_scale"
                       : own->format                                                ? "format"
                                                                                    : NULL;
    if (name)
        moe_refuse(call, MOE_ERROR_INVALID, name, "the weight is not quantised");
}

moe_projection moe_quantised_inputs(moe_projection whole, int64_t first, int64_t count)
{
    const moe_traits format = moe_traits_of(whole.format);
    const int64_t block = first / whole.block_in;
    const int64_t blocks = moe_divide_up(count, whole.block_in);
    whole.weight.offset += first / format.values * format.bytes;
    whole.weight.shape[2] = count;
    whole.scales = moe_narrow(whole.scales, 2, block, blocks);
    whole.zero_points = moe_narrow(whole.zero_points, 2, block, blocks);
    return whole;
}

moe_tensor moe_as_stored(moe_tensor weight, moe_format format)
{
    const moe_traits traits = moe_traits_of(format);
    if (weight.dtype == MOE_U8)
        weight.shape[2] = weight.shape[2] / traits.values * traits.bytes;
    return weight;
}

uint32_t moe_encoding_extra(const moe_tensor *weight, const moe_scaling *scaling,
                            const moe_encoding *encoding)
{
    const bool is_implied =
        encoding->format == moe_implied_format(weight->dtype) &&
        (encoding->format != MOE_FORMAT_FP8 || scaling->scales.dtype == MOE_F32);
    return is_implied ? 0 : MOE_EXTRA_ENCODING;
}
