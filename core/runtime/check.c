#include "core/runtime/check.h"

#include "core/runtime/aliasing.h"
#include "core/runtime/structs.h"
#include "core/runtime/text.h"

#include <inttypes.h>
#include <string.h>

static void check_dtype(moe_call *call, const char *name, moe_dtype dtype, unsigned dtypes)
{
    const moe_device_info *info = &call->context.device->info;
    char expected[MOE_TEXT_BYTES];
    if (!(moe_only(dtype) & dtypes))
        moe_refuse(call, MOE_ERROR_INVALID, name, "expected %s, got %s",
                   moe_dtypes_text(expected, dtypes), moe_dtype_name(dtype));
    else if (moe_only(dtype) & MOE_FLOATS & ~info->dtypes)
        moe_refuse(call, MOE_ERROR_UNSUPPORTED, name, "%s:%d does not compute in %s", info->backend,
                   info->index, moe_dtype_name(dtype));
}

static void check_shape(moe_call *call, const char *name, const moe_tensor *tensor, moe_shape shape)
{
    bool matches = tensor->rank == shape.rank;
    for (int i = 0; matches && i < shape.rank; i++)
        matches = shape.length[i] >= 0 ? tensor->shape[i] == shape.length[i]
                                       : tensor->shape[i] >= (shape.length[i] == MOE_POSITIVE);
    char expected[MOE_TEXT_BYTES];
    char got[MOE_TEXT_BYTES];
    if (tensor->rank < 0 || tensor->rank > MOE_MAX_RANK)
        moe_refuse(call, MOE_ERROR_INVALID, name, "expected rank %d, got %d", shape.rank,
                   tensor->rank);
    else if (!matches)
        moe_refuse(call, MOE_ERROR_INVALID, name, "expected shape [%s], got [%s]",
                   moe_lengths_text(expected, shape.rank, shape.length, true),
                   moe_lengths_text(got, tensor->rank, tensor->shape, false));
}

/* What is wrong with the strides, or NULL. */
static const char *tidy_strides(moe_tensor *tensor, unsigned use)
{
    const bool is_empty = moe_elements(tensor) == 0;
    int64_t dense = 1;
    for (int i = tensor->rank - 1; i >= 0; dense *= tensor->shape[i--]) {
        if (tensor->shape[i] == 1 || is_empty)
            tensor->stride[i] = dense;
        if (tensor->stride[i] < 0)
            return "no negative stride";
        if (use & MOE_DENSE && tensor->stride[i] != dense)
            return "dense strides";
        if (tensor->dtype == MOE_E2M1 && i < tensor->rank - 1 && tensor->stride[i] % 2 != 0)
            return "even strides";
    }
    if (use & MOE_VECTORS && tensor->stride[tensor->rank - 1] != 1)
        return "a unit inner stride";
    if (use & MOE_OUT && moe_may_overlap_itself(tensor))
        return "strides that keep an output's elements apart";
    return NULL;
}

static void check_layout(moe_call *call, const char *name, moe_tensor *tensor, unsigned use)
{
    char shape[MOE_TEXT_BYTES];
    char strides[MOE_TEXT_BYTES];
    const moe_tensor given = *tensor;
    const char *expected = moe_is_too_large(tensor) ? "lengths under 2^31 and under 2^52 elements"
                                                    : tidy_strides(tensor, use);
    if (expected)
        moe_refuse(call, MOE_ERROR_INVALID, name, "expected %s, got shape [%s] with strides [%s]",
                   expected, moe_lengths_text(shape, given.rank, given.shape, false),
                   moe_lengths_text(strides, given.rank, given.stride, false));
    if (tensor->offset < 0 || tensor->offset > MOE_MOST_ELEMENTS)
        moe_refuse(call, MOE_ERROR_INVALID, name, "its offset of %" PRId64 " bytes is out of range",
                   tensor->offset);
}

void moe_check_tensor(moe_call *call, const char *name, moe_tensor *tensor, unsigned use,
                      unsigned dtypes, moe_shape shape)
{
    if (!moe_present(tensor) && !(use & MOE_OPTIONAL))
        moe_refuse(call, MOE_ERROR_INVALID, name, "missing");
    if (call->status == MOE_OK && moe_present(tensor)) {
        check_dtype(call, name, tensor->dtype, dtypes);
        check_shape(call, name, tensor, shape);
        if (call->status == MOE_OK)
            check_layout(call, name, tensor, use);
        moe_call_add_operand(call, name, tensor, use & MOE_OUT);
    }
    if (call->status != MOE_OK || !moe_present(tensor))
        *tensor = MOE_ABSENT;
}

void moe_check_parameter(moe_call *call, const char *name, moe_tensor *tensor, unsigned use,
                         unsigned dtypes, moe_shape shape)
{
    const bool is_stacked = shape.length[0] != MOE_UNSTACKED;
    if (!is_stacked)
        shape = (moe_shape){shape.rank - 1, {shape.length[1], shape.length[2]}};
    moe_check_tensor(call, name, tensor, use, dtypes, shape);
    if (!is_stacked)
        *tensor = moe_unsqueeze(*tensor);
}

void moe_check_slots(moe_call *call, const char *name, moe_tensor *tensor, unsigned use,
                     unsigned dtypes, int64_t tokens)
{
    moe_check_tensor(call, name, tensor, use, dtypes, moe_matrix(tokens, MOE_POSITIVE));
    if (moe_elements(tensor) > INT32_MAX)
        moe_refuse(call, MOE_ERROR_INVALID, name, "expected under 2^31 slots, got %" PRId64,
                   moe_elements(tensor));
}

void moe_check_live_tokens(moe_call *call, moe_tensor *live_tokens)
{
    moe_check_tensor(call, "live_tokens", live_tokens, MOE_OPTIONAL, MOE_INT32, moe_list(1));
}

void moe_check_range(moe_call *call, const char *name, int64_t value, int64_t least, int64_t most)
{
    if (value != least && least == most)
        moe_refuse(call, MOE_ERROR_INVALID, name, "expected %" PRId64 ", got %" PRId64, least,
                   value);
    else if (value < least || value > most)
        moe_refuse(call, MOE_ERROR_INVALID, name,
                   "expected %" PRId64 " to %" PRId64 ", got %" PRId64, least, most, value);
}

void moe_check_expert_count(moe_call *call, const char *name, int64_t experts)
{
    if (experts < 1 || experts > MOE_MOST_EXPERTS)
        moe_refuse(call, MOE_ERROR_INVALID, name, "expected 1 to %d experts, got %" PRId64,
                   MOE_MOST_EXPERTS, experts);
}

bool moe_check_struct(moe_call *call, const char *name, unsigned use, void *own, size_t own_size,
                      const void *given)
{
    if (!given && !(use & MOE_OPTIONAL))
        moe_refuse(call, MOE_ERROR_INVALID, name, "missing");
    if (call->status != MOE_OK)
        memset(own, 0, own_size);
    else
        call->status = moe_struct_read(name, own, own_size, given);
    return given && call->status == MOE_OK;
}
