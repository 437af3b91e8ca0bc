/* One valid call of every kind on the CPU, for tests to spoil a piece at a time. */
#ifndef MOE_TESTS_CORE_CALLS_H
#define MOE_TESTS_CORE_CALLS_H

#include <moe/compat.h>
#include <moe/parallel.h>

#include <setjmp.h>
#include <stdarg.h>
#include <stdbool.h>

#include <cmocka.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

typedef struct call_shape {
    int64_t tokens, hidden, width, experts;
    int32_t top_k;
    moe_dtype dtype;
} call_shape;

typedef enum call_kind {
    ROUTE,
    ROUTE_BACKWARD,
    LOSSES,
    LOSSES_BACKWARD,
    BIAS,
    PLAN,
    TILES,
    BLOCKS,
    DISPATCH,
    DISPATCH_BACKWARD,
    COMBINE,
    COMBINE_BACKWARD,
    PRODUCT,
    GEMM,
    GEMM_BACKWARD,
    ACTIVATION,
    ACTIVATION_BACKWARD,
    EXPERTS,
    EXPERTS_BACKWARD,
    LAYER,
    LAYER_BACKWARD,
    CALL_KINDS
} call_kind;

typedef struct calls {
    moe_context context;
    moe_routing routing;
    moe_capacity capacity;
    moe_activation activation;
    moe_plan plan;
    moe_projection router, gate_up, down;
    moe_projection_grads router_grads, gate_up_grads, down_grads;
    moe_mlp mlp;
    moe_mlp_grads mlp_grads;

    moe_route_args route;
    moe_route_grads route_grads;
    moe_losses_args losses;
    moe_losses_grads losses_grads;
    moe_bias_args bias;
    moe_plan_args plan_args;
    moe_tiles_args tiles;
    moe_blocks_args blocks;
    moe_dispatch_args dispatch;
    moe_dispatch_grads dispatch_grads;
    moe_combine_args combine;
    moe_combine_grads combine_grads;
    moe_product_args product;
    moe_gemm_args gemm;
    moe_gemm_grads gemm_grads;
    moe_activation_args activate;
    moe_activation_grads activate_grads;
    moe_experts_args experts;
    moe_experts_grads experts_grads;
    moe_layer_args layer;
    moe_layer_grads layer_grads;
} calls;

/* The calls that the functions below set up and make. */
extern calls the;

/* cmocka's group fixtures: they open the CPU and take the memory that all operands lie in. */
int calls_open(void **state);
int calls_close(void **state);

/* Small fp32 calls, with the same arbitrary contents in every operand each time. */
void calls_reset(void);
void calls_reset_to(call_shape shape);
/* The small calls on another device, in `memory`, to which the caller copies calls_arena(). */
void calls_reset_on(moe_device *other, void *memory);
/* Calls of any size with null handles, for measuring. */
void calls_reset_shapes(call_shape shape);

moe_status calls_make(call_kind kind);
moe_sizes calls_measure(call_kind kind);
uint64_t calls_checksum(void); /* of every operand, the workspace and `saved` */
moe_buffer calls_arena(void);  /* the memory that those lie in */

/* The all-to-all of a single rank. */
const char *calls_copy_to_self(void *user, void *stream, const moe_transfer *transfers,
                               int32_t count);

/* The call must be refused as invalid, with `name` in its message, and must write nothing. */
void expect_refusal(call_kind kind, const char *name);

#endif
