/* The values that quantised weights stand for, and the gradients of adapters. */
#include "reference.h"

#include <math.h>

double ref_code_value(moe_dtype dtype, unsigned code)
{
    static const double sizes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
    if (dtype == MOE_E2M1)
        return code & 8 ? -sizes[code & 7] : sizes[code & 7];
    if (dtype == MOE_E8M0)
        return code == 255 ? NAN : ldexp(1, (int)code - 127);
    const unsigned exponent = code >> 3 & 15;
    const unsigned fraction = code & 7;
    const double size = exponent == 15 && fraction == 7 ? NAN
                        : exponent == 0                 ? fraction / 512.
                                                        : (8 + fraction) / 1024. * (1 << exponent);
    return code & 128 ? -size : size;
}

static unsigned nibble(const uint8_t *bytes, int i)
{
    return i % 2 ? bytes[i / 2] / 16 : bytes[i / 2] % 16;
}

static double e2m1(const uint8_t *block, int i, const uint8_t *zero)
{
    (void)zero;
    return ref_code_value(MOE_E2M1, nibble(block, i));
}

static double e4m3(const uint8_t *block, int i, const uint8_t *zero)
{
    (void)zero;
    return ref_code_value(MOE_E4M3, block[i]);
}

static double uint4(const uint8_t *block, int i, const uint8_t *zero)
{
    return (double)nibble(block, i) - (zero ? *zero : 8);
}

static double uint8(const uint8_t *block, int i, const uint8_t *zero)
{
    return block[i] - (zero ? *zero : 128);
}

static double int8(const uint8_t *block, int i, const uint8_t *zero)
{
    return (int8_t)block[i] - (zero ? (int8_t)*zero : 0);
}

/* clang-format off */
const ref_format ref_formats[] = {
    {MOE_FORMAT_MXFP4, "mxfp4", 32, 16, e2m1},
    {MOE_FORMAT_FP8, "fp8", 1, 1, e4m3},
    {MOE_FORMAT_NVFP4, "nvfp4", 16, 8, e2m1},
    {MOE_FORMAT_UINT4, "uint4", 16, 8, uint4},
    {MOE_FORMAT_UINT8, "uint8", 1, 1, uint8},
    {MOE_FORMAT_INT8, "int8", 1, 1, int8},
    {MOE_FORMAT_Q4_0, "q4_0", 32, 18, NULL},
    {MOE_FORMAT_Q4_1, "q4_1", 32, 20, NULL},
    {MOE_FORMAT_Q5_0, "q5_0", 32, 22, NULL},
    {MOE_FORMAT_Q5_1, "q5_1", 32, 24, NULL},
    {MOE_FORMAT_Q8_0, "q8_0", 32, 34, NULL},
    {MOE_FORMAT_Q2_K, "q2_k", 256, 84, NULL},
    {MOE_FORMAT_Q3_K, "q3_k", 256, 110, NULL},
    {MOE_FORMAT_Q4_K, "q4_k", 256, 144, NULL},
    {MOE_FORMAT_Q5_K, "q5_k", 256, 176, NULL},
    {MOE_FORMAT_Q6_K, "q6_k", 256, 210, NULL},
    {MOE_FORMAT_IQ4_NL, "iq4_nl", 32, 18, NULL},
    {MOE_FORMAT_IQ4_XS, "iq4_xs", 256, 136, NULL},
    {MOE_FORMAT_GGUF_MXFP4, "gguf_mxfp4", 32, 17, NULL},
    {0}};
/* clang-format on */

const ref_format *ref_format_of(moe_format format)
{
    const ref_format *found = ref_formats;
    while (found->name && found->format != format)
        found++;
    return found;
}

static int64_t element_of(const moe_tensor *t, int64_t i, int64_t j, int64_t k)
{
    return i * t->stride[0] + j * t->stride[1] + k * t->stride[2];
}

static const uint8_t *byte_of(const moe_tensor *t, int64_t i, int64_t j, int64_t k)
{
    return t->dtype ? (const uint8_t *)t->memory + t->offset + element_of(t, i, j, k) : NULL;
}

static double scale_of(const moe_projection *p, int64_t e, int64_t down, int64_t across)
{
    const moe_tensor *scales = &p->scales;
    if (!scales->dtype)
        return 1;
    const double scale = ref_element_bytes(scales->dtype) == 1
                             ? ref_code_value(scales->dtype, *byte_of(scales, e, down, across))
                             : ref_get(scales, element_of(scales, e, down, across));
    return p->tensor_scale.dtype
               ? (float)(scale * ref_get(&p->tensor_scale, e * p->tensor_scale.stride[0]))
               : scale;
}

static double decoded_value(const moe_projection *p, const ref_format *format, int64_t e,
                            int64_t out, int64_t in)
{
    const int64_t down = out / p->block_out;
    const int64_t across = in / p->block_in;
    const uint8_t *block = byte_of(&p->weight, e, out, in / format->values * format->bytes);
    const int i = (int)(in % format->values);
    if (!format->decode)
        return ref_gguf_value(p->format, block, i);
    return format->decode(block, i, byte_of(&p->zero_points, e, down, across)) *
           scale_of(p, e, down, across);
}

moe_tensor ref_decoded_weight(moe_projection p)
{
    if (!p.format)
        return p.weight;
    const ref_format *format = ref_format_of(p.format);
    const bool is_stacked = p.weight.rank == 3;
    p.weight = ref_as_3d(p.weight);
    p.scales = ref_as_3d(p.scales);
    p.zero_points = ref_as_3d(p.zero_points);
    const int64_t shape[] = {p.weight.shape[0], p.weight.shape[1],
                             p.weight.shape[2] / format->bytes * format->values};
    const moe_dtype dtype = MOE_F32; /* a whole model's may be large */
    const moe_tensor plain =
        moe_tensor_3d(ref_allocate(shape[0] * shape[1] * shape[2] * ref_element_bytes(dtype)),
                      dtype, shape[0], shape[1], shape[2]);
#pragma omp parallel for if (shape[0] * shape[1] * shape[2] > 1 << 20)
    for (int64_t line = 0; line < shape[0] * shape[1]; line++)
        for (int64_t in = 0; in < shape[2]; in++)
            ref_set(&plain, line * shape[2] + in,
                    decoded_value(&p, format, line / shape[1], line % shape[1], in));
    return is_stacked ? plain : ref_select(plain, 0);
}

void ref_adapter_add(ref_adapter_grads *grads, moe_tensor lora_a, moe_tensor lora_b,
                     ref_matrix d_weight)
{
    const int64_t experts = lora_a.shape[0];
    const int64_t rank = lora_a.shape[1];
    const int64_t inputs = lora_a.shape[2];
    const int64_t outputs = lora_b.shape[1];
    if (!grads->d_lora_a.value)
        grads->d_lora_a = ref_zeros(experts, rank * inputs);
    grads->d_lora_b = ref_zeros(experts, outputs * rank);
    for (int64_t e = 0; e < experts; e++) {
        const ref_matrix own = ref_reshape(ref_take_rows(d_weight, &e, 1), outputs, inputs);
        const ref_matrix a = ref_load(ref_select(lora_a, e));
        const ref_matrix b = ref_load(ref_select(lora_b, e));
        const ref_matrix d_a = ref_product(ref_transpose(b), ref_transpose(own));
        ref_add_rows(grads->d_lora_a, &e, ref_reshape(d_a, 1, rank * inputs));
        ref_add_rows(grads->d_lora_b, &e, ref_reshape(ref_product(own, a), 1, outputs * rank));
    }
}
