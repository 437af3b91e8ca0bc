/* Quantised weights and adapters: random ones in the experts and the layer, and every code. */
#include "cases.h"

#include <string.h>

#define MX .format = MOE_FORMAT_MXFP4
#define FP8 .format = MOE_FORMAT_FP8

/* Shapes are T, H, I, E, k. Most GPUs decode in place up to 32 rows an expert, forward only, and
 * widen for more. Hopper has a tiled kernel for up to 704. */
/* clang-format off */
static const experts_case in_experts[] = {
    {{"mxfp4-gpt-oss", COMMON, SMALL}, {3, 96, 64, 4, 2}, WILD, INFERENCE, {{ROWS, BIAS, MX}, GPT_OSS_ACTIVATION}},
    {{"fp8", COMMON, SMALL}, {3, 144, 80, 4, 2}, WILD, INFERENCE, {{FP8}}},
    {{"mxfp4-widened", COMMON, SMALL}, {90, 32, 32, 3, 2}, WILD, INFERENCE, {{COLUMNS, FP32_BIAS, MX}}},
    {{"fp8-widened", COMMON, SMALL}, {90, 40, 24, 3, 2}, WILD, 0, {{ROWS, BIAS, FP8, .block = {16, 32}}, .two_tensors = true}},
    {{"fp8-one-box", COMMON, SMALL}, {90, 80, 64, 3, 2}, WILD, FORWARD_ONLY, {{FP8}}},
    {{"mxfp4-odd", COMMON, SMALL, ODD}, {9, 64, 32, 3, 2}, WILD, INFERENCE, {{SPREAD, BIAS, MX}, .two_tensors = true}},
    {{"fp8-odd", COMMON, SMALL, ODD}, {9, 45, 35, 3, 2}, WILD, INFERENCE, {{ROWS, BIAS, FP8, .block = {3, 32}}}},
    {{"adapters", ALL, SMALL}, {30, 24, 16, 3, 2}, WILD, INFERENCE, {{ROWS, BIAS, .rank = 8}}},
    {{"adapters-two-tensors", ALL, SMALL, ODD}, {30, 17, 16, 3, 2}, WILD, 0, {{COLUMNS, .fp32_grads = true, .accumulate = true, .rank = 3}, .two_tensors = true}},
    {{"adapters-mxfp4", COMMON, SMALL}, {5, 32, 32, 3, 2}, WILD, EACH_ALONE, {{ROWS, BIAS, MX, .rank = 8}, GPT_OSS_ACTIVATION}},
    {{"adapters-on-up", COMMON, SMALL}, {20, 24, 16, 3, 2}, WILD, 0, {{FP8, .rank = 8}, .two_tensors = true, .bare_gate = true}, .weight_on_input = true},
    {{"no-tokens", COMMON, SMALL}, {0, 32, 32, 3, 2}, UNIFORM, 0, {{MX, .rank = 8}}},

    {{"mxfp4-decode-1", COMMON, NORMAL}, {1, 1440, 224, 6, 4}, UNIFORM, INFERENCE, {{ROWS, BIAS, MX}, GPT_OSS_ACTIVATION}},
    {{"mxfp4-decode-31", COMMON, NORMAL}, {31, 288, 96, 5, 3}, WILD, INFERENCE, {{ROWS, BIAS, MX}, .two_tensors = true}, .int64_ids = true},
    {{"mxfp4-decode-planned", COMMON, NORMAL}, {150, 160, 96, 12, 2}, HOT, FORWARD_ONLY, {{MX}, {.function = MOE_GELU}}},
    {{"mxfp4-deep", COMMON, NORMAL}, {2, 4256, 32, 2, 1}, UNIFORM, FORWARD_ONLY, {{MX}}},
    {{"fp8-decode-1", COMMON, NORMAL}, {1, 1168, 272, 6, 4}, UNIFORM, INFERENCE, {{FP8}}},
    {{"fp8-decode-31", COMMON, NORMAL}, {31, 336, 144, 5, 3}, WILD, INFERENCE, {{COLUMNS, BIAS, FP8, .block = {24, 192}}, .two_tensors = true}},
    {{"fp8-deep", COMMON, NORMAL}, {2, 4240, 32, 2, 1}, UNIFORM, FORWARD_ONLY, {{FP8, .block = {1, 96}}}},
    {{"mxfp4-tiles", COMMON, NORMAL}, {300, 288, 160, 5, 2}, RAGGED, INFERENCE, {{ROWS, BIAS, MX}, GPT_OSS_ACTIVATION}},
    {{"mxfp4-halves", COMMON, NORMAL}, {500, 352, 160, 5, 2}, HOT, INFERENCE, {{COLUMNS, FP32_BIAS, MX}}},
    {{"mxfp4-many-experts", HALVES, NORMAL}, {640, 96, 32, 140, 2}, WILD, FORWARD_ONLY, {{MX}, .two_tensors = true}},
    {{"mxfp4-many-rows", HALVES, NORMAL}, {800, 64, 32, 2, 2}, UNIFORM, 0, {{MX}}},
    {{"adapters-mxfp4-tiles", COMMON, NORMAL}, {300, 288, 160, 4, 2}, RAGGED, 0, {{ROWS, BIAS, MX, .rank = 8}, GPT_OSS_ACTIVATION}},
    {{"fp8-tiles", COMMON, NORMAL}, {300, 328, 136, 5, 2}, RAGGED, INFERENCE, {{FP8}}},
    {{"fp8-boxes", COMMON, NORMAL}, {700, 336, 192, 5, 2}, RAGGED, INFERENCE, {{ROWS, BIAS, FP8}}},
    {{"fp8-boxes-back", HALVES, NORMAL}, {500, 592, 448, 4, 2}, HOT, 0, {{COLUMNS, FP8, .block = {64, 192}}}},
    {{"adapters-fp8-boxes", HALVES, NORMAL}, {300, 336, 320, 3, 2}, RAGGED, 0, {{FP8, .rank = 8}}},
    {{"mxfp4-few-back", HALVES, NORMAL}, {20, 544, 288, 6, 2}, WILD, 0, {{ROWS, BIAS, MX}, GPT_OSS_ACTIVATION}},
    {{"fp8-boxes-two-tensors", COMMON, NORMAL}, {300, 592, 144, 3, 2}, HOT, INFERENCE, {{COLUMNS, FP8, .block = {64, 192}}, .two_tensors = true}},
    {{"fp8-tiles-odd", COMMON, NORMAL, ODD}, {150, 261, 133, 5, 2}, RAGGED, 0, {{FP8}, .two_tensors = true}},
    {{"invariant", COMMON, NORMAL}, {140, 96, 64, 3, 2}, UNIFORM, INVARIANT | FORWARD_ONLY, {{MX, .rank = 8}}},
    {{"adapters-tiles", ALL, NORMAL}, {300, 200, 136, 5, 2}, RAGGED, INFERENCE, {{ROWS, BIAS, .rank = 16}}},
    {{"adapters-fp8-tiles", COMMON, NORMAL}, {300, 136, 144, 5, 2}, RAGGED, 0, {{FP8, .fp32_grads = true, .rank = 16}}, .live = 290},
    {{"adapters-rank-1", COMMON, NORMAL}, {90, 40, 24, 3, 2}, WILD, 0, {{.rank = 1}}},
    {{"adapters-dense", HALVES, NORMAL}, {300, 72, 72, 5, 2}, RAGGED, 0, {{COLUMNS, BIAS, .rank = 8, .dense_adapter = true}, GPT_OSS_ACTIVATION}},
    {{"adapters-dense-fp8", HALVES, NORMAL}, {300, 136, 72, 5, 2}, RAGGED, 0, {{FP8, .rank = 16, .dense_adapter = true}, .two_tensors = true}},
    {{"fp8-arithmetic", HALVES, SMALL, .dense = true}, {70, 144, 64, 3, 2}, WILD, ALLOW_FP8 | FORWARD_ONLY, {{FP8}}},
    {{"fp8-arithmetic-gpt-oss", HALVES, NORMAL, .dense = true}, {400, 592, 272, 5, 2}, RAGGED, ALLOW_FP8 | FORWARD_ONLY, {{COLUMNS, BIAS, FP8}, GPT_OSS_ACTIVATION}, .live = 390},
    {{"fp8-arithmetic-two-tensors", HALVES, NORMAL, .dense = true}, {500, 336, 144, 4, 2}, HOT, ALLOW_FP8 | FORWARD_ONLY, {{ROWS, FP32_BIAS, FP8, .block = {64, 256}}, .two_tensors = true}},
    {{"fp8-arithmetic-invariant", BF16, NORMAL, .dense = true}, {900, 256, 128, 90, 2}, UNIFORM, ALLOW_FP8 | FORWARD_ONLY | INVARIANT, {{FP8}}, .weight_on_input = true},
    {{"fp8-arithmetic/mxfp4", HALVES, NORMAL, .dense = true}, {800, 160, 64, 4, 2}, WILD, ALLOW_FP8 | FORWARD_ONLY, {{MX}}},
    {{"fp8-arithmetic/mxfp4-gpt-oss", HALVES, NORMAL, .dense = true}, {1000, 192, 160, 5, 2}, RAGGED, ALLOW_FP8 | FORWARD_ONLY, {{ROWS, BIAS, MX}, GPT_OSS_ACTIVATION}, .live = 590},
    {{"fp8-arithmetic/mxfp4-two-tensors", HALVES, NORMAL, .dense = true}, {600, 288, 96, 3, 2}, HOT, ALLOW_FP8 | FORWARD_ONLY, {{COLUMNS, FP32_BIAS, MX}, .two_tensors = true}},
    {{"fp8-arithmetic/mxfp4-invariant", BF16, NORMAL, .dense = true}, {140, 256, 128, 30, 2}, UNIFORM, ALLOW_FP8 | FORWARD_ONLY | INVARIANT, {{MX, .as_bytes = true}}, .weight_on_input = true},
    {{"fp8-arithmetic/mxfp4-mixed", BF16, NORMAL, .dense = true}, {400, 160, 128, 2, 2}, UNIFORM, ALLOW_FP8 | FORWARD_ONLY, {{MX}, .down_format = MOE_FORMAT_FP8}},
    {{"mxfp4-decode-rows", HALVES, NORMAL, PACKED}, {48, 352, 96, 5, 2}, HOT, FORWARD_ONLY, {{MX}}},
    {{"fp8-decode-rows", HALVES, NORMAL, PACKED}, {48, 272, 144, 5, 2}, HOT, FORWARD_ONLY, {{FP8, .block = {1, 128}}}},
    {{"fp8-rows", HALVES, NORMAL}, {75, 352, 96, 9, 2}, RAGGED, INFERENCE, {{ROWS, BIAS, FP8, .block = {24, 160}}, .two_tensors = true}},
    {{"fp8-rows-deep", BF16 | F32, NORMAL, .dense = true}, {37, 4256, 32, 2, 1}, HOT, FORWARD_ONLY, {{FP8, .block = {5, 96}}}},
    {{"dense-fp8-decode", COMMON, NORMAL, .dense = true}, {5, 384, 256, 6, 2}, UNIFORM, INFERENCE, {{FP8}}},
    {{"dense-fp8", COMMON, NORMAL, .dense = true}, {900, 256, 128, 4, 1}, UNIFORM, INFERENCE, {{FP8}}},
    {{"dense-fp8-many-rows", HALVES, NORMAL, .dense = true}, {1600, 128, 64, 2, 2}, UNIFORM, 0, {{FP8}}},
    {{"dense-fp8-gpt-oss", HALVES, NORMAL, .dense = true}, {300, 256, 128, 5, 4}, RAGGED, 0, {{ROWS, BIAS, FP8}, GPT_OSS_ACTIVATION}},
    {{"dense-mxfp4", COMMON, NORMAL, .dense = true}, {300, 288, 160, 5, 2}, RAGGED, INFERENCE, {{MX}}},
    {{"dense-rank-2", HALVES, NORMAL, .dense = true}, {300, 72, 72, 5, 2}, RAGGED, 0, {{.rank = 2, .dense_adapter = true}}},
    {{"mxfp4-on-input", BF16, NORMAL}, {90, 64, 96, 3, 2}, WILD, 0, {{ROWS, BIAS, MX, .rank = 8}}, .weight_on_input = true},
    {{"fp8-on-input", HALVES, NORMAL}, {90, 72, 80, 3, 2}, WILD, 0, {{FP8, .block = {16, 32}}}, .weight_on_input = true},
    {{"fp8-on-input-odd", BF16, NORMAL}, {90, 72, 72, 3, 2}, WILD, 0, {{FP8, .block = {16, 32}}}, .weight_on_input = true},

    /* Their widened weights pass 256 MiB, so the experts go in batches. */
    {{"mxfp4-batches", BF16, LARGE, PACKED}, {3500, 2880, 2880, 18, 4}, UNIFORM, SAMPLED, {{ROWS, BIAS, MX}, GPT_OSS_ACTIVATION}},
    {{"fp8-batches", F16, LARGE, PACKED}, {9600, 2048, 768, 96, 8}, WILD, SAMPLED, {{FP8}, .two_tensors = true}, .slot_layout = COLUMNS},
};

