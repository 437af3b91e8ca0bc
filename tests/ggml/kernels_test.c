/* libmoe on the bytes of ggml's quantisers, beside ggml's fp32 graph on what its decoders give. */
#include "tests/ggml/block.h"

#include "plugins/ggml/tensors.h"

#include <stdio.h>
#include <stdlib.h>

enum { HIDDEN = 512, MOST_TOKENS = 70 };

static ggml_backend_t cpu;
static moe_context context = {.size = sizeof context};

static bool agrees(const block_weights *codes, const block_weights *values, int64_t tokens)
{
    static float y[MOST_TOKENS * HIDDEN];
    block_batch ours = block_batch_new(codes, tokens);
    block_batch theirs = block_batch_new(values, tokens);
    ggml_backend_buffer_t nodes = block_allocate(&theirs);
    GGML_ASSERT(ggml_backend_graph_compute(cpu, theirs.graph) == GGML_STATUS_SUCCESS);
    double errors[2];
    for (int rounds = 0; rounds < 2; rounds++) {
        context.flags = rounds ? MOE_ALLOW_INT8 : 0;
        block_run_libmoe(&ours, &context, y);
        errors[rounds] = block_error(&ours, y, theirs.y->data);
    }
    const bool passed = errors[0] < 1e-5 && errors[1] < 0.03;
    printf("%s %s, T %d: error %.1e, and with int8 %.1e\n", passed ? "ok  " : "FAIL",
           ggml_type_name(codes->shape.type), (int)tokens, errors[0], errors[1]);
    ggml_backend_buffer_free(nodes);
    block_batch_free(&theirs);
    block_batch_free(&ours);
    return passed;
}

int main(void)
{
    int failures = 0;
    GGML_ASSERT(moe_device_open("cpu", NULL, &context.device) == MOE_OK);
    cpu = block_open_cpu(1);
    for (enum ggml_type type = 0; type < GGML_TYPE_COUNT; type++) {
        block_shape shape = {HIDDEN, 256, 3, 2, type, 3, GGML_GLU_OP_SWIGLU};
        if (!format_of(type))
            continue;
        block_weights codes = block_weights_new(shape, ggml_backend_cpu_buffer_type());
        shape.is_dequantised = true;
        block_weights values = block_weights_new(shape, ggml_backend_cpu_buffer_type());
        failures += !agrees(&codes, &values, 1) + !agrees(&codes, &values, 9) +
                    !agrees(&codes, &values, MOST_TOKENS);
        block_weights_free(&values);
        block_weights_free(&codes);
    }
    ggml_backend_free(cpu);
    moe_memory_free(context.device, context.workspace.memory);
    moe_device_close(context.device);
    return failures ? EXIT_FAILURE : EXIT_SUCCESS;
}
