/* Each format through the generic kernels, and layers that mix formats. quantised.c and
 * fast_formats.c have the cases of the formats with fast kernels. */
#include "cases.h"

#define FORMAT(name) .format = MOE_FORMAT_##name

/* Shapes are T, H, I, E, k, with widths in units of `n`, which is whole blocks. Few rows read the
 * codes where they lie, more are dequantised or packed, and a weight on the input takes shares of
 * columns. */
/* clang-format off */
#define IN_EXPERTS(name, n, ...) \
    {{name "-few", BF16, (n) < 256 ? SMALL : NORMAL, ODD, .dense = true}, {3, 3 * (n), n, 3, 2}, WILD, INFERENCE, {{SPREAD, BIAS, __VA_ARGS__}}}, \
    {{name "-many", F16 | F32, NORMAL, .dense = true}, {60, n, 2 * (n), 3, 2}, HOT, 0, {{COLUMNS, __VA_ARGS__}, .two_tensors = true}}, \
    {{name "-on-input", BF16, NORMAL, PACKED, .dense = true}, {20, 2 * (n), 2 * (n), 2, 1}, UNIFORM, 0, {{__VA_ARGS__, .rank = 8}}, .weight_on_input = true}

static const experts_case in_experts[] = {
    IN_EXPERTS("mxfp4-bytes", 32, FORMAT(MXFP4), .as_bytes = true),
    IN_EXPERTS("nvfp4", 16, FORMAT(NVFP4)),
    IN_EXPERTS("nvfp4-wide", 176, FORMAT(NVFP4), .as_bytes = true),
    IN_EXPERTS("mxfp8", 40, FORMAT(FP8), .scales = MOE_E8M0, .block = {1, 32}),
    IN_EXPERTS("fp8-channels", 45, FORMAT(FP8), .scales = MOE_BF16, .block = {1, 4096}),
    IN_EXPERTS("uint4", 80, FORMAT(UINT4)),
    IN_EXPERTS("uint4-zeros", 48, FORMAT(UINT4), .block = {1, 32}, .zero_points = true),
    IN_EXPERTS("uint8-zeros", 51, FORMAT(UINT8), .block = {2, 64}, .zero_points = true),
    IN_EXPERTS("int8", 72, FORMAT(INT8)),
    IN_EXPERTS("q5_1", 32, FORMAT(Q5_1)),
    IN_EXPERTS("q4_k", 256, FORMAT(Q4_K)),
    IN_EXPERTS("q6_k", 256, FORMAT(Q6_K)),
    IN_EXPERTS("gguf_mxfp4", 32, FORMAT(GGUF_MXFP4)),

    {{"mixed-mxfp4-fp8", COMMON, SMALL}, {3, 160, 32, 3, 2}, WILD, INFERENCE, {{FORMAT(MXFP4)}, .two_tensors = true, .up_format = MOE_FORMAT_FP8}},
    {{"mixed-blocks", COMMON, NORMAL}, {60, 416, 32, 3, 2}, WILD, 0, {{FORMAT(FP8), .block = {3, 96}}, .two_tensors = true, .up_format = MOE_FORMAT_FP8, .down_format = MOE_FORMAT_MXFP4}, .weight_on_input = true},
    {{"mixed-nvfp4-mxfp4", COMMON, SMALL, .dense = true}, {3, 160, 32, 3, 2}, WILD, 0, {{FORMAT(MXFP4)}, .two_tensors = true, .up_format = MOE_FORMAT_NVFP4}, .weight_on_input = true},
    {{"mixed-gguf", COMMON, NORMAL, .dense = true}, {5, 768, 96, 3, 2}, WILD, INFERENCE, {{FORMAT(Q4_K)}, .two_tensors = true, .up_format = MOE_FORMAT_UINT4, .down_format = MOE_FORMAT_Q8_0}},
};

typedef struct value_case {
    case_head head;
    int64_t inputs;
    parameter_options options;
} value_case;

#define VALUES_OF(name, inputs, ...) {{name, COMMON, SMALL, .dense = true}, inputs, {__VA_ARGS__}}

static const value_case values[] = {
    VALUES_OF("mxfp4", 96, FORMAT(MXFP4)),
    VALUES_OF("fp8", 77, FORMAT(FP8), .block = {5, 32}),
    VALUES_OF("nvfp4", 112, FORMAT(NVFP4)),
    VALUES_OF("mxfp8", 77, FORMAT(FP8), .scales = MOE_E8M0, .block = {1, 32}),
    VALUES_OF("fp8-channels", 77, FORMAT(FP8), .scales = MOE_BF16, .block = {1, 96}),
    VALUES_OF("uint4", 144, FORMAT(UINT4)),
    VALUES_OF("uint4-zeros", 112, FORMAT(UINT4), .block = {1, 32}, .zero_points = true),
    VALUES_OF("uint8", 131, FORMAT(UINT8)),
    VALUES_OF("uint8-zeros", 77, FORMAT(UINT8), .block = {1, 32}, .zero_points = true),
    VALUES_OF("int8", 131, FORMAT(INT8)),
    VALUES_OF("int8-zeros", 77, FORMAT(INT8), .block = {3, 32}, .zero_points = true),
    VALUES_OF("q4_0", 96, FORMAT(Q4_0)),
    VALUES_OF("q4_1", 96, FORMAT(Q4_1)),
    VALUES_OF("q5_0", 96, FORMAT(Q5_0)),
    VALUES_OF("q5_1", 96, FORMAT(Q5_1)),
    VALUES_OF("q8_0", 96, FORMAT(Q8_0)),
    VALUES_OF("q2_k", 512, FORMAT(Q2_K)),
    VALUES_OF("q3_k", 512, FORMAT(Q3_K)),
    VALUES_OF("q4_k", 512, FORMAT(Q4_K)),
    VALUES_OF("q5_k", 512, FORMAT(Q5_K)),
    VALUES_OF("q6_k", 512, FORMAT(Q6_K)),
    VALUES_OF("iq4_nl", 96, FORMAT(IQ4_NL)),
    VALUES_OF("iq4_xs", 512, FORMAT(IQ4_XS)),
    VALUES_OF("gguf_mxfp4", 96, FORMAT(GGUF_MXFP4)),
};
/* clang-format on */

/* The input is the identity, so each output is one value of the weight, rounded once. */
static void run_values(check *c, const void *data)
{
    enum { OUTPUTS = 16 };
    const value_case *row = data;
    const projection p =
        projection_new(c, "weight", row->options, dims2(OUTPUTS, row->inputs), 1, 0);
    const operand in = input(c, "in", c->dtype, dims2(row->inputs, row->inputs), ROWS);
    const operand out = output(c, "out", c->dtype, dims2(row->inputs, OUTPUTS), ROWS);
    const ref_matrix want = ref_load(moe_tensor_transpose(p.plain));
    fill_with(in.host, 0);
    for (int64_t i = 0; i < row->inputs; i++)
        ref_set(&in.host, i * (in.host.stride[0] + 1), 1);
    for (int64_t i = 0; i < row->inputs * OUTPUTS; i++)
        want.value[i] = ref_round(c->dtype, want.value[i]);
    const moe_gemm_args args = {
        .size = sizeof args, .projection = &p.call, .in = in.device, .out = out.device};
    RUN(c, moe_gemm_forward(&c->context, &args));
    expect_exact(c, out, want, 0);
}

const case_table format_cases = CASE_TABLE("formats", experts_run, in_experts);
const case_table format_value_cases = CASE_TABLE("format-values", run_values, values);
