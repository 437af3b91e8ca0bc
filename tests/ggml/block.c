#include "tests/ggml/block.h"

#include "plugins/ggml/tensors.h"

#include <ggml-alloc.h>
#include <ggml-cpu.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

static double draw_unit(uint64_t *seed)
{
    *seed = *seed * 6364136223846793005U + 1442695040888963407U;
    return ldexp((double)(*seed >> 11) + 0.5, -53);
}

static void draw_normal(uint64_t *seed, float *to, int64_t count, double deviation)
{
    for (int64_t i = 0; i < count; i++) {
        const double radius = sqrt(-2 * log(draw_unit(seed)));
        to[i] = (float)(deviation * radius * cos(2 * acos(-1) * draw_unit(seed)));
    }
}

static struct ggml_context *new_context(void)
{
    const size_t bytes = 256 * ggml_tensor_overhead() + ggml_graph_overhead();
    return ggml_init((struct ggml_init_params){.mem_size = bytes, .no_alloc = true});
}

ggml_backend_t block_open_cpu(int threads)
{
    ggml_backend_t cpu = ggml_backend_cpu_init();
    ggml_backend_cpu_set_n_threads(cpu, threads);
    return cpu;
}

static void fill_weight(struct ggml_tensor *weight, block_shape s, uint64_t seed)
{
    const int64_t count = weight->ne[0] * weight->ne[1];
    float *values = malloc((size_t)count * sizeof *values);
    char *bytes = malloc(ggml_nbytes(weight));
    GGML_ASSERT(values && bytes);
    for (int64_t expert = 0; expert < weight->ne[2]; expert++) {
        char *own = bytes + expert * weight->nb[2];
        if (expert >= s.distinct) {
            memcpy(own, own - s.distinct * weight->nb[2], weight->nb[2]);
            continue;
        }
        draw_normal(&seed, values, count, 1 / sqrt((double)weight->ne[0]));
        ggml_quantize_chunk(s.type, values, own, 0, weight->ne[1], weight->ne[0], NULL);
        if (weight->type != s.type) {
            ggml_get_type_traits(s.type)->to_float(own, values, count);
            memcpy(own, values, weight->nb[2]);
        }
    }
    ggml_backend_tensor_set(weight, bytes, 0, ggml_nbytes(weight));
    free(bytes);
    free(values);
}

static struct ggml_tensor *new_weight(const block_weights *in, int64_t inputs, int64_t outputs,
                                      struct ggml_tensor **bias)
{
    const block_shape s = in->shape;
    if (s.has_biases)
        *bias = ggml_new_tensor_2d(in->context, GGML_TYPE_F32, outputs, s.experts);
    return ggml_new_tensor_3d(in->context, s.is_dequantised ? GGML_TYPE_F32 : s.type, inputs,
                              outputs, s.experts);
}

