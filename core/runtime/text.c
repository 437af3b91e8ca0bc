#include "core/runtime/text.h"

#include <inttypes.h>
#include <stdio.h>

static const char *const names[] = {
    [MOE_F32] = "fp32",  [MOE_F64] = "fp64",  [MOE_F16] = "fp16",  [MOE_BF16] = "bf16",
    [MOE_I32] = "int32", [MOE_I64] = "int64", [MOE_E2M1] = "e2m1", [MOE_E4M3] = "e4m3",
    [MOE_E8M0] = "e8m0", [MOE_U8] = "uint8"};
enum { DTYPES = sizeof names / sizeof *names };

const char *moe_dtype_name(moe_dtype dtype)
{
    return dtype >= MOE_F32 && dtype < DTYPES ? names[dtype] : "an unknown type";
}

const char *moe_dtypes_text(char text[MOE_TEXT_BYTES], unsigned dtypes)
{
    int used = 0;
    text[0] = '\0';
    for (moe_dtype dtype = MOE_F32; dtype < DTYPES; dtype++)
        if (dtypes >> dtype & 1)
            used += snprintf(text + used, (size_t)(MOE_TEXT_BYTES - used), "%s%s",
                             used ? " or " : "", moe_dtype_name(dtype));
    return text;
}

const char *moe_lengths_text(char text[MOE_TEXT_BYTES], int rank, const int64_t *length,
                             bool is_pattern)
{
    int used = 0;
    text[0] = '\0';
    for (int i = 0; i < rank; i++) {
        const char *comma = i ? ", " : "";
        const size_t room = (size_t)(MOE_TEXT_BYTES - used);
        if (is_pattern && length[i] < 0)
            used += snprintf(text + used, room, "%s%s", comma,
                             length[i] == MOE_ANY ? "any" : "1 or more");
        else
            used += snprintf(text + used, room, "%s%" PRId64, comma, length[i]);
    }
    return text;
}

const char *moe_tensor_text(char text[MOE_TEXT_BYTES], const moe_tensor *tensor)
{
    char lengths[MOE_TEXT_BYTES];
    (void)snprintf(text, MOE_TEXT_BYTES, "%.16s [%.100s]", moe_dtype_name(tensor->dtype),
                   moe_lengths_text(lengths, tensor->rank, tensor->shape, false));
    return text;
}
