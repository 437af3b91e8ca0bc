#include "calls.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

enum { ARENA_BYTES = 1 << 18, WORKSPACE_BYTES = 1 << 16, SAVED_BYTES = 1 << 14, BLOCK = 16 };

calls the;

static const call_shape small = {6, 8, 5, 4, 2, MOE_F32};

static moe_device *device;
static char *arena;
static float contents[ARENA_BYTES / sizeof(float)];
static void *copy;   /* a device's copy of the arena, while operands are being placed in that */
static int64_t used; /* negative while only shapes are wanted */

int calls_open(void **state)
{
    (void)state;
    for (size_t i = 0; i < COUNT(contents); i++)
        contents[i] = (float)(i * i % 61) / 32 - 1;
    arena = aligned_alloc(MOE_BUFFER_ALIGNMENT, ARENA_BYTES);
    return !arena || moe_device_open("cpu", NULL, &device) != MOE_OK;
}

int calls_close(void **state)
{
    (void)state;
    moe_device_close(device);
    free(arena);
    return 0;
}

/* The slack lets a test lengthen or shift an operand without reaching the next. */
static moe_buffer take(int64_t bytes)
{
    if (used < 0)
        return (moe_buffer){NULL, 0, bytes};
    const int64_t start = used;
    used += (bytes / MOE_BUFFER_ALIGNMENT + 2) * MOE_BUFFER_ALIGNMENT;
    assert_true(used <= ARENA_BYTES);
    return copy ? (moe_buffer){copy, start, bytes} : (moe_buffer){arena + start, 0, bytes};
}

static moe_tensor placed(moe_tensor tensor)
{
    const moe_buffer room = take(4 * tensor.shape[0] * tensor.stride[0]);
    tensor.memory = room.memory;
    tensor.offset = room.offset;
    return tensor;
}

static moe_tensor stack(moe_dtype dtype, int64_t a, int64_t b, int64_t c)
{
    return placed(moe_tensor_3d(NULL, dtype, a, b, c));
}

static moe_tensor matrix(moe_dtype dtype, int64_t a, int64_t b)
{
    return placed(moe_tensor_2d(NULL, dtype, a, b));
}

static moe_tensor list(moe_dtype dtype, int64_t a)
{
    return placed(moe_tensor_1d(NULL, dtype, a));
}

static void set_parameters(call_shape s)
{
    const moe_dtype f = s.dtype;
    const int64_t e = s.experts;
    the.router = (moe_projection){sizeof the.router, matrix(f, e, s.hidden), list(f, e)};
    the.gate_up = (moe_projection){sizeof the.gate_up, stack(f, e, 2 * s.width, s.hidden)};
    the.down =
        (moe_projection){sizeof the.down, stack(f, e, s.hidden, s.width), matrix(f, e, s.hidden)};
    the.router_grads = the.gate_up_grads = the.down_grads =
        (moe_projection_grads){sizeof the.down_grads};
    the.router_grads.d_weight = matrix(f, e, s.hidden);
    the.gate_up_grads.d_weight = stack(f, e, 2 * s.width, s.hidden);
    the.down_grads.d_weight = stack(f, e, s.hidden, s.width);
    the.down_grads.d_bias = matrix(f, e, s.hidden);
    the.activation = (moe_activation){sizeof the.activation};
    the.mlp = (moe_mlp){sizeof the.mlp, &the.gate_up, NULL, &the.down, &the.activation};
    the.mlp_grads =
        (moe_mlp_grads){sizeof the.mlp_grads, &the.gate_up_grads, NULL, &the.down_grads};
}

