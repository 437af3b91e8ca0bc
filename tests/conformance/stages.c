/* Backward in several calls, which pass d_z on: each result has the bits that one call gave. */
#include "block.h"
#include "cases.h"

#include <string.h>

static operand d_z_output(check *c, const mlp *m, model_shape s)
{
    const bool is_gated = m->options.activation.gating != MOE_GATE_NONE;
    c->stage = "in several calls";
    return output(c, "d_z", c->dtype, dims2(s.tokens * s.top_k, s.width * (is_gated ? 2 : 1)),
                  DENSE);
}

/* A copy, of just the bytes that a later call may read. */
static moe_buffer without_z(check *c, moe_buffer saved, operand d_z)
{
    const int64_t bytes =
        saved.bytes - d_z.host.shape[0] * d_z.host.shape[1] * ref_element_bytes(c->dtype);
    const block *whole = c->blocks;
    while (whole->device != saved.memory)
        whole = whole->next;
    const block *part = block_new(c, "saved without z", BLOCK_INPUT, bytes);
    memcpy(part->image + GUARD_BYTES, whole->image + GUARD_BYTES, (size_t)bytes);
    return (moe_buffer){part->device, GUARD_BYTES, bytes};
}

static operand another(check *c, operand first, layout order)
{
    return output(c, first.name, first.host.dtype, dims2(first.host.shape[0], first.host.shape[1]),
                  order);
}

static moe_mlp_grads ask_down(check *c, mlp *m)
{
    gradient_picker all = {ALL_GRADIENTS, 0};
    return (moe_mlp_grads){.size = sizeof(moe_mlp_grads),
                           .down = projection_ask(c, &m->down, &all)};
}

static moe_mlp_grads ask_gate_up(check *c, mlp *m)
{
    gradient_picker all = {ALL_GRADIENTS, 0};
    moe_mlp_grads grads = {.size = sizeof grads};
    grads.gate_up = projection_ask(c, &m->gate_up, &all);
    grads.up = projection_ask(c, &m->up, &all);
    return grads;
}

static void expect_same(check *c, operand got, operand want)
{
    if (want.name)
        expect_same_bits(c, want.name, got.host, want.host);
}

/* Sums start from new random values each time, so only the oracle can judge them. */
static void expect_same_gradients(check *c, const mlp *got, const mlp *want)
{
    const projection *const pairs[][2] = {
        {&got->gate_up, &want->gate_up}, {&got->up, &want->up}, {&got->down, &want->down}};
    for (size_t i = 0; i < COUNT(pairs) && !got->options.parameters.accumulate; i++) {
        expect_same(c, pairs[i][0]->d_weight, pairs[i][1]->d_weight);
        expect_same(c, pairs[i][0]->d_bias, pairs[i][1]->d_bias);
        expect_same(c, pairs[i][0]->d_lora_a, pairs[i][1]->d_lora_a);
        expect_same(c, pairs[i][0]->d_lora_b, pairs[i][1]->d_lora_b);
    }
}

void experts_in_stages(check *c, const experts_case *row, moe_experts_args args, mlp *m,
                       operand d_y, operand d_x, operand d_weights)
{
    const mlp whole = *m;
    const operand d_z = d_z_output(c, m, row->shape);
    const operand new_d_weights = another(c, d_weights, row->slot_layout);
    moe_mlp_grads parameters = ask_down(c, m);
    moe_experts_grads grads = {sizeof grads, &parameters, d_y.device,
                               .d_weights = new_d_weights.device, .d_z = d_z.device};
    /* The gradient of a weight on the input changes how d_x is rounded. */
    operand new_d_x = row->weight_on_input ? another(c, d_x, ROWS) : (operand){0};
    grads.d_x = new_d_x.device;
    RUN(c, moe_experts_backward(&c->context, &args, &grads));

    args.saved = without_z(c, args.saved, d_z);
    if (!row->weight_on_input) {
        new_d_x = another(c, d_x, ROWS);
        grads = (moe_experts_grads){sizeof grads, .d_x = new_d_x.device, .d_z = d_z.device};
        RUN(c, moe_experts_backward(&c->context, &args, &grads));
    }
    parameters = ask_gate_up(c, m);
    grads = (moe_experts_grads){sizeof grads, &parameters, .d_z = d_z.device};
    RUN(c, moe_experts_backward(&c->context, &args, &grads));
    expect_same(c, new_d_x, d_x);
    expect_same(c, new_d_weights, d_weights);
    expect_same_gradients(c, m, &whole);
}

void layer_in_stages(check *c, const layer_case *row, moe_layer_args args, mlp *m,
                     moe_layer_grads given, operand d_x)
{
    const mlp whole = *m;
    const operand d_z = d_z_output(c, m, row->shape);
    const operand new_d_x = another(c, d_x, ROWS);
    moe_mlp_grads parameters = ask_down(c, m);
    moe_layer_grads grads = {sizeof grads,          .experts = &parameters,
                             .d_y = given.d_y,      .d_logits = given.d_logits,
                             .d_x = new_d_x.device, .d_z = d_z.device};
    RUN(c, moe_layer_backward(&c->context, &args, &grads));

    args.saved = without_z(c, args.saved, d_z);
    parameters = ask_gate_up(c, m);
    grads = (moe_layer_grads){sizeof grads, .experts = &parameters, .d_z = d_z.device};
    RUN(c, moe_layer_backward(&c->context, &args, &grads));
    expect_same(c, new_d_x, d_x);
    expect_same_gradients(c, m, &whole);
}
