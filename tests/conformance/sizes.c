/* A workspace for T tokens serves every smaller T, whichever kernels the device picks for each. */
#include "cases.h"

typedef struct sizes_case {
    case_head head;
    int64_t hidden, width, experts, top_k;
    moe_dtype codes;
    int64_t rank; /* of adapters */
    uint32_t flags;
} sizes_case;

static const sizes_case models[] = {
    {{"few-experts", COMMON, SMALL}, 4096, 1024, 8, 2},
    {{"many-experts", COMMON, SMALL}, 2048, 768, 128, 8},
    {{"mxfp4-few-experts", HALVES, SMALL}, 4096, 1024, 8, 2, MOE_E2M1},
    {{"mxfp4-many-experts", HALVES, SMALL}, 2880, 2880, 32, 4, MOE_E2M1},
    {{"fp8-few-experts", HALVES, SMALL}, 256, 128, 5, 2, MOE_E4M3},
    {{"fp8-many-experts", HALVES, SMALL}, 2048, 768, 128, 8, MOE_E4M3},
    {{"adapters", HALVES, SMALL}, 2048, 768, 128, 8, 0, 16},
    {{"adapters-few-experts", HALVES, SMALL}, 1024, 4096, 8, 2, 0, 64},
    {{"adapters-mxfp4", HALVES, SMALL}, 2880, 2880, 32, 4, MOE_E2M1, 16},
    {{"adapters-fp8", HALVES, SMALL}, 2048, 768, 128, 8, MOE_E4M3, 8},
    {{"adapters-fp8-batches", HALVES, SMALL}, 7168, 2048, 256, 8, MOE_E4M3, 16},
    {{"mxfp4-in-fp8", BF16, SMALL}, 2880, 2880, 32, 4, MOE_E2M1, 0, MOE_ALLOW_FP8},
    {{"mxfp4-in-fp8-few-experts", BF16, SMALL}, 4096, 1024, 8, 2, MOE_E2M1, 0, MOE_ALLOW_FP8},
};

static moe_projection shaped(const check *c, const sizes_case *row, int64_t outputs, int64_t inputs)
{
    const moe_dtype dtype = row->codes ? row->codes : c->dtype;
    moe_projection shape = {.size = sizeof shape,
                            .weight = moe_tensor_3d(NULL, dtype, row->experts, outputs, inputs)};
    if (dtype == MOE_E2M1)
        shape.scales = moe_tensor_3d(NULL, MOE_E8M0, row->experts, outputs, inputs / 32);
    if (dtype == MOE_E4M3)
        shape.scales = moe_tensor_3d(NULL, MOE_F32, row->experts, outputs / 128, inputs / 128);
    if (row->rank) {
        shape.lora_a = moe_tensor_3d(NULL, c->dtype, row->experts, row->rank, inputs);
        shape.lora_b = moe_tensor_3d(NULL, c->dtype, row->experts, outputs, row->rank);
    }
    return shape;
}

static moe_projection_grads gradients_of(const moe_projection *of)
{
    return (moe_projection_grads){.size = sizeof(moe_projection_grads),
                                  .d_weight = of->lora_a.dtype ? (moe_tensor){0} : of->weight,
                                  .d_lora_a = of->lora_a,
                                  .d_lora_b = of->lora_b};
}

static int64_t workspace_for(check *c, const sizes_case *row, int64_t tokens, bool backward)
{
    const moe_projection gate_up = shaped(c, row, 2 * row->width, row->hidden);
    const moe_projection down = shaped(c, row, row->hidden, row->width);
    const moe_mlp stack = {.size = sizeof stack, .gate_up = &gate_up, .down = &down};
    const moe_tensor x = moe_tensor_2d(NULL, c->dtype, tokens, row->hidden);
    const moe_experts_args args = {.size = sizeof args,
                                   .experts = &stack,
                                   .x = x,
                                   .ids = moe_tensor_2d(NULL, MOE_I32, tokens, row->top_k),
                                   .weights = moe_tensor_2d(NULL, MOE_F32, tokens, row->top_k),
                                   .y = x};
    const moe_projection_grads d_gate_up = gradients_of(&gate_up), d_down = gradients_of(&down);
    const moe_mlp_grads d_mlp = {.size = sizeof d_mlp, .gate_up = &d_gate_up, .down = &d_down};
    const moe_experts_grads grads = {.size = sizeof grads,
                                     .experts = row->codes && !row->rank ? NULL : &d_mlp,
                                     .d_y = x,
                                     .d_x = x,
                                     .d_weights = args.weights};
    if (backward)
        MEASURE(c, moe_experts_backward(&c->context, &args, &grads));
    else
        MEASURE(c, moe_experts_forward(&c->context, &args));
    return c->sizes.workspace;
}

/* Kernels give way to others at multiples of 16 rows an expert, so both sides of those are tried.
 */
static int64_t next_count(const sizes_case *row, int64_t tokens)
{
    const int64_t unit = 16 * row->experts / row->top_k;
    if (tokens < 600 || (tokens % unit == 0 && tokens <= 64 * unit))
        return tokens + 1;
    return tokens < 64 * unit ? (tokens / unit + 1) * unit : tokens + tokens / 7;
}

static void run_sizes(check *c, const void *data)
{
    c->context.flags = ((const sizes_case *)data)->flags;
    for (int backward = 0; backward <= 1; backward++) {
        int64_t previous = 0;
        for (int64_t tokens = 0; tokens < 60000; tokens = next_count(data, tokens)) {
            const int64_t bytes = workspace_for(c, data, tokens, backward);
            if (bytes < previous)
                check_fail(c, "%s needs less workspace at %lld tokens than at fewer",
                           backward ? "backward" : "forward", (long long)tokens);
            previous = bytes;
            c->comparisons++;
        }
    }
}

const case_table sizes_cases = CASE_TABLE("sizes", run_sizes, models);
