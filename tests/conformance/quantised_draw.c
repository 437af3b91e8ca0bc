/* Random quantised weights, in every format. */
#include "parameters.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct recipe {
    moe_format format;
    moe_dtype codes; /* if they have a type */
    moe_dtype scales;
    int32_t block[2];
    double typical; /* the size of a value whose scale is 1 */
    int scale_at;   /* in a block that holds its own */
    double second;  /* the fp16 after that one, as a multiple of it that centres the values */
    bool has_tensor_scale;
} recipe;

/* clang-format off */
static const recipe recipes[] = {
    {MOE_FORMAT_MXFP4, MOE_E2M1, MOE_E8M0, {1, 32}, 3},
    {MOE_FORMAT_FP8, MOE_E4M3, MOE_F32, {128, 128}, 100},
    {MOE_FORMAT_NVFP4, MOE_E2M1, MOE_E4M3, {1, 16}, 300, .has_tensor_scale = true},
    {MOE_FORMAT_UINT4, 0, MOE_BF16, {1, 128}, 5},
    {MOE_FORMAT_UINT8, 0, MOE_F16, {1, 128}, 80},
    {MOE_FORMAT_INT8, 0, MOE_F32, {1, 128}, 80},
    {MOE_FORMAT_Q4_0, 0, 0, {1, 32}, 5, 0},
    {MOE_FORMAT_Q4_1, 0, 0, {1, 32}, 5, 0, -7.5},
    {MOE_FORMAT_Q5_0, 0, 0, {1, 32}, 9, 0},
    {MOE_FORMAT_Q5_1, 0, 0, {1, 32}, 9, 0, -15.5},
    {MOE_FORMAT_Q8_0, 0, 0, {1, 32}, 74, 0},
    {MOE_FORMAT_Q2_K, 0, 0, {1, 256}, 14, 80, 1.5},
    {MOE_FORMAT_Q3_K, 0, 0, {1, 256}, 43, 108},
    {MOE_FORMAT_Q4_K, 0, 0, {1, 256}, 270, 0, 7.5},
    {MOE_FORMAT_Q5_K, 0, 0, {1, 256}, 550, 0, 15.5},
    {MOE_FORMAT_Q6_K, 0, 0, {1, 256}, 1370, 208},
    {MOE_FORMAT_IQ4_NL, 0, 0, {1, 32}, 68, 0},
    {MOE_FORMAT_IQ4_XS, 0, 0, {1, 256}, 1260, 0},
    {MOE_FORMAT_GGUF_MXFP4, 0, 0, {1, 32}, 3, 0},
};
/* clang-format on */

static const recipe *recipe_of(moe_format format)
{
    for (size_t i = 0; i < COUNT(recipes); i++)
        if (recipes[i].format == format)
            return &recipes[i];
    fprintf(stderr, "%s lacks a recipe for format %d\n", __FILE__, format);
    abort();
}

double quantised_value_bytes(moe_format format)
{
    const recipe *how = recipe_of(format);
    const double scale = how->scales ? (double)ref_element_bytes(how->scales) : 0;
    return (double)ref_format_of(format)->bytes / ref_format_of(format)->values +
           scale / (how->block[0] * how->block[1]);
}

bool has_exact_values(const check *c, parameter_options options)
{
    return options.format == MOE_FORMAT_MXFP4 || (options.format == MOE_FORMAT_FP8 && !c->dense);
}

uint8_t *byte_at(moe_tensor host, int64_t line, int64_t column)
{
    const moe_tensor t = ref_as_3d(host);
    return (uint8_t *)t.memory + t.offset + line / t.shape[1] * t.stride[0] +
           line % t.shape[1] * t.stride[1] + column * t.stride[2];
}

static int64_t count_lines(moe_tensor host)
{
    const moe_tensor t = ref_as_3d(host);
    return t.shape[0] * t.shape[1];
}

/* The harness lays out whole bytes. */
static moe_tensor as_codes(moe_tensor bytes, moe_dtype dtype)
{
    bytes.dtype = dtype;
    for (int d = 0; dtype == MOE_E2M1 && d < bytes.rank; d++)
        *(d == bytes.rank - 1 ? &bytes.shape[d] : &bytes.stride[d]) *= 2;
    return bytes;
}

/* Every code but NaN is as likely as any other. */
static void draw_codes(check *c, moe_tensor bytes, moe_dtype dtype)
{
    for (int64_t line = 0; line < count_lines(bytes); line++) {
        uint8_t *codes = byte_at(bytes, line, 0);
        uint64_t bits = 0;
        for (int64_t i = 0; i < bytes.shape[bytes.rank - 1]; i++, bits >>= 8) {
            bits = i % 6 ? bits : (uint64_t)(draw_unit(c) * 0x1p48);
            codes[i] = (uint8_t)(dtype == MOE_E4M3 && (bits & 127) == 127 ? bits & 128 : bits);
        }
    }
}