static const layer_case in_layer[] = {
    {{"mxfp4", COMMON, SMALL}, {9, 64, 32, 4, 2}, INFERENCE, .mlp = {{ROWS, BIAS, MX}}, .shared_width = 64},
    {{"adapters", ALL, SMALL}, {40, 24, 16, 4, 2}, 0, .mlp = {{.rank = 4}}, .shared_width = 24, .shared_gate = true, .live = 37},
    {{"fp8", COMMON, NORMAL}, {150, 144, 80, 4, 2}, INFERENCE, .mlp = {{FP8, .rank = 8}}, .shared_width = 136},
};
/* clang-format on */

typedef struct code_case {
    case_head head;
    moe_dtype codes;
    int64_t rows;
    bool narrow_out; /* of the input's type, and not fp32 */
} code_case;

static const code_case every_code[] = {
    {{"mxfp4", COMMON, SMALL}, MOE_E2M1, 2, false},
    {{"fp8", COMMON, SMALL}, MOE_E4M3, 2, false},
    {{"mxfp4-widened", COMMON, SMALL}, MOE_E2M1, 40, false},
    {{"fp8-widened", COMMON, SMALL}, MOE_E4M3, 40, false},
    {{"mxfp4-narrow", COMMON, SMALL}, MOE_E2M1, 40, true},
    {{"fp8-narrow", COMMON, SMALL}, MOE_E4M3, 40, true},
};