static void set_bookkeeping(call_shape s, moe_tensor ids, moe_tensor weights)
{
    const int64_t slots = s.tokens * s.top_k;
    const int64_t length = slots + s.experts * (BLOCK - 1);
    const moe_tensor logits = matrix(MOE_F32, s.tokens, s.experts);
    const moe_tensor d_logits = matrix(MOE_F32, s.tokens, s.experts);
    const moe_tensor counts = list(MOE_I32, s.experts);
    const moe_tensor absent = {0};
    the.routing = (moe_routing){sizeof the.routing, s.top_k};
    the.route = (moe_route_args){sizeof the.route, &the.routing, logits, absent, ids, weights};
    the.route_grads =
        (moe_route_grads){sizeof the.route_grads, matrix(MOE_F32, s.tokens, s.top_k), d_logits};
    the.losses = (moe_losses_args){
        sizeof the.losses, s.top_k,         MOE_SCORE_SOFTMAX, logits, counts, absent,
        list(MOE_F32, 1),  list(MOE_F32, 1)};
    the.losses_grads =
        (moe_losses_grads){sizeof the.losses_grads, list(MOE_F32, 1), list(MOE_F32, 1), d_logits};
    the.bias = (moe_bias_args){sizeof the.bias, 0.5, counts, list(MOE_F32, s.experts)};
    the.capacity = (moe_capacity){sizeof the.capacity, 3};
    the.plan = (moe_plan){sizeof the.plan,
                          0,
                          0,
                          counts,
                          list(MOE_I32, s.experts + 1),
                          list(MOE_I32, slots),
                          matrix(MOE_I32, s.tokens, s.top_k)};
    the.plan_args = (moe_plan_args){sizeof the.plan_args, &the.plan, &the.capacity, ids};
    the.tiles =
        (moe_tiles_args){sizeof the.tiles, &the.plan, BLOCK, matrix(MOE_I32, 2, s.experts + 1),
                         matrix(MOE_I32, 2, moe_tiles_length(slots, s.experts))};
    the.blocks = (moe_blocks_args){sizeof the.blocks,
                                   &the.plan,
                                   BLOCK,
                                   list(MOE_I32, length),
                                   list(MOE_I32, (length + BLOCK - 1) / BLOCK),
                                   list(MOE_I32, 1)};
}

static void set_calls(call_shape s)
{
    const moe_dtype f = s.dtype;
    const int64_t slots = s.tokens * s.top_k;
    const moe_tensor x = matrix(f, s.tokens, s.hidden);
    const moe_tensor y = matrix(f, s.tokens, s.hidden);
    const moe_tensor d_x = matrix(f, s.tokens, s.hidden);
    const moe_tensor d_y = matrix(f, s.tokens, s.hidden);
    const moe_tensor ids = matrix(MOE_I32, s.tokens, s.top_k);
    const moe_tensor weights = matrix(MOE_F32, s.tokens, s.top_k);
    const moe_tensor d_weights = matrix(MOE_F32, s.tokens, s.top_k);
    const moe_tensor rows = matrix(f, slots, s.hidden);
    const moe_tensor d_rows = matrix(f, slots, s.hidden);
    const moe_tensor a = matrix(f, slots, s.width);
    const moe_tensor d_a = matrix(f, slots, s.width);
    const moe_buffer saved = take(SAVED_BYTES);
    the.context = (moe_context){sizeof the.context, device, NULL, take(WORKSPACE_BYTES)};
    set_parameters(s);
    set_bookkeeping(s, ids, weights);
    the.dispatch = (moe_dispatch_args){sizeof the.dispatch, &the.plan, x, rows};
    the.dispatch_grads = (moe_dispatch_grads){sizeof the.dispatch_grads, d_rows, d_x};
    the.combine = (moe_combine_args){sizeof the.combine, 0, 0, rows, ids, weights, y};
    the.combine_grads = (moe_combine_grads){sizeof the.combine_grads, d_y, d_rows, d_weights};
    the.product = (moe_product_args){sizeof the.product, rows, ids, d_y,
                                     stack(f, s.tokens, s.top_k, s.hidden)};
    the.gemm = (moe_gemm_args){sizeof the.gemm, &the.plan, &the.down, MOE_AT_ROW,
                               MOE_AT_SLOT,     a,         weights,   rows};
    the.gemm_grads =
        (moe_gemm_grads){sizeof the.gemm_grads, &the.down_grads, d_rows, d_a, d_weights};
    the.activate = (moe_activation_args){sizeof the.activate, &the.activation,
                                         matrix(f, slots, 2 * s.width), a};
    the.activate_grads =
        (moe_activation_grads){sizeof the.activate_grads, d_a, matrix(f, slots, 2 * s.width)};
    the.experts = (moe_experts_args){sizeof the.experts, &the.mlp, .x = x,        .ids = ids,
                                     .weights = weights, .y = y,   .saved = saved};
    the.experts_grads =
        (moe_experts_grads){sizeof the.experts_grads, &the.mlp_grads, d_y, d_x, d_weights};
    the.layer = (moe_layer_args){sizeof the.layer,
                                 &the.router,
                                 &the.routing,
                                 &the.mlp,
                                 .x = x,
                                 .y = y,
                                 .logits = the.route.logits,
                                 .ids = ids,
                                 .weights = weights,
                                 .counts = the.plan.counts,
                                 .saved = saved};
    the.layer_grads = (moe_layer_grads){sizeof the.layer_grads,
                                        &the.router_grads,
                                        &the.mlp_grads,
                                        .d_y = d_y,
                                        .d_logits = the.route_grads.d_logits,
                                        .d_x = d_x};
}

void calls_reset(void)
{
    calls_reset_to(small);
}

void calls_reset_on(moe_device *other, void *memory)
{
    calls_reset();
    used = 0;
    copy = memory;
    set_calls(small);
    copy = NULL;
    the.context.device = other;
}

