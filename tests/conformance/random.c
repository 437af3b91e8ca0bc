/* Cases whose shapes, strides, options and routing are drawn from their name, which holds a seed.
 * Each draw is a statement of its own, as compilers differ on the order within an expression. */
#include "cases.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

static bool one_in(check *c, int64_t odds)
{
    return draw_below(c, odds) == 0;
}

/* Every order of magnitude is as likely, and one draw in four lies at a tile's edge. */
static int64_t draw_count(check *c, int64_t most)
{
    int64_t count = (int64_t)pow((double)most + 1, draw_unit(c));
    if (count >= 16 && one_in(c, 4))
        count = ((int64_t)1 << ilogb((double)count)) + draw_below(c, 3) - 1;
    return count < most ? count : most;
}

/* `whole` widths are the ones that matrix tiers take. */
static int64_t draw_width(check *c, bool whole)
{
    return whole ? 8 * draw_count(c, 90) : draw_count(c, 300);
}

static model_shape draw_shape(check *c, suite_size size)
{
    const double most_products = size == SMALL ? 1e6 : 3e7;
    const bool whole = !one_in(c, 3);
    model_shape s;
    do {
        s.tokens = draw_count(c, size == SMALL ? 200 : 3000);
        s.hidden = draw_width(c, whole);
        s.width = draw_width(c, whole);
        s.experts = draw_count(c, size == SMALL ? 20 : 300);
        s.top_k = (int32_t)draw_count(c, s.experts < 12 ? s.experts : 12);
    } while ((double)((s.tokens * s.top_k + 8 * s.experts) * (s.hidden + 8) * (s.width + 8)) >
             most_products);
    return s;
}

static id_pattern draw_pattern(check *c, model_shape s)
{
    static const id_pattern patterns[] = {UNIFORM, RAGGED, WILD, HOT, SKEWED};
    const id_pattern pattern = patterns[draw_below(c, COUNT(patterns))];
    return pattern == RAGGED && s.experts < 5 ? SKEWED : pattern;
}

static layout draw_layout(check *c)
{
    return one_in(c, 8) ? SPREAD : one_in(c, 2) ? COLUMNS : ROWS;
}

static int64_t draw_live(check *c, model_shape s)
{
    return one_in(c, 5) ? draw_below(c, s.tokens + 3) - 1 : 0;
}

static int32_t draw_capacity(check *c, model_shape s, moe_keep *keep)
{
    if (!one_in(c, 4))
        return 0;
    *keep = (moe_keep)draw_below(c, 3);
    return (int32_t)(1 + draw_below(c, 2 * s.tokens * s.top_k / s.experts + 1));
}

static parameter_options draw_parameters(check *c)
{
    parameter_options options = {draw_layout(c)};
    options.bias = one_in(c, 2) ? NO_BIAS : one_in(c, 3) ? FP32_BIAS : BIAS;
    options.fp32_grads = one_in(c, 3);
    options.accumulate = one_in(c, 4);
    options.other_grad_layout = one_in(c, 4);
    return options;
}

static void draw_adapter(check *c, parameter_options *options)
{
    options->rank = one_in(c, 5) ? (int32_t)draw_count(c, 32) : 0;
    options->dense_adapter = true;
}

static int64_t round_up(int64_t count, int64_t unit)
{
    return (count + unit - 1) / unit * unit;
}

static int64_t draw_any_format(check *c, parameter_options *options)
{
    int64_t count = 0;
    while (ref_formats[count].name)
        count++;
    const ref_format *format = &ref_formats[draw_below(c, count)];
    options->format = format->format;
    options->as_bytes = one_in(c, 2);
    options->zero_points =
        format->format >= MOE_FORMAT_UINT4 && format->format <= MOE_FORMAT_INT8 && one_in(c, 2);
    c->dense = true;
    return format->values;
}

/* Makes one weight in three quantised, and returns what its inputs must be a multiple of. */
static int64_t draw_format(check *c, parameter_options *options)
{
    static const struct {
        parameter_options options;
        int64_t unit;
    } formats[] = {{{.format = MOE_FORMAT_MXFP4}, 32},
                   {{.format = MOE_FORMAT_FP8}, 1},
                   {{.format = MOE_FORMAT_FP8}, 64},
                   {{.format = MOE_FORMAT_FP8, .block = {1, 32}}, 1},
                   {{.format = MOE_FORMAT_FP8, .block = {24, 192}}, 16}};
    if (c->dtype == MOE_F64 || !one_in(c, 3))
        return 1;
    if (one_in(c, 2))
        return draw_any_format(c, options);
    const int64_t pick = draw_below(c, COUNT(formats));
    options->format = formats[pick].options.format;
    memcpy(options->block, formats[pick].options.block, sizeof options->block);
    return formats[pick].unit;
}

