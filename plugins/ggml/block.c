#include "plugins/ggml/block.h"

#include <ggml-impl.h>

enum { MOST_EXPERTS = 65535, MOST_TOP_K = 64, MOST_MEMBERS = 2 * MOST_TOP_K + 12 };

typedef const struct ggml_tensor *node_ref;

/* A block as far as it has been followed back, with how often it uses each of its own nodes. */
typedef struct match {
    expert_block block;
    int count;
    node_ref members[MOST_MEMBERS];
    int64_t uses[MOST_MEMBERS];
} match;

static bool add_member(match *m, node_ref node, int64_t uses)
{
    m->members[m->count] = node;
    m->uses[m->count++] = uses;
    return true;
}

static bool has_rows(node_ref tensor, enum ggml_type type)
{
    return tensor->type == type && tensor->nb[0] == ggml_type_size(type) && tensor->ne[3] == 1;
}

bool is_product(node_ref node)
{
    if (node->op != GGML_OP_MUL_MAT_ID)
        return false;
    node_ref weight = node->src[0], in = node->src[1], ids = node->src[2];
    const bool is_by_slot = in->ne[1] == ids->ne[0] && in->nb[2] == in->ne[1] * in->nb[1];
    return dtype_of(weight->type) && weight->type != GGML_TYPE_I32 &&
           has_rows(weight, weight->type) && !ggml_is_empty(weight) &&
           weight->ne[2] <= MOST_EXPERTS && has_rows(in, GGML_TYPE_F32) &&
           (in->ne[1] == 1 || is_by_slot) && ids->ne[0] <= MOST_TOP_K &&
           ggml_nelements(ids) <= INT32_MAX;
}

/* Returns the product's input, or null. Every product of a block has the same ids. */
static node_ref match_product(match *m, node_ref node, int64_t uses, moe_projection *projection)
{
    node_ref bias = NULL;
    if (node->op == GGML_OP_ADD_ID) {
        if (node->src[0]->src[2] != node->src[2] || !has_rows(node->src[1], GGML_TYPE_F32))
            return NULL;
        add_member(m, node, uses);
        bias = node->src[1];
        node = node->src[0];
        uses = 1;
    }
    if (!is_product(node) || (m->block.ids && m->block.ids != node->src[2]))
        return NULL;
    add_member(m, node, uses);
    m->block.ids = node->src[2];
    *projection = projection_of(node->src[0]);
    if (bias)
        projection->bias = tensor_of(bias, 2);
    return node->src[1];
}

static bool match_function(node_ref glu, moe_activation *activation)
{
    *activation = (moe_activation){.size = sizeof *activation};
    switch (ggml_get_glu_op(glu)) {
    case GGML_GLU_OP_SWIGLU:
        return true;
    case GGML_GLU_OP_SWIGLU_OAI:
        activation->alpha = ggml_get_op_params_f32(glu, 2);
        activation->limit = ggml_get_op_params_f32(glu, 3);
        activation->up_offset = 1;
        return activation->alpha > 0 && activation->limit > 0;
    case GGML_GLU_OP_GEGLU:
        activation->function = MOE_GELU_TANH;
        return true;
    case GGML_GLU_OP_REGLU:
        activation->function = MOE_RELU;
        return true;
    default:
        return false;
    }
}

static bool is_half(node_ref view, node_ref whole, int64_t half)
{
    return view->op == GGML_OP_VIEW && view->src[0] == whole && view->view_src == whole &&
           2 * view->ne[0] == whole->ne[0] &&
           view->view_offs == half * view->ne[0] * whole->nb[0] && view->ne[1] == whole->ne[1] &&
           view->nb[1] == whole->nb[1] && view->ne[2] == whole->ne[2] &&
           view->nb[2] == whole->nb[2];
}