void calls_reset_to(call_shape shape)
{
    memcpy(arena, contents, ARENA_BYTES);
    used = 0;
    set_calls(shape);
    int32_t *ids = the.experts.ids.memory;
    for (int32_t slot = 0; slot < shape.tokens * shape.top_k; slot++)
        ids[slot] = (int32_t)(slot * 3 % shape.experts);
    assert_int_equal(calls_make(PLAN), MOE_OK);
    ((int32_t *)the.plan.counts.memory)[0]++; /* uneven, so that the bias moves */
}

void calls_reset_shapes(call_shape shape)
{
    used = -1;
    set_calls(shape);
}

moe_status calls_make(call_kind kind)
{
    const moe_context *context = &the.context;
    /* clang-format off */
    switch (kind) {
    case ROUTE: return moe_route_forward(context, &the.route);
    case ROUTE_BACKWARD: return moe_route_backward(context, &the.route, &the.route_grads);
    case LOSSES: return moe_losses_forward(context, &the.losses);
    case LOSSES_BACKWARD: return moe_losses_backward(context, &the.losses, &the.losses_grads);
    case BIAS: return moe_bias_update(context, &the.bias);
    case PLAN: return moe_plan_build(context, &the.plan_args);
    case TILES: return moe_tiles_build(context, &the.tiles);
    case BLOCKS: return moe_blocks_build(context, &the.blocks);
    case DISPATCH: return moe_dispatch_forward(context, &the.dispatch);
    case DISPATCH_BACKWARD: return moe_dispatch_backward(context, &the.dispatch, &the.dispatch_grads);
    case COMBINE: return moe_combine_forward(context, &the.combine);
    case COMBINE_BACKWARD: return moe_combine_backward(context, &the.combine, &the.combine_grads);
    case PRODUCT: return moe_product_build(context, &the.product);
    case GEMM: return moe_gemm_forward(context, &the.gemm);
    case GEMM_BACKWARD: return moe_gemm_backward(context, &the.gemm, &the.gemm_grads);
    case ACTIVATION: return moe_activation_forward(context, &the.activate);
    case ACTIVATION_BACKWARD: return moe_activation_backward(context, &the.activate, &the.activate_grads);
    case EXPERTS: return moe_experts_forward(context, &the.experts);
    case EXPERTS_BACKWARD: return moe_experts_backward(context, &the.experts, &the.experts_grads);
    case LAYER: return moe_layer_forward(context, &the.layer);
    default: return moe_layer_backward(context, &the.layer, &the.layer_grads);
    }
    /* clang-format on */
}

moe_sizes calls_measure(call_kind kind)
{
    moe_sizes sizes = {0};
    the.context.measure = &sizes;
    const moe_status status = calls_make(kind);
    the.context.measure = NULL;
    if (status != MOE_OK)
        fail_msg("call %d could not be measured: %s", kind, moe_error_get());
    return sizes;
}

uint64_t calls_checksum(void)
{
    uint64_t sum = 0;
    for (int64_t i = 0; i < used; i += sizeof sum) {
        uint64_t word;
        memcpy(&word, arena + i, sizeof word);
        sum = (sum ^ sum >> 32) * 1099511628211u + word;
    }
    return sum;
}

moe_buffer calls_arena(void)
{
    return (moe_buffer){arena, 0, ARENA_BYTES};
}

const char *calls_copy_to_self(void *user, void *stream, const moe_transfer *transfers,
                               int32_t count)
{
    (void)user, (void)stream;
    for (const moe_transfer *t = transfers; t < transfers + count; t++)
        if (t->send_counts[0] > 0)
            memcpy(t->receive, t->send, (size_t)(t->send_counts[0] * t->row_bytes));
    return NULL;
}

static bool is_in_word(char letter)
{
    return isalnum((unsigned char)letter) || letter == '_';
}

/* As a whole word, since most messages hold an "x" or an "in" somewhere. */
static bool is_named(const char *message, const char *name)
{
    for (const char *at = message; (at = strstr(at, name)); at++)
        if ((at == message || !is_in_word(at[-1])) && !is_in_word(at[strlen(name)]))
            return true;
    return false;
}

void expect_refusal(call_kind kind, const char *name)
{
    const uint64_t before = calls_checksum();
    const moe_status status = calls_make(kind);
    if (status != MOE_ERROR_INVALID || !is_named(moe_error_get(), name))
        fail_msg("call %d with a bad %s gave status %d: %s", kind, name, status,
                 status == MOE_OK ? "" : moe_error_get());
    if (calls_checksum() != before)
        fail_msg("call %d with a bad %s was refused, but wrote something", kind, name);
}
