#include "parameters.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

enum { SAMPLED_TOKENS = 8, SAMPLED_UNITS = 4, NAME_BYTES = 48 };

static const char *joined(const char *first, const char *second)
{
    char *name = ref_allocate(NAME_BYTES);
    snprintf(name, NAME_BYTES, "%s%s", first, second);
    return name;
}

bool next_gradients(check *c, gradient_picker *picker, unsigned extras)
{
    if (picker->offered == 0)
        return true;
    const bool more = extras & EACH_ALONE && ++picker->only < picker->offered;
    picker->offered = 0;
    c->stage = more ? "one gradient alone" : NULL;
    return more;
}

bool pick_gradient(gradient_picker *picker)
{
    return picker->offered++ == picker->only || picker->only == ALL_GRADIENTS;
}

bool check_is_cpu(check *c)
{
    moe_device_info info = {.size = sizeof info};
    check_status(c, "moe_device_describe", moe_device_describe(c->device, &info));
    return strcmp(info.backend, "cpu") == 0;
}

static void draw_adapter(check *c, const projection *p, double amplitude, double step)
{
    const double reach = sqrt((p->options.dense_adapter ? 3. : 1.) / p->options.rank);
    const bool is_sparse = step != 0 && !p->options.dense_adapter;
    draw_around_zero(c, p->lora_a.host, amplitude, step);
    draw_around_zero(c, p->lora_b.host, reach, step);
    if (check_has_tails(c))
        check_width(c, p->options.rank);
    if (!is_sparse)
        return;
    /* Both products are exact in 16 bits if each row of lora_a picks two inputs, and lora_b is in
     * sixteenths. So z is that of the merged weight. */
    const moe_tensor a = ref_as_3d(p->lora_a.host);
    fill_with(a, 0);
    for (int64_t pick = 0; pick < 2 * a.shape[0] * a.shape[1]; pick++) {
        const moe_tensor row =
            ref_select(ref_select(a, pick / 2 / a.shape[1]), pick / 2 % a.shape[1]);
        ref_set(&row, draw_below(c, row.shape[0]) * row.stride[0], pick % 2 ? 1 : -1);
    }
    draw_between(c, p->lora_b.host, -0.09, 0.09, 1. / 16);
}

projection projection_new(check *c, const char *name, parameter_options options, extent shape,
                          double deviation, double step)
{
    const moe_dtype dtype = options.dtype ? options.dtype : c->dtype;
    const double amplitude = 1.5 * deviation / sqrt((double)shape.size[shape.rank - 1]);
    projection p = {.options = options};
    if (dtype != c->dtype || (options.format && dtype == MOE_F32))
        c->may_decline = !check_is_cpu(c);
    moe_projection host = {0};
    p.call.size = sizeof p.call;
    if (options.format) {
        draw_quantised(c, joined(name, ".weight"), options, shape, amplitude, &p.call, &host);
    } else {
        p.weight = input(c, joined(name, ".weight"), dtype, shape, options.layout);
        draw_around_zero(c, p.weight.host, amplitude, step);
        p.call.weight = p.weight.device;
        host.weight = p.weight.host;
    }
    if (options.rank) {
        extent a = shape;
        extent b = shape;
        a.size[shape.rank - 2] = b.size[shape.rank - 1] = options.rank;
        p.lora_a = input(c, joined(name, ".lora_a"), dtype, a, options.layout);
        p.lora_b = input(c, joined(name, ".lora_b"), dtype, b, options.layout);
        draw_adapter(c, &p, amplitude, step);
        p.call.lora_a = p.lora_a.device;
        p.call.lora_b = p.lora_b.device;
    }
    p.plain = ref_decoded_weight(host);
    if (options.bias) {
        shape.rank--;
        p.bias = input(c, joined(name, ".bias"), options.bias == FP32_BIAS ? check_real(c) : dtype,
                       shape, options.layout == SPREAD ? SPREAD : ROWS);
        draw_around_zero(c, p.bias.host, deviation / 2, step);
    }
    p.call.bias = p.bias.device;
    return p;
}