/* Output i is one code times one scale, and so exact. Under FP8 the code is i. Under MXFP4 the
 * scale is, unless the type cannot hold the product. */
static void run_every_code(check *c, const void *data)
{
    enum { OUTPUTS = 256, INPUTS = 64 };
    const code_case *row = data;
    const bool is_mx = row->codes == MOE_E2M1;
    const unsigned reach = c->dtype == MOE_F16 ? 22 : 124;
    moe_projection device = {.size = sizeof device};
    moe_projection host = {0};
    draw_quantised(c, "weight",
                   (parameter_options){.format = is_mx ? MOE_FORMAT_MXFP4 : MOE_FORMAT_FP8},
                   dims2(OUTPUTS, INPUTS), 1, &device, &host);
    const ref_matrix want = ref_zeros(row->rows, OUTPUTS);
    if (!is_mx)
        fill_with(host.scales, 0.75);
    for (unsigned i = 0; i < OUTPUTS; i++) {
        const unsigned code = is_mx ? i % 16 : i;
        const unsigned highest = c->dtype == MOE_F16 ? 140 : 252;
        const unsigned scale = i == 255 || (i >= 127 - reach && i <= highest) ? i : 127;
        uint8_t *line =
            (uint8_t *)host.weight.memory + host.weight.offset + i * host.weight.stride[0];
        memset(line, 0, INPUTS / (is_mx ? 2 : 1));
        line[i % INPUTS / (is_mx ? 2 : 1)] = (uint8_t)(is_mx ? code << i % 2 * 4 : code);
        if (is_mx)
            *byte_at(host.scales, i, i % INPUTS / 32) = (uint8_t)scale;
        for (int64_t r = 0; r < row->rows; r++)
            ref_put(want, r, i,
                    ref_code_value(row->codes, code) *
                        (is_mx ? ref_code_value(MOE_E8M0, scale) : 0.75));
    }
    const operand in = input(c, "in", c->dtype, dims2(row->rows, INPUTS), ROWS);
    const operand out =
        output(c, "out", row->narrow_out ? c->dtype : MOE_F32, dims2(row->rows, OUTPUTS), ROWS);
    fill_with(in.host, 1);
    const moe_gemm_args args = {
        .size = sizeof args, .projection = &device, .in = in.device, .out = out.device};
    c->may_decline = c->dtype == MOE_F32 && !check_is_cpu(c);
    RUN(c, moe_gemm_forward(&c->context, &args));
    expect_exact(c, out, want, 0);
}

const case_table quantised_experts_cases = CASE_TABLE("quantised", experts_run, in_experts);
const case_table quantised_layer_cases = CASE_TABLE("quant-layer", layer_run, in_layer);
const case_table quantised_code_cases = CASE_TABLE("quant-codes", run_every_code, every_code);