/* Widens the shape to suit the format that is drawn, and returns what a width must be a multiple
 * of. */
static int64_t draw_weights(check *c, parameter_options *options, model_shape *s)
{
    const int64_t unit = draw_format(c, options);
    s->hidden = round_up(s->hidden, unit);
    s->width = round_up(s->width, unit);
    if (unit > 64) /* the shape may have grown a thousandfold */
        s->tokens = 1 + s->tokens / 32;
    return unit;
}

static mlp_options draw_mlp(check *c)
{
    mlp_options options = {draw_parameters(c)};
    moe_activation *act = &options.activation;
    act->function = one_in(c, 2) ? MOE_SILU : (moe_function)draw_below(c, MOE_RELU_SQUARED + 1);
    act->gating = (moe_gating)draw_below(c, MOE_GATE_NONE + 1);
    act->alpha = act->function == MOE_SILU && one_in(c, 3) ? 1.702 : 0;
    act->limit = act->gating != MOE_GATE_NONE && one_in(c, 3) ? 3 : 0;
    act->up_offset = act->gating != MOE_GATE_NONE && one_in(c, 3);
    options.two_tensors = act->gating == MOE_GATE_HALVES && one_in(c, 3);
    draw_adapter(c, &options.parameters);
    return options;
}

static moe_routing draw_routing(check *c, model_shape s)
{
    moe_routing routing = {.score = (moe_score)draw_below(c, MOE_SCORE_IDENTITY)};
    routing.weighting = one_in(c, 3) ? MOE_WEIGHTS_AS_SCORED : MOE_WEIGHTS_RENORMALIZED;
    routing.order = one_in(c, 3) ? MOE_ORDER_ID : MOE_ORDER_SCORE;
    routing.scale = one_in(c, 3) ? 2.5 : 0;
    const int64_t groups = 2 + draw_below(c, 7), kept = 1 + draw_below(c, groups);
    if (s.experts % groups == 0 && s.experts > groups && s.top_k <= kept * s.experts / groups) {
        routing.groups = (int32_t)groups;
        routing.keep_groups = (int32_t)kept;
        routing.group_score = one_in(c, 2) ? MOE_GROUP_MAX : MOE_GROUP_TOP2;
    }
    return routing;
}

/* So that a failure says what to make a row of. */
static void add_to_name(check *c, const char *operation, model_shape s)
{
    const size_t used = strlen(c->name);
    snprintf(c->name + used, sizeof c->name - used, " (%s, T %lld, H %lld, I %lld, E %lld, k %d)",
             operation, (long long)s.tokens, (long long)s.hidden, (long long)s.width,
             (long long)s.experts, s.top_k);
}

static void random_experts(check *c, model_shape s)
{
    experts_case row = {.shape = s, .ids = draw_pattern(c, s)};
    row.mlp = draw_mlp(c);
    draw_weights(c, &row.mlp.parameters, &row.shape);
    row.int64_ids = one_in(c, 2);
    row.weights_dtype = one_in(c, 4) ? c->dtype : 0;
    row.slot_layout = draw_layout(c);
    row.weight_on_input = one_in(c, 8);
    row.expert_map = one_in(c, 8);
    row.capacity = draw_capacity(c, s, &row.keep);
    row.live = draw_live(c, s);
    row.extras = one_in(c, 2) ? INFERENCE : one_in(c, 8) ? EACH_ALONE : 0;
    if (row.shape.tokens >= 40 && !row.capacity && !row.live && one_in(c, 3))
        row.extras |= INVARIANT;
    add_to_name(c, "experts", row.shape);
    experts_run(c, &row);
}