static moe_tensor with_experts(const projection *p, moe_tensor tensor)
{
    return p->plain.rank == 2 ? ref_stack(tensor) : tensor;
}

static operand gradient_new(check *c, const projection *p, operand of, layout order,
                            moe_tensor *initial)
{
    const extent shape = {of.host.rank, {of.host.shape[0], of.host.shape[1], of.host.shape[2]}};
    const operand made =
        output(c, joined("gradient of ", of.name),
               p->options.fp32_grads ? check_real(c) : of.host.dtype, shape, order);
    if (p->options.accumulate) {
        draw_between(c, made.host, -2, 2, 0);
        const ref_matrix copy = ref_load(made.host);
        const moe_tensor t = ref_as_3d(made.host);
        *initial = moe_tensor_3d(copy.value, MOE_F64, t.shape[0], t.shape[1], t.shape[2]);
        while (initial->rank > made.host.rank)
            *initial = ref_select(*initial, 0);
        *initial = with_experts(p, *initial);
    }
    return made;
}

const moe_projection_grads *projection_ask(check *c, projection *p, gradient_picker *picker)
{
    const layout own = p->options.layout;
    const layout order = !p->options.other_grad_layout ? own : own == ROWS ? COLUMNS : ROWS;
    p->d_weight = p->d_bias = p->d_lora_a = p->d_lora_b = (operand){0};
    if (p->weight.host.dtype && pick_gradient(picker))
        p->d_weight = gradient_new(c, p, p->weight, order, &p->initial.weight);
    if (p->bias.host.dtype && pick_gradient(picker))
        p->d_bias = gradient_new(c, p, p->bias, own == SPREAD ? SPREAD : ROWS, &p->initial.bias);
    if (p->lora_a.host.dtype && pick_gradient(picker))
        p->d_lora_a = gradient_new(c, p, p->lora_a, order, &p->initial_lora_a);
    if (p->lora_b.host.dtype && pick_gradient(picker))
        p->d_lora_b = gradient_new(c, p, p->lora_b, order, &p->initial_lora_b);
    p->call_grads = (moe_projection_grads){.size = sizeof p->call_grads,
                                           .accumulate = p->options.accumulate,
                                           .d_weight = p->d_weight.device,
                                           .d_bias = p->d_bias.device,
                                           .d_lora_a = p->d_lora_a.device,
                                           .d_lora_b = p->d_lora_b.device};
    return p->d_weight.name || p->d_bias.name || p->d_lora_a.name || p->d_lora_b.name
               ? &p->call_grads
               : NULL;
}

ref_projection projection_view(const projection *p)
{
    return (ref_projection){with_experts(p, p->plain), with_experts(p, p->bias.host),
                            with_experts(p, p->lora_a.host), with_experts(p, p->lora_b.host)};
}

static ref_projection gradients_view(const projection *p)
{
    return (ref_projection){with_experts(p, p->d_weight.host), with_experts(p, p->d_bias.host)};
}

static void expect_gradient(check *c, const char *name, moe_tensor got, moe_tensor initial,
                            ref_matrix want, double bound)
{
    if (!got.dtype || !want.value)
        return;
    if (initial.dtype) {
        const ref_matrix sum = ref_load(initial);
        ref_add(sum, want);
        want = sum;
    }
    expect_within(c, name, got, want, BY_ROW, fmax(bound, accuracy_bound(got.dtype)));
}

static void expect_gradients(check *c, const projection *p, ref_projection got,
                             ref_projection initial, ref_projection_grads want, double bound)
{
    expect_gradient(c, p->d_weight.name, got.weight, initial.weight, want.d_weight, bound);
    expect_gradient(c, p->d_bias.name, got.bias, initial.bias, want.d_bias, bound);
}

