/* Times Qwen3-30B-A3B's block of experts in ggml and in libmoe, on the same bytes, and prints a
 * Markdown table. docs/performance.md has the method.
 *
 * usage: compare_ggml THREADS TOKENS,... TYPE...      as in: compare_ggml 8 1,8,64,512 q4_K q8_0 */
#include "tests/ggml/block.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { PLAIN, REPACKED, INT8, EXACT, CONTENDERS };
enum { EVICTED_BYTES = 256 << 20, LEAST_ROUNDS = 3, MOST_ROUNDS = 15, MICROSECONDS = 2000000 };

static ggml_backend_t cpu;
static moe_context context = {.size = sizeof context};

static void empty_caches(void)
{
    static volatile char bytes[EVICTED_BYTES];
    static int is_mapped;
    for (size_t i = 0; i < sizeof bytes; i += 64)
        if (is_mapped)
            (void)bytes[i];
        else
            bytes[i] = 1;
    is_mapped = 1;
}

/* ggml's repacking buffer if it takes this type's product, and else its plain one. */
static ggml_backend_buffer_type_t fastest_place(block_shape shape)
{
    ggml_backend_dev_t device = ggml_backend_get_device(cpu);
    const ggml_backend_dev_get_extra_bufts_t list =
        (ggml_backend_dev_get_extra_bufts_t)ggml_backend_reg_get_proc_address(
            ggml_backend_dev_backend_reg(device), "ggml_backend_dev_get_extra_bufts");
    ggml_backend_buffer_type_t found = ggml_backend_cpu_buffer_type();
    shape.experts = shape.top_k;
    block_weights weights = block_weights_new(shape, found);
    block_batch batch = block_batch_new(&weights, 512);
    for (ggml_backend_buffer_type_t *place = list(device); *place; place++) {
        weights.gate->buffer = ggml_backend_buft_alloc_buffer(*place, 0);
        if (ggml_backend_dev_supports_op(device, ggml_graph_node(batch.graph, 0)))
            found = *place;
        ggml_backend_buffer_free(weights.gate->buffer);
    }
    block_batch_free(&batch);
    block_weights_free(&weights);
    return found;
}

static void time_batch(const block_weights weights[2], int64_t tokens)
{
    block_batch batches[] = {block_batch_new(&weights[PLAIN], tokens),
                             block_batch_new(&weights[REPACKED], tokens)};
    ggml_backend_buffer_t nodes[] = {block_allocate(&batches[0]), block_allocate(&batches[1])};
    float *y[] = {malloc(ggml_nbytes(batches->x)), malloc(ggml_nbytes(batches->x))};
    double best[] = {INFINITY, INFINITY, INFINITY, INFINITY};
    const int64_t end = ggml_time_us() + MICROSECONDS;
    for (int round = 0; round < LEAST_ROUNDS || (round < MOST_ROUNDS && ggml_time_us() < end);
         round++)
        for (int who = 0; who < CONTENDERS; who++) {
            empty_caches();
            context.flags = who == INT8 ? MOE_ALLOW_INT8 : 0;
            const int64_t start = ggml_time_us();
            if (who < INT8)
                ggml_backend_graph_compute(cpu, batches[who].graph);
            else
                block_run_libmoe(&batches[PLAIN], &context, y[who - INT8]);
            best[who] = fmin(best[who], (double)(ggml_time_us() - start) / 1000);
        }
    printf("| %s | %lld | %.2f | %.2f | %.2f | %.2f | %.2f | %.1f%% | %.1f%% |\n",
           ggml_type_name(weights->shape.type), (long long)tokens, best[PLAIN], best[REPACKED],
           best[INT8], best[EXACT], best[INT8] / fmin(best[PLAIN], best[REPACKED]),
           100 * block_error(batches, batches->y->data, y[1]),
           100 * block_error(batches, y[0], y[1]));
    fflush(stdout);
    for (int i = 0; i < 2; i++) {
        free(y[i]);
        ggml_backend_buffer_free(nodes[i]);
        block_batch_free(&batches[i]);
    }
}

static enum ggml_type find_type(const char *name)
{
    for (enum ggml_type type = 0; type < GGML_TYPE_COUNT; type++)
        if (ggml_type_name(type) && strcmp(ggml_type_name(type), name) == 0)
            return type;
    fprintf(stderr, "ggml has no type %s\n", name);
    exit(EXIT_FAILURE);
}

int main(int count, char **arguments)
{
    context.threads = count > 3 ? (int32_t)strtol(arguments[1], NULL, 10) : 0;
    if (context.threads < 1) {
        fprintf(stderr, "usage: %s THREADS TOKENS,... TYPE...\n", arguments[0]);
        return EXIT_FAILURE;
    }
    if (moe_device_open("cpu", NULL, &context.device) != MOE_OK)
        GGML_ABORT("%s", moe_error_get());
    cpu = block_open_cpu(context.threads);
    printf("ggml %s, %d threads, milliseconds\n\n"
           "| Type | T | ggml | ggml, repacked | libmoe, int8 | libmoe | int8 ÷ best ggml | "
           "ggml's error | int8's error |\n|---|---|---|---|---|---|---|---|---|\n",
           ggml_version(), context.threads);
    for (int i = 3; i < count; i++) {
        const block_shape shape = {
            2048, 768, 128, 8, find_type(arguments[i]), 1, GGML_GLU_OP_SWIGLU};
        block_weights weights[] = {block_weights_new(shape, ggml_backend_cpu_buffer_type()),
                                   block_weights_new(shape, fastest_place(shape))};
        char *next = arguments[2];
        for (int64_t tokens; (tokens = strtol(next, &next, 10)) > 0; next += *next == ',')
            time_batch(weights, tokens);
        block_weights_free(&weights[0]);
        block_weights_free(&weights[1]);
    }
    return EXIT_SUCCESS;
}
