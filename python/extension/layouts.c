#include "python/extension/layouts.h"

#include <moe/compat.h>
#include <moe/parallel.h>

/* clang-format off */
#define FIELD(type, member, kind) {#member, FIELD_##kind, offsetof(type, member), NULL, NULL}
#define TENSOR(type, member) FIELD(type, member, TENSOR)
#define ENUM(type, member, choices) {#member, FIELD_ENUM, offsetof(type, member), choices, NULL}
#define STRUCT(type, member, to) {#member, FIELD_STRUCT, offsetof(type, member), NULL, &to##_layout}
#define LAYOUT(type, ...) \
    static const layout type##_layout = {sizeof(type), (const field[]){__VA_ARGS__, {0}}}

static const char *const scores[] = {"softmax", "sigmoid", "sqrt_softplus", "identity", NULL};
static const char *const orders[] = {"score", "id", NULL};
static const char *const group_scores[] = {"top2", "max", NULL};
static const char *const keeps[] = {"lowest_slot", "first_choices", "largest_weight", NULL};
static const char *const places[] = {"row", "slot", "token", NULL};
static const char *const functions[] = {"silu", "gelu", "gelu_tanh", "relu", "relu2", NULL};
static const char *const gatings[] = {"halves", "interleaved", "none", NULL};

LAYOUT(moe_routing,
       FIELD(moe_routing, top_k, INT32), ENUM(moe_routing, score, scores),
       FIELD(moe_routing, weighting, INT32), ENUM(moe_routing, order, orders),
       FIELD(moe_routing, groups, INT32), FIELD(moe_routing, keep_groups, INT32),
       ENUM(moe_routing, group_score, group_scores), FIELD(moe_routing, scale, NONZERO),
       TENSOR(moe_routing, bias), TENSOR(moe_routing, given_ids));
LAYOUT(moe_route_args,
       STRUCT(moe_route_args, routing, moe_routing), TENSOR(moe_route_args, logits),
       TENSOR(moe_route_args, live_tokens), TENSOR(moe_route_args, ids),
       TENSOR(moe_route_args, weights));
LAYOUT(moe_route_grads, TENSOR(moe_route_grads, d_weights), TENSOR(moe_route_grads, d_logits));

LAYOUT(moe_losses_args,
       FIELD(moe_losses_args, top_k, INT32), ENUM(moe_losses_args, score, scores),
       TENSOR(moe_losses_args, logits), TENSOR(moe_losses_args, counts),
       TENSOR(moe_losses_args, live_tokens), TENSOR(moe_losses_args, balance_loss),
       TENSOR(moe_losses_args, z_loss));
LAYOUT(moe_losses_grads,
       TENSOR(moe_losses_grads, d_balance_loss), TENSOR(moe_losses_grads, d_z_loss),
       TENSOR(moe_losses_grads, d_logits));
LAYOUT(moe_bias_args,
       FIELD(moe_bias_args, rate, REAL), TENSOR(moe_bias_args, counts),
       TENSOR(moe_bias_args, bias));

LAYOUT(moe_plan,
       FIELD(moe_plan, padded, INT32), TENSOR(moe_plan, counts), TENSOR(moe_plan, offsets),
       TENSOR(moe_plan, row_to_slot), TENSOR(moe_plan, slot_to_row));
LAYOUT(moe_capacity,
       FIELD(moe_capacity, rows, INT32), ENUM(moe_capacity, keep, keeps),
       TENSOR(moe_capacity, dropped));
LAYOUT(moe_plan_args,
       STRUCT(moe_plan_args, plan, moe_plan), STRUCT(moe_plan_args, capacity, moe_capacity),
       TENSOR(moe_plan_args, ids), TENSOR(moe_plan_args, weights),
       TENSOR(moe_plan_args, expert_map), TENSOR(moe_plan_args, live_tokens));
LAYOUT(moe_tiles_args,
       STRUCT(moe_tiles_args, plan, moe_plan), FIELD(moe_tiles_args, block, INT64),
       TENSOR(moe_tiles_args, token_offs_pad), TENSOR(moe_tiles_args, block_pid_map));
LAYOUT(moe_blocks_args,
       STRUCT(moe_blocks_args, plan, moe_plan), FIELD(moe_blocks_args, block, INT64),
       TENSOR(moe_blocks_args, sorted_token_ids), TENSOR(moe_blocks_args, expert_ids),
       TENSOR(moe_blocks_args, num_tokens_post_padded));

LAYOUT(moe_dispatch_args,
       STRUCT(moe_dispatch_args, plan, moe_plan), TENSOR(moe_dispatch_args, x),
       TENSOR(moe_dispatch_args, rows));
LAYOUT(moe_dispatch_grads, TENSOR(moe_dispatch_grads, d_rows), TENSOR(moe_dispatch_grads, d_x));
LAYOUT(moe_combine_args,
       FIELD(moe_combine_args, distinct, INT32), TENSOR(moe_combine_args, rows),
       TENSOR(moe_combine_args, index), TENSOR(moe_combine_args, weights),
       TENSOR(moe_combine_args, y));
