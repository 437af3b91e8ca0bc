#include "plugins/ggml/compute.h"

#include "plugins/ggml/block.h"

#include <ggml-impl.h>
#include <string.h>

/* ggml may start threads for each graph, which fewer elements do not repay. */
enum { THREADED_ELEMENTS = 1 << 18 };

bool engine_open(engine *e)
{
    *e = (engine){.context = {.size = sizeof e->context, .flags = MOE_ALLOW_INT8}};
    if (moe_device_open("cpu", NULL, &e->context.device) != MOE_OK)
        GGML_LOG_ERROR("libmoe: %s\n", moe_error_get());
    return e->context.device != NULL;
}

void engine_close(engine *e)
{
    ggml_backend_free(e->cpu);
    moe_memory_free(e->context.device, e->context.workspace.memory);
    moe_memory_free(e->context.device, e->held.memory);
    moe_device_close(e->context.device);
}

static moe_status reserve(engine *e, moe_buffer *buffer, int64_t bytes)
{
    if (bytes <= buffer->bytes)
        return MOE_OK;
    moe_memory_free(e->context.device, buffer->memory);
    *buffer = (moe_buffer){0};
    const moe_status status = moe_memory_allocate(e->context.device, bytes, &buffer->memory);
    buffer->bytes = status == MOE_OK ? bytes : 0;
    return status;
}

/* Defines `name`, which makes a call of libmoe in a workspace that is large enough. */
#define WITH_WORKSPACE(name, call, type)                                                           \
    static moe_status name(engine *e, const type *args)                                            \
    {                                                                                              \
        moe_sizes sizes = {0};                                                                     \
        moe_context measuring = e->context;                                                        \
        measuring.measure = &sizes;                                                                \
        moe_status status = call(&measuring, args);                                                \
        if (status == MOE_OK)                                                                      \
            status = reserve(e, &e->context.workspace, sizes.workspace);                           \
        return status == MOE_OK ? call(&e->context, args) : status;                                \
    }
WITH_WORKSPACE(build_plan, moe_plan_build, moe_plan_args)
WITH_WORKSPACE(run_gemm, moe_gemm_forward, moe_gemm_args)
WITH_WORKSPACE(run_experts, moe_experts_forward, moe_experts_args)

static void note_kernel(void *is_int8, const char *step, const char *kernel)
{
    (void)step;
    *(bool *)is_int8 |= strstr(kernel, "int8") != NULL;
}

bool engine_has_int8(engine *e)
{
    uint8_t q8_0[34] = {0};
    float in[32] = {0}, out = 0;
    bool is_int8 = false;
    const moe_projection weight = {.size = sizeof weight,
                                   .weight = moe_tensor_2d(q8_0, MOE_U8, 1, sizeof q8_0),
                                   .format = MOE_FORMAT_Q8_0};
    const moe_gemm_args args = {.size = sizeof args,
                                .projection = &weight,
                                .in = moe_tensor_2d(in, MOE_F32, 1, 32),
                                .out = moe_tensor_2d(&out, MOE_F32, 1, 1)};
    e->context.trace = note_kernel;
    e->context.trace_user = &is_int8;
    const moe_status status = run_gemm(e, &args);
    e->context.trace = NULL;
    return status == MOE_OK && is_int8;
}

/* An [n,1,T] tensor as a vector for each token, and an [n,k,T] one for each slot. */
static moe_tensor vectors_of(const struct ggml_tensor *from)
{
    moe_tensor to = moe_tensor_2d(from->data, MOE_F32, from->ne[1] * from->ne[2], from->ne[0]);
    to.stride[0] = (int64_t)(from->nb[from->ne[1] == 1 ? 2 : 1] / sizeof(float));
    return to;
}

