/* The GPU kernels for NVFP4, integers, FP8 in any blocks and GGUF, with tensors laid out as
 * checkpoints have them. */
#include "cases.h"

#include <math.h>

#define FORMAT(name) .format = MOE_FORMAT_##name
#define CHANNELS .block = {1, 1 << 20}

/* Shapes are T, H, I, E, k. With few rows the warps share a line's depth, and with more they do
 * not. H ends inside a round of codes where it can. */
/* clang-format off */
#define STREAMED(name, h, i, ...) \
    {{"stream-" name "-one", BF16, NORMAL, PACKED, .dense = true}, {1, h, i, 3, 2}, UNIFORM, FORWARD_ONLY, {{ROWS, BIAS, __VA_ARGS__}, GPT_OSS_ACTIVATION}}, \
    {{"stream-" name "-rows", HALVES, NORMAL, PACKED, .dense = true}, {43, h, i, 3, 2}, HOT, FORWARD_ONLY, {{__VA_ARGS__}, .two_tensors = true}}

/* One token and long lines, for which a small enough device has another kernel. */
#define ALONE(name, ...) \
    {{"alone-" name, BF16, NORMAL, PACKED, .dense = true}, {1, 2112, 64, 3, 2}, UNIFORM, FORWARD_ONLY, {{__VA_ARGS__}, .two_tensors = true}}

/* Hopper's tiles, forward and back. Their int4 kernels take scales of the activations' type. */
#define TILED(name, types, ...) \
    {{"tiles-" name, types, NORMAL, PACKED, .dense = true}, {300, 352, 160, 4, 2}, RAGGED, INFERENCE, {{ROWS, BIAS, __VA_ARGS__}}}, \
    {{"tiles-" name "-two-tensors", types, NORMAL, PACKED, .dense = true}, {200, 288, 96, 3, 2}, HOT, 0, {{__VA_ARGS__, .rank = 8}, .two_tensors = true}}

static const experts_case in_experts[] = {
    STREAMED("nvfp4", 832, 64, FORMAT(NVFP4)),
    STREAMED("uint4", 800, 96, FORMAT(UINT4)),
    STREAMED("uint4-32", 768, 64, FORMAT(UINT4), .block = {1, 32}),
    STREAMED("uint4-32-fp16", 832, 192, FORMAT(UINT4), .block = {1, 32}, .scales = MOE_F16),
    STREAMED("uint4-zeros", 864, 96, FORMAT(UINT4), .block = {1, 256}, .scales = MOE_F16, .zero_points = true),
    STREAMED("uint8-zeros", 432, 48, FORMAT(UINT8), .block = {2, 64}, .zero_points = true),
    STREAMED("int8", 400, 80, FORMAT(INT8), .block = {1, 32}),
    STREAMED("mxfp8", 416, 96, FORMAT(FP8), .scales = MOE_E8M0, .block = {1, 32}),
    STREAMED("fp8-channels", 400, 48, FORMAT(FP8), .scales = MOE_BF16, CHANNELS),
    STREAMED("fp8-one-scale", 400, 48, FORMAT(FP8), .block = {4096, 416}),
    STREAMED("q8_0", 416, 96, FORMAT(Q8_0)),
    STREAMED("q4_k", 768, 256, FORMAT(Q4_K)),
    STREAMED("q6_k", 768, 256, FORMAT(Q6_K)),
    ALONE("nvfp4", FORMAT(NVFP4)),
    ALONE("uint4", FORMAT(UINT4), .block = {1, 32}),
    ALONE("uint4-zeros", FORMAT(UINT4), .block = {2, 128}, .zero_points = true),
    ALONE("mxfp8", FORMAT(FP8), .scales = MOE_E8M0, .block = {1, 32}),
    /* Long lines make items deep, as far as each expert's rows allow. */
    {{"stream-long", BF16, NORMAL, PACKED, .dense = true}, {14, 3136, 64, 3, 2}, HOT, FORWARD_ONLY, {{FORMAT(NVFP4)}}},
    {{"stream-shifted", BF16, NORMAL, SHIFTED, .dense = true}, {30, 128, 64, 3, 2}, HOT, FORWARD_ONLY, {{FORMAT(UINT4)}}},

    {{"tiles-shifted", BF16, NORMAL, SHIFTED, .dense = true}, {90, 96, 64, 2, 2}, HOT, 0, {{FORMAT(NVFP4)}}},
    TILED("nvfp4", HALVES, FORMAT(NVFP4)),
    TILED("uint4", BF16, FORMAT(UINT4), .block = {1, 32}),
    TILED("uint4-zeros", F16, FORMAT(UINT4), .scales = MOE_F16, .zero_points = true),
    TILED("mxfp8", HALVES, FORMAT(FP8), .scales = MOE_E8M0, .block = {1, 32}),
    TILED("fp8-channels", BF16, FORMAT(FP8), .scales = MOE_BF16, CHANNELS),
    TILED("fp8-blocks", F16, FORMAT(FP8), .block = {24, 96}),
};

