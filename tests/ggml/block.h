/* A block of experts with random weights, which ggml's quantisers make. It runs as the graph
 * that llama.cpp builds, or as one call of libmoe on the same bytes. */
#ifndef MOE_TESTS_GGML_BLOCK_H
#define MOE_TESTS_GGML_BLOCK_H

#include <ggml-backend.h>
#include <moe/moe.h>

typedef struct block_shape {
    int64_t hidden, width, experts, top_k;
    enum ggml_type type;
    int64_t distinct; /* later experts are copies of these, as quantising is slow */
    enum ggml_glu_op glu;
    bool is_merged; /* gate and up are the halves of one weight */
    bool has_biases;
    bool is_dequantised; /* the weights are fp32, and hold what ggml decodes from `type` */
} block_shape;

typedef struct block_weights {
    block_shape shape;
    struct ggml_context *context;
    ggml_backend_buffer_t buffer;
    struct ggml_tensor *gate, *up, *down;
    struct ggml_tensor *gate_bias, *up_bias, *down_bias;
} block_weights;

typedef struct block_batch {
    const block_weights *weights;
    struct ggml_context *context;
    ggml_backend_buffer_t buffer;
    struct ggml_tensor *x, *ids, *routing, *y;
    struct ggml_tensor *activated; /* the input of `down` */
    struct ggml_cgraph *graph;
} block_batch;

ggml_backend_t block_open_cpu(int threads);

/* Both draw the same numbers for the same shape. */
block_weights block_weights_new(block_shape shape, ggml_backend_buffer_type_t place);
block_batch block_batch_new(const block_weights *weights, int64_t tokens);
void block_weights_free(block_weights *weights);
void block_batch_free(block_batch *batch);

/* Gives each node of the graph memory of its own, so that one backend can run it. */
ggml_backend_buffer_t block_allocate(block_batch *batch);

/* For SwiGLU on three weights. Writes [tokens,hidden] to y. The context's workspace grows as
 * needed. */
void block_run_libmoe(const block_batch *batch, moe_context *context, float *y);

/* The largest error of a token, as a share of its norm. */
double block_error(const block_batch *batch, const float *got, const float *want);

#endif
