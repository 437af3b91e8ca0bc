/* Finds llama.cpp's block of experts in a ggml graph:
 *
 *     y = the sum over k of routing * down(glu(gate(x), up(x)))
 *
 * Each product is a MUL_MAT_ID, perhaps followed by an ADD_ID of its bias. Gate and up may be the
 * halves of one product. The sum is a chain of ADDs over views. */
#ifndef MOE_PLUGINS_GGML_BLOCK_H
#define MOE_PLUGINS_GGML_BLOCK_H

#include "plugins/ggml/tensors.h"

typedef struct expert_block {
    moe_projection gate_up, up, down; /* `up` has no weight if gate_up holds both */
    moe_activation activation;
    const struct ggml_tensor *x, *ids, *routing;
    const struct ggml_tensor *y;
} expert_block;

/* Whether libmoe runs this node alone: a MUL_MAT_ID. */
bool is_product(const struct ggml_tensor *node);

/* Whether this node continues a block. It sees only the nodes before it. */
bool continues_block(const struct ggml_tensor *node);

/* Whether the graph is one block and no more, of which nothing else needs any result but y. */
bool find_block(const struct ggml_cgraph *graph, expert_block *block);

#endif