block_weights block_weights_new(block_shape s, ggml_backend_buffer_type_t place)
{
    block_weights made = {.shape = s, .context = new_context()};
    made.gate = new_weight(&made, s.hidden, s.is_merged ? 2 * s.width : s.width, &made.gate_bias);
    made.up = s.is_merged ? NULL : new_weight(&made, s.hidden, s.width, &made.up_bias);
    made.down = new_weight(&made, s.width, s.hidden, &made.down_bias);
    made.buffer = ggml_backend_alloc_ctx_tensors_from_buft(made.context, place);
    GGML_ASSERT(made.buffer);
    ggml_backend_buffer_set_usage(made.buffer, GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    uint64_t seed = 0;
    for (struct ggml_tensor *t = ggml_get_first_tensor(made.context); t;
         t = ggml_get_next_tensor(made.context, t))
        if (t->ne[2] > 1)
            fill_weight(t, s, ++seed);
        else
            draw_normal(&seed, t->data, ggml_nelements(t), 0.5);
    return made;
}

void block_weights_free(block_weights *weights)
{
    ggml_backend_buffer_free(weights->buffer);
    ggml_free(weights->context);
}

/* Each token takes distinct experts, as ggml requires. */
static void draw_routing(uint64_t *seed, const block_batch *batch)
{
    const block_shape s = batch->weights->shape;
    int32_t *ids = batch->ids->data;
    for (int64_t slot = 0; slot < ggml_nelements(batch->ids);) {
        int64_t earlier = slot - slot % s.top_k;
        ids[slot] = (int32_t)(draw_unit(seed) * (double)s.experts);
        ((float *)batch->routing->data)[slot] = (float)(0.2 + draw_unit(seed));
        while (ids[earlier] != ids[slot])
            earlier++;
        slot += earlier == slot;
    }
}

static struct ggml_tensor *project(const block_batch *batch, struct ggml_tensor *weight,
                                   struct ggml_tensor *bias, struct ggml_tensor *in)
{
    struct ggml_tensor *out = ggml_mul_mat_id(batch->context, weight, in, batch->ids);
    return bias ? ggml_add_id(batch->context, out, bias, batch->ids) : out;
}

static struct ggml_tensor *half_of(struct ggml_context *c, struct ggml_tensor *z, int64_t half)
{
    return ggml_view_3d(c, z, z->ne[0] / 2, z->ne[1], z->ne[2], z->nb[1], z->nb[2],
                        half * z->nb[1] / 2);
}

/* The limit is low, so that it matters. */
static struct ggml_tensor *activate(const block_batch *batch)
{
    const block_weights *w = batch->weights;
    struct ggml_context *c = batch->context;
    struct ggml_tensor *z = project(batch, w->gate, w->gate_bias, batch->x);
    struct ggml_tensor *gate = w->up ? z : half_of(c, z, 0);
    struct ggml_tensor *up = w->up ? project(batch, w->up, w->up_bias, batch->x) : half_of(c, z, 1);
    return w->shape.glu == GGML_GLU_OP_SWIGLU_OAI ? ggml_swiglu_oai(c, gate, up, 1.702F, 1)
                                                  : ggml_glu_split(c, gate, up, w->shape.glu);
}

block_batch block_batch_new(const block_weights *weights, int64_t tokens)
{
    const block_shape s = weights->shape;
    struct ggml_context *c = new_context();
    block_batch made = {.weights = weights, .context = c};
    uint64_t seed = 4;
    made.x = ggml_new_tensor_3d(c, GGML_TYPE_F32, s.hidden, 1, tokens);
    made.ids = ggml_new_tensor_2d(c, GGML_TYPE_I32, s.top_k, tokens);
    made.routing = ggml_new_tensor_3d(c, GGML_TYPE_F32, 1, s.top_k, tokens);
    made.buffer = ggml_backend_alloc_ctx_tensors_from_buft(c, ggml_backend_cpu_buffer_type());
    draw_normal(&seed, made.x->data, ggml_nelements(made.x), 1);
    draw_routing(&seed, &made);

    made.activated = activate(&made);
    struct ggml_tensor *rows = ggml_mul(
        c, project(&made, weights->down, weights->down_bias, made.activated), made.routing);
    for (int64_t j = 0; j < s.top_k; j++) {
        struct ggml_tensor *own =
            ggml_view_2d(c, rows, s.hidden, tokens, rows->nb[2], j * rows->nb[1]);
        made.y = j ? ggml_add(c, made.y, own) : own;
    }
    ggml_set_output(made.y);
    made.graph = ggml_new_graph(c);
    ggml_build_forward_expand(made.graph, made.y);
    return made;
}

void block_batch_free(block_batch *batch)
{
    ggml_backend_buffer_free(batch->buffer);
    ggml_free(batch->context);
}

ggml_backend_buffer_t block_allocate(block_batch *batch)
{
    return ggml_backend_alloc_ctx_tensors_from_buft(batch->context, ggml_backend_cpu_buffer_type());
}

void block_run_libmoe(const block_batch *batch, moe_context *context, float *y)
{
    const block_weights *w = batch->weights;
    const int64_t tokens = batch->ids->ne[1];
    const moe_projection parts[] = {projection_of(w->gate), projection_of(w->up),
                                    projection_of(w->down)};
    const moe_mlp mlp = {.size = sizeof mlp, .gate_up = parts, .up = parts + 1, .down = parts + 2};
    const moe_experts_args args = {
        .size = sizeof args,
        .experts = &mlp,
        .x = moe_tensor_2d(batch->x->data, MOE_F32, tokens, w->shape.hidden),
        .ids = tensor_of(batch->ids, 2),
        .weights = moe_tensor_2d(batch->routing->data, MOE_F32, tokens, w->shape.top_k),
        .y = moe_tensor_2d(y, MOE_F32, tokens, w->shape.hidden)};
    moe_sizes sizes = {0};
    context->measure = &sizes;
    moe_status status = moe_experts_forward(context, &args);
    context->measure = NULL;
    if (status == MOE_OK && sizes.workspace > context->workspace.bytes) {
        moe_memory_free(context->device, context->workspace.memory);
        status = moe_memory_allocate(context->device, sizes.workspace, &context->workspace.memory);
        context->workspace.bytes = sizes.workspace;
    }
    if (status != MOE_OK || moe_experts_forward(context, &args) != MOE_OK)
        GGML_ABORT("%s", moe_error_get());
}

double block_error(const block_batch *batch, const float *got, const float *want)
{
    const int64_t hidden = batch->weights->shape.hidden;
    double worst = 0;
    for (int64_t first = 0; first < ggml_nelements(batch->x); first += hidden) {
        double error = 0, norm = 0;
        for (int64_t i = first; i < first + hidden; i++) {
            error += pow((double)got[i] - want[i], 2);
            norm += pow((double)want[i], 2);
        }
        const double share = sqrt(error / norm);
        worst = isnan(share) ? INFINITY : fmax(worst, share);
    }
    return worst;
}
