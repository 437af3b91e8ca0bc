/* moe bench: one operation at a model's shape, verified and timed. */
#include "bench.h"
#include "commands.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { CPU_TOKENS = 512, MOST_DECODED = 256, MOST_COUNTS = 64 };

typedef enum operation { LAYER, EXPERTS, ROUTE, COMBINE } operation;

static const layer_case *find_model(const char *name)
{
    for (const layer_case *model = models; model->head.name; model++)
        if (strcmp(model->head.name, name) == 0)
            return model;
    usage_error("there is no model %s: moe bench --list names them", name);
}

static int list_models(void)
{
    printf("%-16s %6s %6s %6s %4s %3s %7s\n", "model", "T", "H", "I", "E", "k", "shared");
    for (const layer_case *m = models; m->head.name; m++)
        printf("%-16s %6lld %6lld %6lld %4lld %3d %7lld\n", m->head.name,
               (long long)m->shape.tokens, (long long)m->shape.hidden, (long long)m->shape.width,
               (long long)m->shape.experts, m->shape.top_k, (long long)m->shared_width);
    return EXIT_SUCCESS;
}

/* Fills in the arithmetic, and the bytes that must move, when `used` experts have rows. */
static void count_work(report *r, const layer_case *model, operation op, double used)
{
    const double size = (double)ref_element_bytes(r->dtype);
    const double tokens = (double)r->shape.tokens;
    const double hidden = (double)r->shape.hidden;
    const double experts = (double)r->shape.experts;
    const double k = r->shape.top_k;
    const double matrices = model->mlp.activation.gating == MOE_GATE_NONE ? 2 : 3;
    const double expert = matrices * hidden * (double)r->shape.width;
    const moe_format codes = model->mlp.parameters.format;
    const double expert_bytes = expert * (codes ? quantised_value_bytes(codes) : size);
    const double dense =
        op == LAYER ? hidden * (experts + matrices * (double)model->shared_width) : 0;
    if (op == ROUTE) {
        r->bytes[0] = tokens * (experts * size + 8 * k);
        r->bytes[1] = r->bytes[0];
    } else if (op == COMBINE) {
        r->bytes[0] = tokens * hidden * (k + 1) * size;
        r->bytes[1] = tokens * hidden * (2 * k + 1) * size;
    } else {
        r->flops[0] = 2 * tokens * (k * expert + dense);
        r->flops[1] = (codes ? 1 : 2) * r->flops[0]; /* codes have no gradient */
        r->bytes[0] = used * expert_bytes + (dense + 2 * tokens * hidden) * size;
        r->bytes[1] = (used + (codes ? 0 : experts)) * expert_bytes +
                      (2 * dense + 3 * tokens * hidden) * size;
    }
}

/* The host holds an image of every operand, and the oracle's copies of the tokens or rows. Better
 * to say so now than to be killed for it a minute later. */
static bool fits_in_memory(report r, const layer_case *model, operation op, bool forward_only)
{
    count_work(&r, model, op, (double)r.shape.experts);
    const double operands = r.bytes[!forward_only];
    const double oracle = op >= ROUTE ? 24 * operands / (double)ref_element_bytes(r.dtype)
                                      : 48 * (double)r.shape.tokens * (double)r.shape.hidden;
    const moe_format codes = op < ROUTE ? model->mlp.parameters.format : 0;
    const double decoded = codes ? 4 * operands / quantised_value_bytes(codes) : 0;
    const double needed = (r.device.is_gpu ? 1.5 : 2.5) * operands + oracle + decoded;
    const double present = (double)host_memory_bytes();
    if (needed > present)
        fprintf(stderr,
                "moe: this needs about %.0f GiB of host memory, and there are %.0f: try fewer "
                "--experts or --tokens\n",
                needed / (1 << 30), present / (1 << 30));
    return needed <= present;
}

static bool run_operation(conditions under, report *r, layer_case model, operation op,
                          bool forward_only)
{
    const model_shape s = model.shape;
    model.head.placement = PACKED;
    model.extras = SAMPLED | (forward_only ? FORWARD_ONLY : 0);
    const experts_case experts = {
        model.head, s, UNIFORM, model.extras, model.mlp, .weight_on_input = model.weight_on_input};
    const route_case route = {model.head,
                              {s.tokens, s.experts, s.top_k},
                              model.routing,
                              model.selection_bias,
                              .forward_only = forward_only};
    const combine_case combine = {
        model.head, {s.tokens, s.hidden, s.tokens * s.top_k, s.top_k}, DISTINCT, model.extras};
    void (*const runs[])(check *, const void *) = {layer_run, experts_run, route_run, combine_run};
    const void *const rows[] = {&model, &experts, &route, &combine};
    if (!fits_in_memory(*r, &model, op, forward_only) ||
        !measure_case(under, runs[op], rows[op], &r->measured))
        return false;
    if (forward_only)
        r->measured.saved = 0;
    count_work(r, &model, op, (double)r->measured.experts_used);
    under.cold = NULL;
    return r->ceiling.bytes > 0 || measure_ceilings(under, r->flops[0] > 0, &r->ceiling);
}

static bool run_cold(conditions under, report *r, const layer_case *model, operation op)
{
    eviction cold;
    const bool is_open = eviction_open(under.device, under.threads, &cold) == MOE_OK;
    if (!is_open)
        fprintf(stderr, "moe: cannot empty the caches, so try --warm: %s\n", moe_error_get());
    under.cold = &cold;
    const bool passed = is_open && run_operation(under, r, *model, op, true);
    eviction_close(&cold);
    return passed;
}