LAYOUT(moe_combine_grads,
       TENSOR(moe_combine_grads, d_y), TENSOR(moe_combine_grads, d_rows),
       TENSOR(moe_combine_grads, d_weights));
LAYOUT(moe_product_args,
       TENSOR(moe_product_args, rows), TENSOR(moe_product_args, index),
       TENSOR(moe_product_args, d_y), TENSOR(moe_product_args, product));

LAYOUT(moe_projection,
       FIELD(moe_projection, weight, CODES), TENSOR(moe_projection, bias),
       FIELD(moe_projection, scales, SCALES), FIELD(moe_projection, block_out, INT32),
       FIELD(moe_projection, block_in, INT32), TENSOR(moe_projection, lora_a),
       TENSOR(moe_projection, lora_b));
LAYOUT(moe_projection_grads,
       FIELD(moe_projection_grads, accumulate, INT32), TENSOR(moe_projection_grads, d_weight),
       TENSOR(moe_projection_grads, d_bias), TENSOR(moe_projection_grads, d_lora_a),
       TENSOR(moe_projection_grads, d_lora_b));
/* `in` is a keyword in Python, so there it is `x`. */
LAYOUT(moe_gemm_args,
       STRUCT(moe_gemm_args, plan, moe_plan), STRUCT(moe_gemm_args, projection, moe_projection),
       ENUM(moe_gemm_args, in_at, places), ENUM(moe_gemm_args, out_at, places),
       {"x", FIELD_TENSOR, offsetof(moe_gemm_args, in), NULL, NULL},
       TENSOR(moe_gemm_args, weights), TENSOR(moe_gemm_args, out));
LAYOUT(moe_gemm_grads,
       STRUCT(moe_gemm_grads, projection, moe_projection_grads), TENSOR(moe_gemm_grads, d_out),
       {"d_x", FIELD_TENSOR, offsetof(moe_gemm_grads, d_in), NULL, NULL},
       TENSOR(moe_gemm_grads, d_weights));

LAYOUT(moe_activation,
       ENUM(moe_activation, function, functions), ENUM(moe_activation, gating, gatings),
       FIELD(moe_activation, alpha, NONZERO), FIELD(moe_activation, limit, NONZERO),
       FIELD(moe_activation, up_offset, REAL));
LAYOUT(moe_activation_args,
       STRUCT(moe_activation_args, activation, moe_activation), TENSOR(moe_activation_args, z),
       TENSOR(moe_activation_args, a));
LAYOUT(moe_activation_grads, TENSOR(moe_activation_grads, d_a), TENSOR(moe_activation_grads, d_z));

LAYOUT(moe_mlp,
       STRUCT(moe_mlp, gate_up, moe_projection), STRUCT(moe_mlp, up, moe_projection),
       STRUCT(moe_mlp, down, moe_projection), STRUCT(moe_mlp, activation, moe_activation));
LAYOUT(moe_mlp_grads,
       STRUCT(moe_mlp_grads, gate_up, moe_projection_grads),
       STRUCT(moe_mlp_grads, up, moe_projection_grads),
       STRUCT(moe_mlp_grads, down, moe_projection_grads));
LAYOUT(moe_experts_args,
       STRUCT(moe_experts_args, experts, moe_mlp), STRUCT(moe_experts_args, capacity, moe_capacity),
       FIELD(moe_experts_args, weight_on_input, INT32), TENSOR(moe_experts_args, x),
       TENSOR(moe_experts_args, ids), TENSOR(moe_experts_args, weights),
       TENSOR(moe_experts_args, expert_map), TENSOR(moe_experts_args, live_tokens),
       TENSOR(moe_experts_args, y), FIELD(moe_experts_args, saved, BUFFER));
LAYOUT(moe_experts_grads,
       STRUCT(moe_experts_grads, experts, moe_mlp_grads), TENSOR(moe_experts_grads, d_y),
       TENSOR(moe_experts_grads, d_x), TENSOR(moe_experts_grads, d_weights));
LAYOUT(moe_layer_args,
       STRUCT(moe_layer_args, router, moe_projection), STRUCT(moe_layer_args, routing, moe_routing),
       STRUCT(moe_layer_args, experts, moe_mlp), STRUCT(moe_layer_args, shared, moe_mlp),
       STRUCT(moe_layer_args, shared_gate, moe_projection),
       STRUCT(moe_layer_args, capacity, moe_capacity),
       FIELD(moe_layer_args, weight_on_input, INT32), TENSOR(moe_layer_args, x),
       TENSOR(moe_layer_args, live_tokens), TENSOR(moe_layer_args, y),
       TENSOR(moe_layer_args, logits), TENSOR(moe_layer_args, ids), TENSOR(moe_layer_args, weights),
       TENSOR(moe_layer_args, counts), FIELD(moe_layer_args, saved, BUFFER));