/* Checks the rows of d_lora_b that make one part of the outputs, and adds that part to `sum`. */
static void expect_adapter_part(check *c, const projection *p, moe_gating gating, int part,
                                ref_matrix d_weight, ref_adapter_grads *sum, double bound)
{
    const moe_tensor lora_b = ref_gated_part(with_experts(p, p->lora_b.host), 1, gating, part);
    if (!lora_b.dtype || !d_weight.value)
        return;
    ref_adapter_add(sum, with_experts(p, p->lora_a.host), lora_b, d_weight);
    expect_gradient(c, p->d_lora_b.name,
                    ref_gated_part(with_experts(p, p->d_lora_b.host), 1, gating, part),
                    ref_gated_part(p->initial_lora_b, 1, gating, part), sum->d_lora_b, bound);
}

/* `want` has the weight's gradient for each part of the outputs: gate and up, or just one. */
static void expect_adapter(check *c, const projection *p, moe_gating gating,
                           const ref_projection_grads *want, double bound)
{
    ref_adapter_grads sum = {0};
    for (int part = 0; part < (gating == MOE_GATE_NONE ? 1 : 2); part++)
        expect_adapter_part(c, p, gating, part, want[part].d_weight, &sum, bound);
    expect_gradient(c, p->d_lora_a.name, with_experts(p, p->d_lora_a.host), p->initial_lora_a,
                    sum.d_lora_a, bound);
}

void projection_expect(check *c, const projection *p, ref_projection_grads want, double bound)
{
    expect_adapter(c, p, MOE_GATE_NONE, &want, bound);
    expect_gradients(c, p, gradients_view(p), p->initial, want, bound);
}

static extent weight_shape(int64_t experts, int64_t out, int64_t in)
{
    return experts ? dims3(experts, out, in) : dims2(out, in);
}

/* A benchmark too wants values with all their bits in use, though it draws them uniformly. */
static bool is_on_grid(const check *c)
{
    return !c->dense && !c->observer;
}

static double grid(const check *c, double step)
{
    return is_on_grid(c) ? step : 0;
}

double product_bound(const check *c, parameter_options options)
{
    const bool rounds_weights = options.format && !has_exact_values(c, options);
    const bool rounds_adapter = options.rank && (options.dense_adapter || !is_on_grid(c));
    return accuracy_bound(rounds_weights || rounds_adapter ? c->dtype : check_real(c));
}

static parameter_options in_format(parameter_options options, moe_format format)
{
    if (format) {
        options.format = format;
        options.scales = options.block[0] = options.block[1] = options.zero_points = 0;
    }
    return options;
}

mlp *mlp_new(check *c, bool shared, mlp_options options, int64_t experts, int64_t hidden,
             int64_t width)
{
    const char *prefix = shared ? "shared." : "";
    const moe_activation *act = &options.activation;
    const bool fused = act->gating != MOE_GATE_NONE && !options.two_tensors;
    /* Half the limit puts a few percent of z beyond the clamp. */
    const double deviation = act->limit != 0 && !c->observer ? act->limit / 2 : 1.2;
    mlp *m = ref_allocate(sizeof(mlp));
    m->options = options;
    m->options.activation.size = sizeof(moe_activation);
    parameter_options gate = options.parameters;
    gate.rank = options.bare_gate ? 0 : gate.rank;
    m->gate_up = projection_new(c, joined(prefix, "gate_up"), gate,
                                weight_shape(experts, fused ? 2 * width : width, hidden), deviation,
                                grid(c, 1. / 64));
    if (options.two_tensors)
        m->up = projection_new(c, joined(prefix, "up"),
                               in_format(options.parameters, options.up_format),
                               weight_shape(experts, width, hidden), deviation, grid(c, 1. / 64));
    m->down = projection_new(c, joined(prefix, "down"),
                             in_format(options.parameters, options.down_format),
                             weight_shape(experts, hidden, width), 1, 0);
    const bool swiglu = act->function == MOE_SILU && act->gating == MOE_GATE_HALVES &&
                        act->alpha == 0 && act->limit == 0 && act->up_offset == 0;
    m->call = (moe_mlp){sizeof m->call, &m->gate_up.call, options.two_tensors ? &m->up.call : NULL,
                        &m->down.call, swiglu ? NULL : &m->options.activation};
    const bool is_exact =
        is_on_grid(c) && !(options.parameters.rank && options.parameters.dense_adapter);
    m->slack = is_exact ? 0 : product_bound(c, options.parameters);
    m->bound = accuracy_bound(c->dtype);
    check_width(c, hidden);
    check_width(c, width);
    return m;
}

