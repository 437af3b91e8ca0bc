/* Bad options and buffers are refused by name, and structs can grow. */
#include "calls.h"

#include <math.h>
#include <string.h>

/* Makes the call once with `change` applied to fresh arguments. */
#define REFUSED(kind, name, change) (calls_reset(), (change), expect_refusal(kind, name))

static void bad_routing(void **state)
{
    (void)state;
    moe_routing *r = &the.routing;
    REFUSED(ROUTE, "routing", the.route.routing = NULL);
    REFUSED(ROUTE, "top_k", r->top_k = 0);
    REFUSED(ROUTE, "top_k", r->top_k = 5);
    REFUSED(ROUTE, "score", r->score = 4);
    REFUSED(ROUTE, "weighting", r->weighting = -1);
    REFUSED(ROUTE, "order", r->order = 2);
    REFUSED(ROUTE, "scale", r->scale = NAN);
    REFUSED(ROUTE, "groups", r->groups = 3);
    REFUSED(ROUTE, "keep_groups", (r->groups = 2, r->keep_groups = 3));
    REFUSED(ROUTE, "group_score", (r->groups = 4, r->keep_groups = 2));
    REFUSED(ROUTE, "top_k", (r->groups = 4, r->group_score = MOE_GROUP_MAX));
    REFUSED(ROUTE, "routing.bias", r->bias = the.plan.counts);
    REFUSED(ROUTE, "given_ids", r->given_ids = the.route_grads.d_weights);
    REFUSED(ROUTE, "live_tokens", the.route.live_tokens = the.losses.z_loss);
    REFUSED(LAYER, "top_k", r->top_k = 5);
    REFUSED(LOSSES, "top_k", the.losses.top_k = 0);
    REFUSED(BIAS, "rate", the.bias.rate = INFINITY);
}

/* A later call of backward, which has d_z in place of d_y. */
static void resume(void)
{
    the.experts_grads.d_z = the.layer_grads.d_z = the.activate_grads.d_z;
    the.experts_grads.d_y = the.layer_grads.d_y = (moe_tensor){0};
}

static void bad_stages(void **state)
{
    (void)state;
    const moe_tensor none = {0};
    moe_experts_grads *e = &the.experts_grads;
    moe_layer_grads *l = &the.layer_grads;
    REFUSED(EXPERTS_BACKWARD, "d_z", e->d_z = the.activate.a);
    REFUSED(LAYER_BACKWARD, "d_z", l->d_z = the.activate.a);
    REFUSED(EXPERTS_BACKWARD, "overlaps saved",
            (e->d_z = the.activate.z, e->d_z.memory = the.experts.saved.memory));
    REFUSED(EXPERTS_BACKWARD, "d_weights: needs d_y", resume());
    REFUSED(EXPERTS_BACKWARD, "experts.down: needs d_y", (resume(), e->d_weights = none));
    REFUSED(LAYER_BACKWARD, "d_x: needs d_y", resume());
    REFUSED(LAYER_BACKWARD, "router: needs d_y", (resume(), l->d_x = none));
    REFUSED(LAYER_BACKWARD, "experts.down: needs d_y", (resume(), l->d_x = none, l->router = NULL));
}

static void bad_plans(void **state)
{
    (void)state;
    REFUSED(PLAN, "plan", the.plan_args.plan = NULL);
    REFUSED(PLAN, "capacity.rows", the.capacity.rows = 0);
    REFUSED(PLAN, "capacity.keep", the.capacity.keep = 3);
    REFUSED(PLAN, "weights", the.capacity.keep = MOE_KEEP_LARGEST_WEIGHT);
    REFUSED(PLAN, "padded", (the.plan.padded = 1, the.plan_args.capacity = NULL));
    REFUSED(PLAN, "expert_map", the.plan_args.expert_map = the.bias.bias);
    REFUSED(TILES, "block", the.tiles.block = 24);
    REFUSED(TILES, "block", the.tiles.block = 8);
    REFUSED(BLOCKS, "block", the.blocks.block = 0);
    REFUSED(GEMM, "padded", the.plan.padded = 1);
    REFUSED(GEMM, "in_at", the.gemm.in_at = 3);
    REFUSED(GEMM, "out_at", the.gemm.out_at = MOE_AT_TOKEN);
    REFUSED(GEMM, "row_to_slot", the.plan.row_to_slot.dtype = 0);
}