static bool match_glu(match *m, node_ref node)
{
    expert_block *b = &m->block;
    if (node->op != GGML_OP_GLU || !node->src[1] || ggml_get_op_params_i32(node, 1) /* swapped */ ||
        !match_function(node, &b->activation))
        return false;
    node_ref gate = node->src[0], up = node->src[1];
    add_member(m, node, 1);
    if (is_half(gate, gate->view_src, 0) && is_half(up, gate->view_src, 1)) {
        add_member(m, gate, 1);
        add_member(m, up, 1);
        b->x = match_product(m, gate->view_src, 2, &b->gate_up);
    } else {
        b->x = match_product(m, gate, 1, &b->gate_up);
        if (match_product(m, up, 1, &b->up) != b->x)
            return false;
    }
    return b->x && b->x->ne[1] == 1;
}

static bool match_weighted(match *m, node_ref node)
{
    if (node->op != GGML_OP_MUL)
        return false;
    node_ref routing = m->block.routing = node->src[1];
    if (!has_rows(routing, GGML_TYPE_F32) || routing->ne[0] != 1 || routing->ne[1] != node->ne[1] ||
        routing->ne[2] != node->ne[2])
        return false;
    add_member(m, node, node->ne[1]);
    node_ref activated = match_product(m, node->src[0], 1, &m->block.down);
    return activated && match_glu(m, activated);
}

/* Whether it is every token's j-th row. */
static bool is_choice(node_ref view, node_ref rows, int64_t j)
{
    return view->op == GGML_OP_VIEW && view->src[0] == rows && view->view_src == rows &&
           view->view_offs == j * rows->nb[1] && view->ne[0] == rows->ne[0] &&
           view->ne[1] == rows->ne[2] && view->nb[1] == rows->nb[2] && ggml_n_dims(view) <= 2;
}

/* Returns how many of each token's rows the node sums, from the first on; or 0. */
static int64_t match_sum(match *m, node_ref node)
{
    node_ref rows = node->op == GGML_OP_ADD ? node->src[1]->view_src : NULL;
    if (!rows || !match_weighted(m, rows))
        return 0;
    const int64_t count = (int64_t)(node->src[1]->view_offs / rows->nb[1]) + 1;
    if (count > rows->ne[1])
        return 0;
    for (int64_t j = count - 1; j > 0; j--, node = node->src[0]) {
        if (node->op != GGML_OP_ADD || !is_choice(node->src[1], rows, j))
            return 0;
        add_member(m, node, 1);
        add_member(m, node->src[1], 1);
    }
    return is_choice(node, rows, 0) && add_member(m, node, 1) ? count : 0;
}

bool continues_block(node_ref node)
{
    match m;
    m.block = (expert_block){0};
    m.count = 0;
    switch (node->op) {
    case GGML_OP_ADD_ID:
        return match_product(&m, node, 1, &m.block.down) != NULL;
    case GGML_OP_GLU:
        return match_glu(&m, node);
    case GGML_OP_MUL:
        return match_weighted(&m, node);
    default:
        return match_sum(&m, node) > 0;
    }
}

bool find_block(const struct ggml_cgraph *graph, expert_block *block)
{
    match m = {0};
    int last = graph->n_nodes - 1;
    while (last > 0 && ggml_op_is_empty(graph->nodes[last]->op))
        last--;
    const int64_t summed = last < 0 ? 0 : match_sum(&m, graph->nodes[last]);
    if (summed == 0 || summed != m.block.ids->ne[0])
        return false;
    int found = 0;
    for (int i = 0; i <= last; i++) {
        node_ref node = graph->nodes[i];
        int member = 0;
        while (member < m.count && m.members[member] != node)
            member++;
        if (member == m.count && ggml_op_is_empty(node->op))
            continue;
        if (member == m.count || !(node->flags & GGML_TENSOR_FLAG_COMPUTE))
            return false;
        if (i < last && (node->flags & GGML_TENSOR_FLAG_OUTPUT ||
                         ggml_node_get_use_count(graph, i) != m.uses[member]))
            return false;
        found++;
    }
    *block = m.block;
    block->y = graph->nodes[last];
    return found == m.count && ggml_is_contiguous(block->y);
}