const moe_mlp_grads *mlp_ask(check *c, mlp *m, gradient_picker *picker)
{
    moe_mlp_grads *grads = &m->call_grads;
    grads->size = sizeof *grads;
    grads->gate_up = projection_ask(c, &m->gate_up, picker);
    grads->up = projection_ask(c, &m->up, picker);
    grads->down = projection_ask(c, &m->down, picker);
    return grads->gate_up || grads->up || grads->down ? grads : NULL;
}

static moe_tensor sample(moe_tensor tensor, int dimension, int64_t count)
{
    const int64_t last = tensor.shape[dimension] - 1;
    const int64_t step = last / (count - 1);
    return step < 1 ? tensor : ref_slice(tensor, dimension, last - step * (count - 1), count, step);
}

ref_matrix load_tokens(moe_tensor host, int64_t live, bool few)
{
    return ref_load(few ? sample(host, 0, SAMPLED_TOKENS) : first_rows(host, live));
}

void expect_tokens(check *c, operand got, ref_matrix want, bool few)
{
    if (got.name)
        expect_close(c, got.name, few ? sample(got.host, 0, SAMPLED_TOKENS) : got.host, want,
                     BY_TOKEN);
}

void expect_slots(check *c, operand got, ref_matrix want, bool few)
{
    const bool was_narrow = c->narrow;
    if (check_has_tails(c))
        check_width(c, want.columns);
    expect_tokens(c, got, want, few);
    c->narrow = was_narrow;
}

static const projection *holder_of(const mlp *m, int part)
{
    return part == REF_DOWN                           ? &m->down
           : part == REF_UP && m->options.two_tensors ? &m->up
                                                      : &m->gate_up;
}

/* The gate, up or down part of tensors that are shaped as the projection which holds it. */
static ref_projection part_of(const mlp *m, ref_projection whole, int part, bool few_units)
{
    if (part != REF_DOWN && !m->options.two_tensors) {
        whole.weight = ref_gated_part(whole.weight, 1, m->options.activation.gating, part);
        whole.bias = ref_gated_part(whole.bias, 1, m->options.activation.gating, part);
        whole.lora_b = ref_gated_part(whole.lora_b, 1, m->options.activation.gating, part);
    }
    if (few_units) {
        whole.weight = sample(whole.weight, part == REF_DOWN ? 2 : 1, SAMPLED_UNITS);
        whole.bias = part == REF_DOWN ? whole.bias : sample(whole.bias, 1, SAMPLED_UNITS);
    }
    return whole;
}

ref_mlp mlp_view(const mlp *m, bool few_units)
{
    ref_mlp view = {.activation = m->options.activation, .slack = m->slack, .bound = m->bound};
    for (int part = 0; part < REF_PARTS; part++)
        view.part[part] = part_of(m, projection_view(holder_of(m, part)), part, few_units);
    return view;
}

void mlp_expect(check *c, const mlp *m, const ref_projection_grads *want, bool few_units)
{
    const double bound = accuracy_bound(c->dtype);
    const moe_gating gating = m->options.two_tensors ? MOE_GATE_NONE : m->options.activation.gating;
    expect_adapter(c, &m->gate_up, gating, &want[REF_GATE], bound);
    expect_adapter(c, &m->up, MOE_GATE_NONE, &want[REF_UP], bound);
    expect_adapter(c, &m->down, MOE_GATE_NONE, &want[REF_DOWN], bound);
    for (int part = 0; part < REF_PARTS; part++) {
        const projection *p = holder_of(m, part);
        expect_gradients(c, p, part_of(m, gradients_view(p), part, few_units),
                         part_of(m, p->initial, part, few_units), want[part], bound);
    }
}

operand tokens_new(check *c, int64_t tokens, int64_t hidden)
{
    const operand x = input(c, "x", c->dtype, dims2(tokens, hidden), ROWS);
    draw_around_zero(c, x.host, 2, grid(c, 1. / 8));
    return x;
}