static void random_layer(check *c, model_shape s)
{
    layer_case row = {.shape = s, .routing = draw_routing(c, s)};
    row.mlp = draw_mlp(c);
    const int64_t unit = draw_weights(c, &row.mlp.parameters, &row.shape);
    row.router = draw_parameters(c);
    row.selection_bias = one_in(c, 3);
    row.given_ids = one_in(c, 6);
    row.int64_ids = one_in(c, 2);
    row.d_logits = one_in(c, 3);
    row.shared_width = one_in(c, 3) ? round_up(draw_width(c, s.width % 8 == 0), unit) : 0;
    row.shared_gate = row.shared_width && one_in(c, 2);
    row.capacity = draw_capacity(c, s, &row.keep);
    row.live = draw_live(c, s);
    row.extras = one_in(c, 2) ? INFERENCE : 0;
    add_to_name(c, "layer", row.shape);
    layer_run(c, &row);
}

static void random_gemm(check *c, model_shape s)
{
    static const moe_place places[] = {MOE_AT_ROW, MOE_AT_SLOT, MOE_AT_TOKEN};
    parameter_options parameters = draw_parameters(c);
    draw_weights(c, &parameters, &s);
    draw_adapter(c, &parameters);
    gemm_case row = {.shape = {s.tokens, s.hidden, s.width, s.experts, s.top_k},
                     .ids = draw_pattern(c, s),
                     .parameters = parameters};
    row.in_at = places[draw_below(c, 3)];
    row.out_at = places[draw_below(c, 2)];
    row.weights = one_in(c, 2);
    row.narrow_weights = one_in(c, 3);
    row.fp32_out = (HALVES >> c->dtype & 1) && one_in(c, 4);
    row.flags = one_in(c, 5) ? MOE_BATCH_INVARIANT : 0;
    add_to_name(c, "gemm", s);
    gemm_run(c, &row);
}

static void random_route(check *c, model_shape s)
{
    s.experts = draw_count(c, s.tokens < 100 ? 5000 : 600);
    s.top_k = (int32_t)draw_count(c, s.experts < 70 ? s.experts : 70);
    route_case row = {.shape = {s.tokens, s.experts, s.top_k}};
    if (one_in(c, 2))
        row.routing = draw_routing(c, s);
    row.selection_bias = one_in(c, 4);
    row.given_ids = one_in(c, 8);
    row.int64_ids = one_in(c, 2);
    row.narrow_weights = one_in(c, 4);
    row.slot_layout = draw_layout(c);
    row.step = one_in(c, 4) ? 0.25 : 0;
    row.live = draw_live(c, s);
    add_to_name(c, "route", s);
    route_run(c, &row);
}

static void random_plan(check *c, model_shape s)
{
    s.experts = s.top_k - 1 + draw_count(c, 3000);
    plan_case row = {.shape = {s.tokens, s.experts, s.top_k}, .ids = draw_pattern(c, s)};
    row.options.capacity = draw_capacity(c, s, &row.options.keep);
    row.options.padded = row.options.capacity && one_in(c, 2);
    row.hidden = s.hidden;
    row.int64_ids = one_in(c, 2);
    row.expert_map = one_in(c, 4);
    row.slot_layout = draw_layout(c);
    row.live = draw_live(c, s);
    add_to_name(c, "plan", s);
    plan_run(c, &row);
}

static void random_combine(check *c, model_shape s)
{
    combine_case row = {.index = (index_pattern)draw_below(c, REPEATS + 1)};
    const int64_t slots = s.tokens * s.top_k;
    row.shape.tokens = s.tokens;
    row.shape.hidden = s.hidden = s.tokens < 100 ? s.hidden * draw_count(c, 8) : s.hidden;
    row.shape.top_k = s.top_k;
    row.shape.rows = (row.index == REPEATS ? 0 : slots) + draw_count(c, slots);
    row.int64_ids = one_in(c, 2);
    row.unweighted = row.index != DROPPED && one_in(c, 4);
    row.narrow_weights = one_in(c, 3);
    row.product = one_in(c, 4);
    row.slot_layout = draw_layout(c);
    add_to_name(c, "combine", s);
    combine_run(c, &row);
}

void random_run(check *c, const void *row)
{
    static void (*const runs[])(check *, model_shape) = {
        random_experts, random_experts, random_experts, random_layer,
        random_gemm,    random_route,   random_plan,    random_combine};
    c->drawn = true;
    c->dense = !one_in(c, 3);
    c->placement = one_in(c, 4) ? ODD : one_in(c, 2) ? PACKED : ALIGNED;
    const model_shape shape = draw_shape(c, ((const case_head *)row)->size);
    runs[draw_below(c, COUNT(runs))](c, shape);
}
