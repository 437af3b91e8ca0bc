/* Runs the part of a graph that ggml's scheduler has given to this backend. */
#ifndef MOE_PLUGINS_GGML_COMPUTE_H
#define MOE_PLUGINS_GGML_COMPUTE_H

#include <ggml-backend.h>
#include <moe/moe.h>

typedef struct engine {
    moe_context context; /* its workspace grows as needed */
    moe_buffer held;     /* a plan, or a block's result */
    ggml_backend_t cpu;  /* for what follows a product, where the block is not whole */
} engine;

bool engine_open(engine *e);
void engine_close(engine *e);

/* Whether this processor has libmoe's int8 kernels, without which ggml's are faster. */
bool engine_has_int8(engine *e);

enum ggml_status engine_compute(engine *e, struct ggml_cgraph *graph);

#endif
