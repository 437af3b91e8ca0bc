/* The MoE layers of published models, and three benchmark shapes (gpt-oss-test, fine-7b, and one of
 * eight ranks' share of DeepSeek-V3). Shapes are T, H, I, E, k, where T is a training batch. */
#include "bench.h"

#define UNGATED(f) .mlp.activation = {.function = (f), .gating = MOE_GATE_NONE}

/* clang-format off */
const layer_case models[] = {
    {{"gpt-oss-test"}, {4096, 2880, 2880, 8, 2}, GPT_OSS_LAYER},
    {{"gpt-oss-20b"}, {8192, 2880, 2880, 32, 4}, GPT_OSS_LAYER},
    {{"gpt-oss-120b"}, {8192, 2880, 2880, 128, 4}, GPT_OSS_LAYER},
    {{"qwen3-30b"}, {8192, 2048, 768, 128, 8}},
    {{"qwen3.5-35b"}, {8192, 2048, 512, 256, 8}, .shared_width = 512, .shared_gate = true},
    {{"qwen3-next"}, {8192, 2048, 512, 512, 10}, .shared_width = 512, .shared_gate = true},
    {{"qwen2-moe"}, {8192, 2048, 1408, 60, 4}, .routing = {AS_SCORED}, .shared_width = 5632, .shared_gate = true},
    {{"olmoe"}, {16384, 2048, 1024, 64, 8}, .routing = {AS_SCORED}},
    {{"mixtral"}, {8192, 4096, 14336, 8, 2}},
    {{"granite"}, {8192, 1024, 512, 32, 8}},
    {{"fine-7b"}, {24576, 1536, 256, 128, 8}},
    {{"deepseek-v2"}, {8192, 5120, 1536, 160, 6}, .shared_width = 3072,
     .routing = {AS_SCORED, .groups = 8, .keep_groups = 3, .group_score = MOE_GROUP_MAX, .scale = 16}},
    {{"deepseek-v3"}, {8192, 7168, 2048, 256, 8}, .shared_width = 2048, .selection_bias = true,
     .routing = {SIGMOID, .groups = 8, .keep_groups = 4, .scale = 2.5}},
    {{"deepseek-v3-ep8"}, {8192, 7168, 2048, 32, 8}, .selection_bias = true, .routing = {SIGMOID, .scale = 2.5}},
    {{"deepseek-v4"}, {8192, 4096, 2048, 256, 6}, .shared_width = 2048, .selection_bias = true,
     .routing = {.score = MOE_SCORE_SQRT_SOFTPLUS, .scale = 1.5}, .mlp.activation.limit = 10},
    {{"kimi-k2"}, {8192, 7168, 2048, 384, 8}, .shared_width = 2048, .selection_bias = true, .routing = {SIGMOID, .scale = 2.827}},
    {{"glm-4.5"}, {8192, 5120, 1536, 160, 8}, .shared_width = 1536, .selection_bias = true, .routing = {SIGMOID, .scale = 2.5}},
    {{"nemotron-h"}, {8192, 2688, 1856, 128, 6}, .shared_width = 3712, .selection_bias = true,
     .routing = {SIGMOID, .scale = 2.5}, UNGATED(MOE_RELU_SQUARED)},
    {{"llama-4"}, {8192, 5120, 8192, 16, 1}, .shared_width = 8192, .weight_on_input = true,
     .routing = {SIGMOID, AS_SCORED}, .mlp.parameters.layout = COLUMNS},
    {{"gemma-4"}, {8192, 2816, 704, 128, 8}, .mlp.activation.function = MOE_GELU_TANH},
    {{"switch"}, {8192, 768, 3072, 8, 1}, .routing = {AS_SCORED}, UNGATED(MOE_RELU)},
    {{NULL}},
};
/* clang-format on */
