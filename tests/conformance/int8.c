/* MOE_ALLOW_INT8: each format's GEMM beside the oracle on the same rounded input, and whole experts
 * beside the oracle on the input as it is. */
#include "cases.h"

#include <math.h>
#include <string.h>

#define FORMAT(name) .format = MOE_FORMAT_##name

typedef struct int8_case {
    case_head head;
    int64_t inputs;
    parameter_options options;
    int64_t rows;
} int8_case;

/* The second row fills every code with the byte whose products are largest, or with -128. Both have
 * rows enough for AMX, and the first for three of its tiles with a row to spare. */
/* clang-format off */
#define IN_GEMM(name, inputs, byte, ...) \
    {{name, COMMON, SMALL, ODD, .dense = true}, inputs, {__VA_ARGS__}, 35}, \
    {{name "-extreme", F32, SMALL, PACKED, .dense = true}, inputs, {__VA_ARGS__, .every_byte = (byte)}, 32}

static const int8_case in_gemm[] = {
    IN_GEMM("mxfp4", 672, 0x77, FORMAT(MXFP4)),
    IN_GEMM("mxfp4-short", 96, 0xff, FORMAT(MXFP4), .layout = SPREAD),
    IN_GEMM("nvfp4", 352, 0x77, FORMAT(NVFP4)),
    IN_GEMM("uint4", 1184, 0xff, FORMAT(UINT4)),
    IN_GEMM("uint4-zeros", 608, 0xff, FORMAT(UINT4), .block = {1, 32}, .zero_points = true),
    IN_GEMM("uint8", 160, 0xff, FORMAT(UINT8)),
    IN_GEMM("uint8-zeros", 224, 0xff, FORMAT(UINT8), .block = {2, 64}, .zero_points = true, .layout = COLUMNS),
    IN_GEMM("int8", 672, 0x80, FORMAT(INT8)),
    IN_GEMM("int8-zeros", 96, 0x7f, FORMAT(INT8), .block = {3, 32}, .zero_points = true),
    IN_GEMM("q4_0", 96, 0xff, FORMAT(Q4_0)),
    IN_GEMM("q4_1", 96, 0xff, FORMAT(Q4_1)),
    IN_GEMM("q5_0", 96, 0xff, FORMAT(Q5_0)),
    IN_GEMM("q5_1", 96, 0xff, FORMAT(Q5_1)),
    IN_GEMM("q8_0", 96, 0x80, FORMAT(Q8_0)),
    IN_GEMM("q2_k", 512, 0xff, FORMAT(Q2_K)),
    IN_GEMM("q3_k", 512, 0xff, FORMAT(Q3_K)),
    IN_GEMM("q4_k", 512, 0xff, FORMAT(Q4_K)),
    IN_GEMM("q5_k", 1280, 0xff, FORMAT(Q5_K)),
    IN_GEMM("q6_k", 512, 0xff, FORMAT(Q6_K)),
    IN_GEMM("iq4_nl", 96, 0xf0, FORMAT(IQ4_NL)),
    IN_GEMM("iq4_xs", 512, 0xf0, FORMAT(IQ4_XS)),
    IN_GEMM("gguf_mxfp4", 96, 0x77, FORMAT(GGUF_MXFP4)),
    {{"few-rows", COMMON, SMALL, .dense = true}, 256, {FORMAT(Q6_K)}, 3},
    {{"long-groups", BF16, SMALL, .dense = true}, 1376, {FORMAT(UINT4), .block = {1, 96}, .zero_points = true}, 13},
    {{"bands", BF16, NORMAL, .dense = true}, 64, {FORMAT(Q4_0), .bias = BIAS}, 300},
    {{"deepest", F32, NORMAL, .dense = true}, 65536, {FORMAT(NVFP4)}, 17},
    {{"deepest-tiles", F32, NORMAL, .dense = true}, 65536, {FORMAT(Q4_0)}, 16},
};

/* Shapes are T, H, I, E, k. The last three cannot use it for one GEMM or for both. */
static const experts_case in_experts[] = {
    {{"one-token", COMMON, SMALL, .dense = true}, {1, 256, 96, 6, 4}, UNIFORM, ALLOW_INT8 | FORWARD_ONLY, {{FORMAT(Q4_K)}, .two_tensors = true, .down_format = MOE_FORMAT_Q5_0}},
    {{"gpt-oss", COMMON, SMALL, .dense = true}, {9, 96, 160, 4, 2}, WILD, ALLOW_INT8 | FORWARD_ONLY, {{ROWS, BIAS, FORMAT(MXFP4)}, GPT_OSS_ACTIVATION}},
    {{"tall", BF16 | F32, NORMAL, .dense = true}, {400, 160, 352, 5, 2}, RAGGED, ALLOW_INT8 | FORWARD_ONLY | INVARIANT, {{FORMAT(UINT4), .rank = 8}}, .live = 390},
    {{"mixed", BF16 | F32, NORMAL, .dense = true}, {40, 256, 256, 3, 2}, HOT, ALLOW_INT8 | FORWARD_ONLY, {{FORMAT(Q6_K)}, .two_tensors = true, .up_format = MOE_FORMAT_INT8}, .weight_on_input = true},
    {{"two-orders", BF16, SMALL, .dense = true}, {5, 96, 96, 3, 2}, WILD, ALLOW_INT8 | FORWARD_ONLY, {{FORMAT(Q4_0)}, .two_tensors = true, .up_format = MOE_FORMAT_NVFP4}},
    {{"part-runs", BF16, SMALL, .dense = true}, {5, 80, 48, 3, 2}, WILD, ALLOW_INT8 | FORWARD_ONLY, {{FORMAT(NVFP4)}}},
    {{"fp8", BF16, SMALL, .dense = true}, {5, 96, 64, 3, 2}, WILD, ALLOW_INT8 | FORWARD_ONLY, {{FORMAT(FP8)}}},
};
/* clang-format on */