/* `down` in FP8 with one block for each expert, borrowing the memory of other inputs. */
static void quantise_down(void)
{
    the.down.scales = the.gate_up.weight;
    the.down.scales.shape[1] = the.down.scales.shape[2] = 1;
    the.down.weight.dtype = MOE_E4M3;
}

static void bad_quantised_weights(void **state)
{
    (void)state;
    moe_projection *p = &the.down;
    calls_reset();
    quantise_down();
    assert_int_equal(calls_make(EXPERTS), MOE_OK);
    expect_refusal(EXPERTS_BACKWARD, "down.d_weight: a quantised weight has no gradient");
    REFUSED(EXPERTS, "down.scales", p->block_in = 32);
    REFUSED(EXPERTS, "down.block_out", (quantise_down(), p->block_out = -1));
    REFUSED(EXPERTS, "down.block_in", (quantise_down(), p->block_in = 48));
    REFUSED(
        EXPERTS, "whole blocks of 32",
        (p->weight = moe_tensor_3d(p->weight.memory, MOE_E2M1, 4, 8, 5), p->weight.stride[1] = 6));
    REFUSED(EXPERTS, "even strides", (p->weight.dtype = MOE_E2M1, p->weight.stride[0] |= 1));
    REFUSED(EXPERTS, "down.format: unknown value 999", (quantise_down(), p->format = 999));
    REFUSED(EXPERTS, "down.reserved", p->reserved = 1);
    REFUSED(EXPERTS, "down.weight: expected e2m1 or uint8, got e4m3",
            (quantise_down(), p->format = MOE_FORMAT_NVFP4));
    REFUSED(EXPERTS, "down.zero_points: expected none for a weight in fp8",
            (quantise_down(), p->zero_points = p->scales));
    REFUSED(EXPERTS, "down.tensor_scale: the weight is not quantised", p->tensor_scale = p->weight);
    REFUSED(EXPERTS, "got uint8", p->weight.dtype = MOE_U8);
    REFUSED(EXPERTS, "down.lora_b", p->lora_a = p->weight);
    REFUSED(EXPERTS_BACKWARD, "d_lora_a", the.down_grads.d_lora_a = the.down_grads.d_weight);
    REFUSED(LAYER, "router: expected a plain weight",
            (the.router.lora_a = the.router.lora_b = the.router.weight,
             the.router.lora_b.shape[1] = the.router.weight.shape[0]));
}

static void bad_experts(void **state)
{
    (void)state;
    moe_activation *a = &the.activation;
    REFUSED(ACTIVATION, "function", a->function = 5);
    REFUSED(ACTIVATION, "gating", a->gating = 3);
    REFUSED(ACTIVATION, "alpha", a->alpha = -1);
    REFUSED(ACTIVATION, "alpha", (a->function = MOE_GELU, a->alpha = 2));
    REFUSED(ACTIVATION, "limit", a->limit = NAN);
    REFUSED(ACTIVATION, "limit", (a->gating = MOE_GATE_NONE, a->limit = 7));
    REFUSED(ACTIVATION, "z", the.activate.z.shape[1]--);
    REFUSED(EXPERTS, "experts", the.experts.experts = NULL);
    REFUSED(EXPERTS, "experts.down", the.mlp.down = NULL);
    REFUSED(EXPERTS, "experts.gate_up.weight", the.gate_up.weight.shape[1]--);
    REFUSED(EXPERTS, "experts.gate_up.weight", the.gate_up.weight.shape[2]--);
    REFUSED(EXPERTS, "experts.down.weight", the.down.weight.shape[0]--);
    REFUSED(EXPERTS, "experts.down.weight", the.down.weight.dtype = MOE_F64);
    REFUSED(EXPERTS, "experts.up", (the.mlp.up = &the.gate_up, a->gating = MOE_GATE_INTERLEAVED));
    REFUSED(EXPERTS, "ids", the.experts.ids.shape[0]--);
    REFUSED(EXPERTS_BACKWARD, "d_bias", the.down.bias.dtype = 0);
    REFUSED(LAYER, "router", the.layer.router = NULL);
    REFUSED(LAYER, "shared.gate_up.weight", the.layer.shared = &the.mlp);
    REFUSED(LAYER, "shared_gate", the.layer.shared_gate = &the.router);
    REFUSED(LAYER_BACKWARD, "shared", the.layer_grads.shared = &the.mlp_grads);
}