static void draw_bytes(check *c, moe_tensor bytes, int least, int count)
{
    for (int64_t line = 0; line < count_lines(bytes); line++)
        for (int64_t i = 0; i < bytes.shape[bytes.rank - 1]; i++)
            *byte_at(bytes, line, i) = (uint8_t)(least + draw_below(c, count));
}

/* Scales of about 2^exponent, in `steps` to that size, or in any if that is zero. */
static void draw_scales(check *c, moe_tensor scales, int exponent, int steps)
{
    if (scales.dtype == MOE_E8M0)
        draw_bytes(c, scales, 126 + exponent, 3);
    else if (scales.dtype == MOE_E4M3) /* any but NaN: the tensor's scale does the rest */
        draw_bytes(c, scales, 0, 127);
    else
        draw_between(c, scales, ldexp(0.75, exponent), ldexp(2, exponent),
                     steps ? ldexp(1. / steps, exponent) : 0);
}

static void put_half(uint8_t *at, double value)
{
    uint16_t bits = 0;
    const moe_tensor half = moe_tensor_1d(&bits, MOE_F16, 1);
    ref_set(&half, 0, value);
    memcpy(at, &bits, sizeof bits);
}

/* Scales of about 2^exponent and either sign, inside the blocks. */
static void draw_inner_scales(check *c, moe_tensor bytes, const recipe *how, int exponent)
{
    for (int64_t line = 0; line < count_lines(bytes); line++)
        for (int64_t i = 0; i < bytes.shape[bytes.rank - 1];
             i += ref_format_of(how->format)->bytes) {
            uint8_t *at = byte_at(bytes, line, i + how->scale_at);
            const double size = ldexp(0.75 + draw_unit(c), exponent);
            const double scale = draw_below(c, 2) ? size : -size;
            if (how->format == MOE_FORMAT_GGUF_MXFP4)
                *at = (uint8_t)(126 + exponent + draw_below(c, 3));
            else
                put_half(at, scale);
            if (how->second != 0)
                put_half(at + 2, scale * how->second);
        }
}

void draw_quantised(check *c, const char *name, parameter_options options, extent shape,
                    double amplitude, moe_projection *device, moe_projection *host)
{
    const recipe *how = recipe_of(options.format);
    const ref_format *format = ref_format_of(options.format);
    const int exponent = (int)floor(log2(amplitude / sqrt(3) / how->typical));
    /* With few steps 16-bit types hold every FP8 weight exactly, and so z is exact too. */
    const int steps = c->dense || c->dtype == MOE_F32 ? 0 : 4;
    const int last = shape.rank - 1;
    device->block_out = options.block[0];
    device->block_in = options.block[1];
    host->block_out = options.block[0] ? options.block[0] : how->block[0];
    host->block_in = options.block[1] ? options.block[1] : how->block[1];
    extent blocks = shape;
    blocks.size[last - 1] = (shape.size[last - 1] + host->block_out - 1) / host->block_out;
    blocks.size[last] = (shape.size[last] + host->block_in - 1) / host->block_in;
    shape.size[last] = shape.size[last] / format->values * format->bytes;

    const operand bytes = input(c, name, MOE_U8, shape, ROWS);
    const bool is_typed = how->codes && !options.as_bytes;
    if (options.every_byte)
        draw_bytes(c, bytes.host, options.every_byte, 1);
    else
        draw_codes(c, bytes.host, how->codes);
    host->weight = bytes.host;
    host->format = options.format;
    device->weight = is_typed ? as_codes(bytes.device, how->codes) : bytes.device;
    device->format = is_typed && options.format <= MOE_FORMAT_FP8 ? 0 : options.format;

    if (!how->scales) {
        draw_inner_scales(c, bytes.host, how, exponent);
        return;
    }
    const operand scales =
        input(c, "scales", options.scales ? options.scales : how->scales, blocks, options.layout);
    draw_scales(c, scales.host, exponent, steps);
    host->scales = scales.host;
    device->scales = scales.device;
    if (how->has_tensor_scale) {
        const operand each =
            input(c, "tensor_scale", MOE_F32, dims1(shape.rank == 3 ? shape.size[0] : 1),
                  options.layout == SPREAD ? SPREAD : ROWS);
        draw_scales(c, each.host, exponent, steps);
        host->tensor_scale = each.host;
        device->tensor_scale = each.device;
    }
    if (options.zero_points) {
        const bool differs = options.layout == ROWS && c->placement != PACKED;
        const operand zeros = input(c, "zero_points", MOE_U8, blocks, differs ? COLUMNS : ROWS);
        draw_bytes(c, zeros.host, 0, 1 << (8 * format->bytes / format->values));
        host->zero_points = zeros.host;
        device->zero_points = zeros.device;
    }
}