/* The rule of docs/cpu.md. */
static ref_matrix rounded_to_int8(moe_tensor host)
{
    enum { RUN = 32 };
    const ref_matrix in = ref_load(host);
    const ref_matrix rounded = ref_zeros(in.rows, in.columns);
    for (int64_t first = 0; first < in.rows * in.columns; first += RUN) {
        float largest = 0x1p-100F;
        for (int64_t i = first; i < first + RUN; i++)
            if (fabs(in.value[i]) > largest)
                largest = (float)fabs(in.value[i]);
        for (int64_t i = first; i < first + RUN; i++)
            ref_put(rounded, i / in.columns, i % in.columns,
                    (double)rintf((float)in.value[i] * (127 / largest)) * largest / 127);
    }
    return rounded;
}

static void note_kernel(void *used, const char *step, const char *kernel)
{
    (void)step;
    *(bool *)used |= strstr(kernel, "int8") != NULL;
}

static bool has_avx2(check *c)
{
    moe_device_info info = {.size = sizeof info};
    check_status(c, "moe_device_describe", moe_device_describe(c->device, &info));
    return strstr(info.tiers, "avx2") != NULL;
}

static operand multiply(check *c, const projection *p, moe_tensor in)
{
    const operand out = output(c, "out", MOE_F32, dims2(in.shape[0], p->plain.shape[0]), ROWS);
    const moe_gemm_args args = {
        .size = sizeof args, .projection = &p->call, .in = in, .out = out.device};
    RUN(c, moe_gemm_forward(&c->context, &args));
    return out;
}

static void expect_nan_in_last_row_alone(check *c, const projection *p, const operand *in,
                                         operand want)
{
    const int64_t last = in->host.shape[0] - 1;
    const operand bad = input_of(c, "in", c->dtype, dims2(last + 1, in->host.shape[1]), ROWS,
                                 ref_load(in->host).value);
    ref_set(&bad.host, last * bad.host.stride[0] + 37, c->dtype == MOE_F16 ? INFINITY : NAN);
    const ref_matrix values = ref_load(want.host);
    for (int64_t i = 0; i < values.columns; i++)
        ref_put(values, last, i, NAN);
    expect_exact(c, multiply(c, p, bad.device), values, 0);
}

static void run_gemm(check *c, const void *data)
{
    enum { OUTPUTS = 37 };
    const int8_case *row = data;
    const int64_t rows = row->rows;
    bool used = false;
    c->skipped = !check_is_cpu(c);
    if (c->skipped)
        check_stop(c);
    const projection p =
        projection_new(c, "weight", row->options, dims2(OUTPUTS, row->inputs), 1, 0);
    const operand in = random_input(c, "in", c->dtype, dims2(rows, row->inputs), ROWS, 2);
    fill_with(ref_select(in.host, 1), -1.5); /* every code is -127 */
    fill_with(ref_select(in.host, 2), 0);
    c->context.flags = MOE_ALLOW_INT8;
    c->context.trace = note_kernel;
    c->context.trace_user = &used;
    const operand out = multiply(c, &p, in.device);
    if (!used && !c->is_unfused && has_avx2(c))
        check_fail(c, "no int8 kernel ran");

    const ref_projection view = projection_view(&p);
    expect_within(c, out.name, out.host,
                  ref_project(&view, 0, used ? rounded_to_int8(in.host) : ref_load(in.host)),
                  BY_ROW, used ? accuracy_bound(MOE_F32) : product_bound(c, row->options));
    if (!used)
        return;
    c->stage = "fewer rows";
    for (int64_t few = 1; few <= 3; few += 2)
        expect_same_bits(c, "out", multiply(c, &p, first_rows(in.device, few)).host,
                         first_rows(out.host, few));
    c->stage = "an input that is not finite";
    expect_nan_in_last_row_alone(c, &p, &in, out);
}

const case_table int8_gemm_cases = CASE_TABLE("int8-gemm", run_gemm, in_gemm);
const case_table int8_experts_cases = CASE_TABLE("int8-experts", experts_run, in_experts);