typedef struct value_case {
    case_head head;
    int64_t inputs;
    parameter_options options;
} value_case;

#define VALUES_OF(name, inputs, ...) {{name, HALVES, NORMAL, PACKED, .dense = true}, inputs, {__VA_ARGS__}}

static const value_case values[] = {
    VALUES_OF("nvfp4", 320, FORMAT(NVFP4)),
    VALUES_OF("uint4", 288, FORMAT(UINT4), .block = {1, 32}, .scales = MOE_F16),
    VALUES_OF("uint4-words", 320, FORMAT(UINT4), .block = {1, 32}),
    VALUES_OF("uint4-zeros", 608, FORMAT(UINT4), .zero_points = true),
    VALUES_OF("uint4-channels", 288, FORMAT(UINT4), CHANNELS, .scales = MOE_F32, .zero_points = true),
    VALUES_OF("uint8-zeros", 272, FORMAT(UINT8), .block = {1, 32}, .scales = MOE_F32, .zero_points = true),
    VALUES_OF("int8-zeros", 272, FORMAT(INT8), .block = {3, 64}, .scales = MOE_BF16, .zero_points = true),
    VALUES_OF("mxfp8", 288, FORMAT(FP8), .scales = MOE_E8M0, .block = {1, 32}),
    VALUES_OF("fp8-blocks", 272, FORMAT(FP8), .scales = MOE_F16, .block = {16, 128}),
    VALUES_OF("q8_0", 288, FORMAT(Q8_0)),
    VALUES_OF("q4_k", 512, FORMAT(Q4_K)),
    VALUES_OF("q6_k", 768, FORMAT(Q6_K)),
};
/* clang-format on */

enum { OUTPUTS = 40, NAN_OUTPUT = 21, MOST_ROWS = 32 };

/* A NaN among one output's codes or scales, far powers of two, and zero points that no code of four
 * bits equals. Returns whether the format has such a NaN. */
static bool add_oddities(const moe_projection *host, moe_dtype dtype)
{
    if (host->scales.dtype == MOE_E8M0 && dtype == MOE_BF16) {
        *byte_at(host->scales, 3, 1) = 200;
        *byte_at(host->scales, 4, 0) = 20;
    }
    if (host->zero_points.dtype) {
        *byte_at(host->zero_points, 1, 0) = 255;
        *byte_at(host->zero_points, 2, 0) = 128;
    }
    if (host->format == MOE_FORMAT_FP8)
        *byte_at(host->weight, NAN_OUTPUT, 77) = 0xff;
    if (host->format == MOE_FORMAT_NVFP4)
        *byte_at(host->scales, NAN_OUTPUT, 5) = 0x7f;
    return host->format == MOE_FORMAT_FP8 || host->format == MOE_FORMAT_NVFP4;
}

/* The input is a few rows of the identity at a time, so each output is one value of the weight,
 * rounded once. */
static void run_values(check *c, const void *data)
{
    const value_case *row = data;
    moe_projection device = {.size = sizeof device};
    moe_projection host = {0};
    draw_quantised(c, "weight", row->options, dims2(OUTPUTS, row->inputs), 1, &device, &host);
    const bool has_nan = add_oddities(&host, c->dtype);
    const ref_matrix all = ref_load(ref_decoded_weight(host));
    for (int64_t first = 0, rows = MOST_ROWS; first < row->inputs; first += rows) {
        rows = rows > 7 ? rows - 7 : MOST_ROWS;
        const operand in = input(c, "in", c->dtype, dims2(rows, row->inputs), ROWS);
        const operand out = output(c, "out", c->dtype, dims2(rows, OUTPUTS), ROWS);
        const ref_matrix want = ref_zeros(rows, OUTPUTS);
        fill_with(in.host, 0);
        for (int64_t r = 0; r < rows; r++) {
            const int64_t picked = (first + r) % row->inputs;
            ref_set(&in.host, r * in.host.stride[0] + picked, 1);
            for (int64_t i = 0; i < OUTPUTS; i++)
                ref_put(want, r, i,
                        has_nan && i == NAN_OUTPUT
                            ? NAN
                            : ref_round(c->dtype, all.value[i * row->inputs + picked]));
        }
        const moe_gemm_args args = {
            .size = sizeof args, .projection = &device, .in = in.device, .out = out.device};
        RUN(c, moe_gemm_forward(&c->context, &args));
        expect_exact(c, out, want, 0);
    }
}

const case_table fast_format_cases = CASE_TABLE("fast-formats", experts_run, in_experts);
const case_table fast_value_cases = CASE_TABLE("fast-values", run_values, values);
