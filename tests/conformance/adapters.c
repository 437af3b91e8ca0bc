/* Adapters with enough rows that a GPU adds their terms inside the main GEMMs, and with widths at
 * which their own products have narrow kernels. quantised.c has the smaller cases. */
#include "cases.h"

#define FORMAT(name) .format = MOE_FORMAT_##name
#define RANK(r) .rank = (r), .dense_adapter = true

/* Shapes are T, H, I, E, k. */
/* clang-format off */
static const experts_case rows[] = {
    {{"rank-16", HALVES, NORMAL, PACKED}, {200, 264, 136, 3, 2}, RAGGED, INFERENCE, {{ROWS, BIAS, RANK(16)}}},
    {{"rank-8-exact", BF16, NORMAL}, {150, 328, 256, 2, 2}, UNIFORM, EACH_ALONE, {{.rank = 8}}, .live = 141},
    {{"rank-40-transposed", BF16, NORMAL}, {200, 256, 72, 3, 2}, HOT, 0, {{COLUMNS, BIAS, RANK(40), .fp32_grads = true, .accumulate = true}, GPT_OSS_ACTIVATION}},
    {{"rank-72", F16, NORMAL}, {140, 136, 72, 2, 2}, UNIFORM, 0, {{RANK(72)}}},
    {{"rank-12", BF16, NORMAL}, {140, 264, 72, 2, 2}, UNIFORM, 0, {{RANK(12)}}},
    {{"invariant", BF16, NORMAL}, {140, 264, 72, 2, 2}, UNIFORM, INVARIANT | FORWARD_ONLY, {{RANK(16)}}},
    {{"on-input", BF16, NORMAL}, {140, 264, 72, 2, 2}, UNIFORM, 0, {{RANK(16)}}, .weight_on_input = true},
    {{"mxfp4", HALVES, NORMAL, PACKED}, {200, 288, 160, 3, 2}, RAGGED, INFERENCE, {{ROWS, BIAS, FORMAT(MXFP4), RANK(16)}, GPT_OSS_ACTIVATION}},
    {{"fp8-rank-40", BF16, NORMAL, PACKED, .dense = true}, {200, 272, 192, 3, 2}, HOT, 0, {{FORMAT(FP8), RANK(40)}}},
    {{"nvfp4-rank-64", BF16, NORMAL, PACKED, .dense = true}, {140, 288, 96, 2, 2}, UNIFORM, 0, {{FORMAT(NVFP4), RANK(64)}}},
    {{"uint4-rank-8", BF16, NORMAL, PACKED, .dense = true}, {140, 288, 96, 2, 2}, UNIFORM, 0, {{FORMAT(UINT4), RANK(8)}}},
    {{"shifted", BF16, NORMAL, SHIFTED}, {140, 72, 40, 2, 2}, UNIFORM, 0, {{ROWS, BIAS, RANK(16)}}},
    {{"shifted-mxfp4", BF16, NORMAL, SHIFTED}, {140, 96, 64, 2, 2}, UNIFORM, 0, {{FORMAT(MXFP4), RANK(8)}}},
    {{"q8_0", BF16, NORMAL, PACKED, .dense = true}, {140, 288, 96, 2, 2}, UNIFORM, 0, {{FORMAT(Q8_0), RANK(16)}}},
};
/* clang-format on */

const case_table adapter_cases = CASE_TABLE("adapters", experts_run, rows);