static moe_status run_product(engine *e, const struct ggml_tensor *node)
{
    const struct ggml_tensor *ids = node->src[2];
    const int64_t slots = ggml_nelements(ids), experts = node->src[0]->ne[2];
    moe_status status = reserve(e, &e->held, (2 * slots + experts + 1) * (int64_t)sizeof(int32_t));
    if (status != MOE_OK)
        return status;
    int32_t *held = e->held.memory;
    const moe_plan plan = {.size = sizeof plan,
                           .row_to_slot = moe_tensor_1d(held, MOE_I32, slots),
                           .slot_to_row =
                               moe_tensor_2d(held + slots, MOE_I32, ids->ne[1], ids->ne[0]),
                           .offsets = moe_tensor_1d(held + 2 * slots, MOE_I32, experts + 1)};
    const moe_plan_args sort = {.size = sizeof sort, .ids = tensor_of(ids, 2), .plan = &plan};
    const moe_projection weight = projection_of(node->src[0]);
    const moe_gemm_args args = {.size = sizeof args,
                                .plan = &plan,
                                .projection = &weight,
                                .in_at = node->src[1]->ne[1] == 1 ? MOE_AT_TOKEN : MOE_AT_SLOT,
                                .out_at = MOE_AT_SLOT,
                                .in = vectors_of(node->src[1]),
                                .out = vectors_of(node)};
    status = build_plan(e, &sort);
    return status == MOE_OK ? run_gemm(e, &args) : status;
}

/* ggml may have given y the memory of an input, as the block's last node no longer needs it. */
static moe_status run_block(engine *e, const expert_block *b)
{
    const moe_status reserved = reserve(e, &e->held, (int64_t)ggml_nbytes(b->y));
    if (reserved != MOE_OK)
        return reserved;
    const moe_mlp mlp = {sizeof mlp, &b->gate_up, b->up.size ? &b->up : NULL, &b->down,
                         &b->activation};
    moe_experts_args args = {.size = sizeof args,
                             .experts = &mlp,
                             .x = vectors_of(b->x),
                             .ids = tensor_of(b->ids, 2),
                             .weights = tensor_of(b->routing, 3),
                             .y = moe_tensor_2d(e->held.memory, MOE_F32, b->y->ne[1], b->y->ne[0])};
    args.weights.rank = 2;
    const moe_status status = run_experts(e, &args);
    if (status == MOE_OK)
        memcpy(b->y->data, e->held.memory, ggml_nbytes(b->y));
    return status;
}

static enum ggml_status run_on_ggml(engine *e, const struct ggml_cgraph *graph, int index)
{
    struct ggml_cgraph one = *graph;
    one.nodes += index;
    one.n_nodes = 1;
    one.uid = 0;
    if (!e->cpu)
        e->cpu = ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, NULL);
    if (!e->cpu)
        return GGML_STATUS_FAILED;
    const ggml_backend_set_n_threads_t set_threads =
        (ggml_backend_set_n_threads_t)ggml_backend_reg_get_proc_address(
            ggml_backend_dev_backend_reg(ggml_backend_get_device(e->cpu)),
            "ggml_backend_set_n_threads");
    const bool is_threaded = e->context.threads && ggml_nelements(*one.nodes) >= THREADED_ELEMENTS;
    set_threads(e->cpu, is_threaded ? e->context.threads : 1);
    return ggml_backend_graph_compute(e->cpu, &one);
}

/* A block that libmoe refuses whole, as when gate and up differ in type, runs node by node. */
enum ggml_status engine_compute(engine *e, struct ggml_cgraph *graph)
{
    expert_block block;
    if (find_block(graph, &block) && (ggml_is_empty(block.y) || run_block(e, &block) == MOE_OK))
        return GGML_STATUS_SUCCESS;
    enum ggml_status status = GGML_STATUS_SUCCESS;
    for (int i = 0; i < graph->n_nodes && status == GGML_STATUS_SUCCESS; i++) {
        const struct ggml_tensor *node = graph->nodes[i];
        if (ggml_op_is_empty(node->op) || ggml_is_empty(node) ||
            !(node->flags & GGML_TENSOR_FLAG_COMPUTE))
            continue;
        if (!is_product(node)) {
            status = run_on_ggml(e, graph, i);
        } else if (run_product(e, node) != MOE_OK) {
            GGML_LOG_ERROR("libmoe: %s: %s\n", node->name, moe_error_get());
            status = GGML_STATUS_FAILED;
        }
    }
    return status;
}