static void bad_buffers(void **state)
{
    (void)state;
    moe_buffer *workspace = &the.context.workspace;
    for (call_kind kind = EXPERTS; kind <= LAYER_BACKWARD; kind++) {
        moe_buffer *saved = kind < LAYER ? &the.experts.saved : &the.layer.saved;
        REFUSED(kind, "workspace", workspace->bytes = 1);
        REFUSED(kind, "workspace", workspace->bytes = -1);
        REFUSED(kind, "workspace", workspace->memory = NULL);
        REFUSED(kind, "workspace", workspace->offset = 16);
        REFUSED(kind, "saved", saved->bytes = calls_measure(kind).saved - 1);
        REFUSED(kind, "saved", saved->offset = 16);
    }
    REFUSED(EXPERTS_BACKWARD, "workspace",
            workspace->bytes = calls_measure(EXPERTS_BACKWARD).workspace - 1);
    REFUSED(EXPERTS_BACKWARD, "saved", the.experts.saved = (moe_buffer){0});
}

static void bad_contexts(void **state)
{
    (void)state;
    for (call_kind kind = ROUTE; kind < CALL_KINDS; kind++) {
        REFUSED(kind, "context.size", the.context.size = 0);
        REFUSED(kind, "context.device", the.context.device = NULL);
        REFUSED(kind, "context.flags", the.context.flags = 1u << 31);
        REFUSED(kind, "context.threads", the.context.threads = -1);
        REFUSED(kind, "context.multiprocessors", the.context.multiprocessors = -1);
    }
    calls_reset();
    assert_int_equal(moe_experts_forward(NULL, &the.experts), MOE_ERROR_INVALID);
    assert_int_equal(moe_experts_forward(&the.context, NULL), MOE_ERROR_INVALID);
    assert_int_equal(moe_layer_backward(&the.context, &the.layer, NULL), MOE_ERROR_INVALID);
    assert_non_null(strstr(moe_error_get(), "grads"));
}

static void every_struct_needs_its_size(void **state)
{
    (void)state;
    REFUSED(LAYER, "args.size", the.layer.size = 0);
    REFUSED(LAYER, "args.size", the.layer.size = UINT64_MAX);
    REFUSED(LAYER, "routing.size", the.routing.size = 0);
    REFUSED(LAYER, "router.size", the.router.size = 0);
    REFUSED(LAYER, "experts.size", the.mlp.size = 0);
    REFUSED(LAYER, "activation.size", the.activation.size = 0);
    REFUSED(LAYER_BACKWARD, "grads.size", the.layer_grads.size = 0);
    REFUSED(LAYER_BACKWARD, "down.size", the.down_grads.size = 0);
    REFUSED(PLAN, "plan.size", the.plan.size = 0);
    REFUSED(PLAN, "capacity.size", the.capacity.size = 0);
    REFUSED(LAYER, "reserved", the.layer.reserved = 1);
    REFUSED(ROUTE, "reserved", the.routing.reserved = 1);
    REFUSED(PLAN, "reserved", the.plan.reserved = 1);
}

static uint64_t result_with(const moe_activation *activation)
{
    calls_reset();
    the.activate.activation = activation;
    assert_int_equal(calls_make(ACTIVATION), MOE_OK);
    return calls_checksum();
}

static void structs_of_other_versions(void **state)
{
    (void)state;
    struct {
        moe_activation known;
        uint64_t future;
    } newer = {{.size = sizeof newer}};
    const moe_activation older = {.size = offsetof(moe_activation, limit), .limit = 0.25};
    const moe_activation current = {.size = sizeof current, .limit = 0.25};
    assert_true(result_with(&newer.known) == result_with(NULL));
    assert_true(result_with(&older) == result_with(NULL));
    assert_true(result_with(&current) != result_with(NULL));
    newer.future = 1;
    REFUSED(ACTIVATION, "activation", the.activate.activation = &newer.known);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(bad_routing),
                                       cmocka_unit_test(bad_plans),
                                       cmocka_unit_test(bad_stages),
                                       cmocka_unit_test(bad_experts),
                                       cmocka_unit_test(bad_quantised_weights),
                                       cmocka_unit_test(bad_buffers),
                                       cmocka_unit_test(bad_contexts),
                                       cmocka_unit_test(every_struct_needs_its_size),
                                       cmocka_unit_test(structs_of_other_versions)};
    return cmocka_run_group_tests(tests, calls_open, calls_close);
}