LAYOUT(moe_layer_grads,
       STRUCT(moe_layer_grads, router, moe_projection_grads),
       STRUCT(moe_layer_grads, experts, moe_mlp_grads),
       STRUCT(moe_layer_grads, shared, moe_mlp_grads),
       STRUCT(moe_layer_grads, shared_gate, moe_projection_grads), TENSOR(moe_layer_grads, d_y),
       TENSOR(moe_layer_grads, d_logits), TENSOR(moe_layer_grads, d_x));

LAYOUT(moe_exchange_plan_args,
       TENSOR(moe_exchange_plan_args, ids), TENSOR(moe_exchange_plan_args, live_tokens),
       TENSOR(moe_exchange_plan_args, dropped), FIELD(moe_exchange_plan_args, saved, BUFFER));
LAYOUT(moe_exchange_args,
       TENSOR(moe_exchange_args, x), TENSOR(moe_exchange_args, weights),
       TENSOR(moe_exchange_args, rows), TENSOR(moe_exchange_args, row_weights),
       TENSOR(moe_exchange_args, row_ids), TENSOR(moe_exchange_args, refused),
       FIELD(moe_exchange_args, saved, BUFFER));

/* An exchange comes where a backward call has its gradients. */
typedef struct party {
    uint64_t size;
    moe_exchange *exchange;
    int64_t withdraw;
} party;
LAYOUT(party, FIELD(party, exchange, CAPSULE), FIELD(party, withdraw, INT64));

#define EXCHANGES(X) \
    X(moe_exchange_plan, moe_exchange_plan_args) \
    X(moe_exchange_send, moe_exchange_args) \
    X(moe_exchange_return, moe_exchange_args)

#define CALLS(FORWARD, BACKWARD) \
    FORWARD(moe_route_forward, moe_route_args) \
    BACKWARD(moe_route_backward, moe_route_args, moe_route_grads) \
    FORWARD(moe_losses_forward, moe_losses_args) \
    BACKWARD(moe_losses_backward, moe_losses_args, moe_losses_grads) \
    FORWARD(moe_bias_update, moe_bias_args) \
    FORWARD(moe_plan_build, moe_plan_args) \
    FORWARD(moe_tiles_build, moe_tiles_args) \
    FORWARD(moe_blocks_build, moe_blocks_args) \
    FORWARD(moe_dispatch_forward, moe_dispatch_args) \
    BACKWARD(moe_dispatch_backward, moe_dispatch_args, moe_dispatch_grads) \
    FORWARD(moe_combine_forward, moe_combine_args) \
    BACKWARD(moe_combine_backward, moe_combine_args, moe_combine_grads) \
    FORWARD(moe_product_build, moe_product_args) \
    FORWARD(moe_gemm_forward, moe_gemm_args) \
    BACKWARD(moe_gemm_backward, moe_gemm_args, moe_gemm_grads) \
    FORWARD(moe_activation_forward, moe_activation_args) \
    BACKWARD(moe_activation_backward, moe_activation_args, moe_activation_grads) \
    FORWARD(moe_experts_forward, moe_experts_args) \
    BACKWARD(moe_experts_backward, moe_experts_args, moe_experts_grads) \
    FORWARD(moe_layer_forward, moe_layer_args) \
    BACKWARD(moe_layer_backward, moe_layer_args, moe_layer_grads)

/* C does not allow a call through a pointer of another type, so each function has an adapter. */
#define ADAPT_FORWARD(function, args_type) \
    static moe_status call_##function(const moe_context *c, const void *args, const void *grads) \
    { (void)grads; return function(c, args); }
#define ADAPT_BACKWARD(function, args_type, grads_type) \
    static moe_status call_##function(const moe_context *c, const void *args, const void *grads) \
    { return function(c, args, grads); }
CALLS(ADAPT_FORWARD, ADAPT_BACKWARD)
#define ADAPT_EXCHANGE(function, args_type) \
    static moe_status call_##function(const moe_context *c, const void *args, const void *given) \
    { \
        const party *own = given; \
        return !own->withdraw ? function(own->exchange, c, args) \
               : c->measure ? MOE_OK : function(own->exchange, c, NULL); \
    }
EXCHANGES(ADAPT_EXCHANGE)

#define LIST_FORWARD(function, args) {#function, &args##_layout, NULL, call_##function},
#define LIST_BACKWARD(function, args, grads) \
    {#function, &args##_layout, &grads##_layout, call_##function},
#define LIST_EXCHANGE(function, args) LIST_BACKWARD(function, args, party)
const entry entries[] = {CALLS(LIST_FORWARD, LIST_BACKWARD) EXCHANGES(LIST_EXCHANGE) {0}};
/* clang-format on */