/* Fills `counts` from a comma-separated list, and returns how many there are. */
static int parse_tokens(const char *list, int64_t counts[MOST_COUNTS])
{
    int found = 0;
    for (; list; list = strchr(list, ',') ? strchr(list, ',') + 1 : NULL) {
        char word[32];
        if (found == MOST_COUNTS)
            usage_error("--tokens may list at most %d counts", MOST_COUNTS);
        snprintf(word, sizeof word, "%.*s", (int)strcspn(list, ","), list);
        counts[found++] = parse_count("--tokens", word, 0);
    }
    return found;
}

typedef struct shape_options {
    const char *model, *tokens, *hidden, *width, *experts, *top_k;
} shape_options;

/* Without a model's name it is a plain SwiGLU layer. The defaults take seconds on either device. */
static layer_case choose_model(const shape_options *given, bool is_gpu)
{
    layer_case model = *find_model(given->model ? given->model : is_gpu ? "qwen3-30b" : "granite");
    model_shape *s = &model.shape;
    if (!given->model && (given->hidden || given->width || given->experts || given->top_k))
        model.head.name = "custom";
    s->tokens = is_gpu ? s->tokens : CPU_TOKENS;
    s->hidden = parse_count("--hidden", given->hidden, s->hidden);
    s->width = parse_count("--intermediate", given->width, s->width);
    s->experts = parse_count("--experts", given->experts, s->experts);
    s->top_k = (int32_t)parse_count("--top-k", given->top_k, s->top_k);
    if (s->top_k > s->experts)
        usage_error("--top-k is %d, but there are only %lld experts", s->top_k,
                    (long long)s->experts);
    return model;
}

static moe_format parse_format(const char *name)
{
    const char *names[64] = {NULL};
    for (size_t i = 0; ref_formats[i].name && i + 1 < COUNT(names); i++)
        names[i] = ref_formats[i].name;
    return ref_formats[parse_choice("--weights", name, names)].format;
}

int bench_command(char **arguments)
{
    static const char *const operations[] = {"layer", "experts", "route", "combine", NULL};
    static const char *const dtypes[] = {"fp32", "fp64", "fp16", "bf16", NULL};
    static report r = {.device.size = sizeof r.device, .operation = "layer"};
    const char *backend = NULL;
    const char *dtype = "bf16";
    bool forward_only = false;
    const char *threads = NULL;
    bool warm = false;
    bool json = false;
    bool list = false;
    shape_options shape = {0};
    moe_device_options open = {.size = sizeof open};
    /* clang-format off */
    const option options[] = {
        DEVICE_OPTIONS(&backend, &open.tier),
        {"--threads N", "threads on the CPU; default: OMP_NUM_THREADS, else one for each processor", &threads},
        {"--model NAME", "whose layer to run; default: qwen3-30b on a GPU, granite on the CPU", &shape.model},
        {"--list", "lists the models and their shapes", .flag = &list},
        {"--tokens T,...", "a report for each count; default: the model's on a GPU, 512 on the CPU", &shape.tokens},
        {"--hidden H", "replaces the model's hidden size", &shape.hidden},
        {"--intermediate I", "replaces its experts' intermediate size", &shape.width},
        {"--experts E", "replaces its number of experts", &shape.experts},
        {"--top-k K", "replaces the number of experts that each token takes", &shape.top_k},
        {"--dtype TYPE", "bf16 (the default), fp32, fp16 or fp64", &dtype},
        {"--weights FORMAT", "quantises the experts, as in mxfp4 or fp8", &r.weights},
        {"--op NAME", "layer (the default), or a part of it: experts, route or combine", &r.operation},
        {"--forward", "inference only; up to 256 tokens, each call reads its weights from memory", .flag = &forward_only},
        {"--warm", "with --forward, leaves the weights in the caches between calls", .flag = &warm},
        {"--json", "prints each report as one line of JSON", .flag = &json},
        {0}};
    /* clang-format on */
    if (!parse_options(arguments, "moe bench times a model's layer, and checks its results.",
                       options))
        return EXIT_SUCCESS;
    if (list)
        return list_models();
    const operation op = (operation)parse_choice("--op", r.operation, operations);
    r.dtype = MOE_F32 + parse_choice("--dtype", dtype, dtypes);
    r.threads = (int32_t)parse_count("--threads", threads, 0);
    int64_t tokens[MOST_COUNTS];
    const int counts = parse_tokens(shape.tokens, tokens);

    moe_device *device;
    if (moe_device_open(backend, &open, &device) != MOE_OK ||
        moe_device_describe(device, &r.device) != MOE_OK) {
        fprintf(stderr, "moe: %s\n", moe_error_get());
        return EXIT_FAILURE;
    }
    layer_case model = choose_model(&shape, r.device.is_gpu);
    if (r.weights) {
        model.mlp.parameters.format = parse_format(r.weights);
        model.mlp.parameters.layout = ROWS;
    }
    r.model = model.head.name;
    const conditions under = {device, r.device.is_gpu, r.dtype, r.threads};
    bool passed = true;
    for (int i = 0; passed && (i == 0 || i < counts); i++) {
        model.shape.tokens = counts ? tokens[i] : model.shape.tokens;
        r.shape = model.shape;
        r.is_cold = forward_only && !warm && op <= EXPERTS && r.shape.tokens <= MOST_DECODED;
        passed = r.is_cold ? run_cold(under, &r, &model, op)
                           : run_operation(under, &r, model, op, forward_only);
        if (passed && i > 0 && !json)
            putchar('\n');
        if (passed)
            (json ? print_json : print_report)(&r);
    }
    moe_device_close(device);
    return passed ? EXIT_SUCCESS : EXIT_FAILURE;
}
