/* The ggml backend, loaded as llama.cpp loads it, beside ggml's CPU on the same graphs.
 *
 * usage: backend_test libggml-moe.so */
#include "tests/ggml/block.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

typedef enum outcome { WHOLE, BY_NODE, DECLINED } outcome;

typedef struct block_case {
    const char *name;
    outcome expected;
    block_shape shape;
    bool is_tapped; /* another node reads the activation */
} block_case;

/* fp32 weights are not rounded by either, so those cases are held far tighter. */
/* clang-format off */
static const block_case cases[] = {
    {"qwen3", WHOLE, {256, 256, 12, 8, GGML_TYPE_Q4_K, 12, GGML_GLU_OP_SWIGLU}},
    {"merged", WHOLE, {64, 96, 5, 3, GGML_TYPE_Q8_0, 5, GGML_GLU_OP_SWIGLU, .is_merged = true}},
    {"gpt-oss", WHOLE, {96, 96, 5, 4, GGML_TYPE_MXFP4, 5, GGML_GLU_OP_SWIGLU_OAI, .has_biases = true}},
    {"gpt-oss-fp32", WHOLE, {40, 24, 5, 4, GGML_TYPE_F32, 5, GGML_GLU_OP_SWIGLU_OAI, .has_biases = true}},
    {"merged-biases", WHOLE, {40, 24, 5, 2, GGML_TYPE_F32, 5, GGML_GLU_OP_REGLU, true, true}},
    {"geglu", WHOLE, {64, 32, 5, 2, GGML_TYPE_BF16, 5, GGML_GLU_OP_GEGLU}},
    {"one-choice", BY_NODE, {64, 32, 5, 1, GGML_TYPE_F16, 5, GGML_GLU_OP_SWIGLU}},
    {"tapped", BY_NODE, {40, 24, 5, 3, GGML_TYPE_F32, 5, GGML_GLU_OP_SWIGLU, .has_biases = true}, true},
    {"other-function", BY_NODE, {64, 32, 5, 2, GGML_TYPE_Q4_0, 5, GGML_GLU_OP_GEGLU_QUICK}},
    {"other-type", DECLINED, {256, 256, 3, 2, GGML_TYPE_TQ2_0, 3, GGML_GLU_OP_SWIGLU}},
};
/* clang-format on */

static ggml_backend_t backends[2]; /* ours, and the CPU */

/* The scheduler lets results share memory, as in llama.cpp. If the activation has memory of its
 * own, it shows whether the block ran whole: nothing then writes it. */
static outcome run_scheduled(block_batch *batch, bool is_tapped, bool is_watched)
{
    ggml_backend_sched_t scheduler =
        ggml_backend_sched_new(backends, NULL, 2, GGML_DEFAULT_GRAPH_SIZE, false, true);
    ggml_backend_buffer_t own =
        ggml_backend_alloc_buffer(backends[0], ggml_nbytes(batch->activated));
    if (is_tapped)
        ggml_build_forward_expand(batch->graph, ggml_sqr(batch->context, batch->activated));
    float *watched = ggml_backend_buffer_get_base(own);
    *watched = NAN;
    if (is_watched)
        ggml_backend_tensor_alloc(own, batch->activated, watched);
    GGML_ASSERT(ggml_backend_sched_graph_compute(scheduler, batch->graph) == GGML_STATUS_SUCCESS);
    const bool is_ours = ggml_backend_sched_get_tensor_backend(
                             scheduler, ggml_graph_node(batch->graph, 0)) == backends[0];
    const outcome result = !is_ours ? DECLINED : isnan(*watched) ? WHOLE : BY_NODE;
    ggml_backend_tensor_get(batch->y, batch->x->data, 0, ggml_nbytes(batch->x));
    ggml_backend_buffer_free(own);
    ggml_backend_sched_free(scheduler);
    return result;
}

static bool passes(const block_case *row, const block_weights *weights, int64_t tokens)
{
    block_batch theirs = block_batch_new(weights, tokens);
    ggml_backend_buffer_t nodes = block_allocate(&theirs);
    GGML_ASSERT(ggml_backend_graph_compute(backends[1], theirs.graph) == GGML_STATUS_SUCCESS);
    bool passed = true;
    for (int is_watched = 0; is_watched < 2; is_watched++) {
        block_batch ours = block_batch_new(weights, tokens);
        const outcome got = run_scheduled(&ours, row->is_tapped, is_watched); /* y replaces x */
        const double error = block_error(&ours, ours.x->data, theirs.y->data);
        const bool is_right = error < (row->shape.type == GGML_TYPE_F32 ? 1e-5 : 0.04) &&
                              (!is_watched || got == row->expected);
        printf("%s %s, T %d: error %.1e\n", is_right ? "ok  " : "FAIL", row->name, (int)tokens,
               error);
        passed = passed && is_right;
        block_batch_free(&ours);
    }
    ggml_backend_buffer_free(nodes);
    block_batch_free(&theirs);
    return passed;
}

int main(int count, char **arguments)
{
    int failures = 0;
    GGML_ASSERT(count == 2 && ggml_backend_load(arguments[1]));
    backends[0] = ggml_backend_init_by_name("libmoe", NULL);
    backends[1] = block_open_cpu(2);
    for (const block_case *row = cases; row < cases + sizeof cases / sizeof *cases; row++) {
        block_weights weights =
            block_weights_new(row->shape, ggml_backend_get_default_buffer_type(backends[0]));
        failures += !passes(row, &weights, 1) + !passes(row, &weights, 150);
        block_weights_free(&weights);
    }
    ggml_backend_free(backends[0]);
    ggml_backend_free(backends[1]);
    return failures ? EXIT_FAILURE : EXIT_SUCCESS;
}
