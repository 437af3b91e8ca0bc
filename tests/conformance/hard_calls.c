/* Hard ways to call: from two threads at once, onto an input, and past a limit. */
#include "block.h"
#include "cases.h"

#include <pthread.h>
#include <stdio.h>
#include <string.h>

enum { TOKENS = 70, HIDDEN = 40, EXPERTS = 4, TOP_K = 2, CALLERS = 2, ROUNDS = 4 };

static moe_experts_args experts_new(check *c)
{
    const mlp *m = mlp_new(c, false, (mlp_options){0}, EXPERTS, HIDDEN, 24);
    const operand ids = input(c, "ids", MOE_I32, dims2(TOKENS, TOP_K), ROWS);
    moe_experts_args args = {.size = sizeof args, .experts = &m->call, .ids = ids.device};
    draw_ids(c, ids.host, EXPERTS, UNIFORM);
    args.x = tokens_new(c, TOKENS, HIDDEN).device;
    args.weights = random_input(c, "weights", check_real(c), dims2(TOKENS, TOP_K), ROWS, 1).device;
    return args;
}

typedef struct caller {
    moe_context context;
    moe_experts_args args;
    operand alone;
    void *result; /* on the host */
    int64_t bytes;
    char failure[200];
} caller;

static void *call_repeatedly(void *data)
{
    caller *own = data;
    moe_device *device = own->context.device;
    const char *want = (const char *)own->alone.host.memory + own->alone.host.offset;
    for (int round = 0; round < ROUNDS && !own->failure[0]; round++) {
        if (moe_experts_forward(&own->context, &own->args) != MOE_OK ||
            moe_memory_download(device, NULL, own->result, own->args.y.memory, 0, own->bytes) !=
                MOE_OK)
            snprintf(own->failure, sizeof own->failure, "%s", moe_error_get());
        else if (memcmp(own->result, want, (size_t)own->bytes) != 0)
            snprintf(own->failure, sizeof own->failure, "y is not the same bits as alone");
    }
    return NULL;
}

static void two_threads(check *c)
{
    caller callers[CALLERS] = {0};
    for (caller *own = callers; own < callers + CALLERS; own++) {
        own->args = experts_new(c);
        own->alone = output(c, "y", c->dtype, dims2(TOKENS, HIDDEN), DENSE);
        own->args.y = own->alone.device;
        RUN(c, moe_experts_forward(&c->context, &own->args));
        own->bytes = ref_element_bytes(c->dtype) * TOKENS * HIDDEN;
        own->result = ref_allocate(own->bytes);
        own->args.y = moe_tensor_2d(block_bare(c, own->bytes), c->dtype, TOKENS, HIDDEN);
        own->context = c->context;
        own->context.workspace =
            (moe_buffer){block_bare(c, c->sizes.workspace), 0, c->sizes.workspace};
    }
    pthread_t other;
    if (pthread_create(&other, NULL, call_repeatedly, &callers[1]) != 0) {
        check_fail(c, "a thread could not be started");
        return;
    }
    call_repeatedly(&callers[0]);
    pthread_join(other, NULL);
    c->comparisons++;
    for (int i = 0; i < CALLERS; i++)
        if (callers[i].failure[0])
            check_fail(c, "thread %d: %s", i, callers[i].failure);
}

static void expect_refusal(check *c, moe_status status, const char *words)
{
    c->comparisons++;
    if (status != MOE_ERROR_INVALID || !strstr(moe_error_get(), words))
        check_fail(c, "status %d, not a refusal with \"%s\": %s", status, words, moe_error_get());
}

static void output_on_its_input(check *c)
{
    moe_experts_args args = experts_new(c);
    args.y = output(c, "y", c->dtype, dims2(TOKENS, HIDDEN), ROWS).device;
    MEASURE(c, moe_experts_forward(&c->context, &args));
    c->context.measure = NULL;
    c->context.workspace = (moe_buffer){block_bare(c, c->sizes.workspace), 0, c->sizes.workspace};
    args.y = args.x;
    expect_refusal(c, moe_experts_forward(&c->context, &args), "y: overlaps x");
}

static void more_choices_than_experts(check *c)
{
    const moe_routing routing = {sizeof routing, 68};
    moe_route_args args = {.size = sizeof args, .routing = &routing};
    args.logits = random_input(c, "logits", c->dtype, dims2(1, 67), ROWS, 1).device;
    args.ids = output(c, "ids", MOE_I32, dims2(1, 68), ROWS).device;
    args.weights = output(c, "weights", check_real(c), dims2(1, 68), ROWS).device;
    expect_refusal(c, moe_route_forward(&c->context, &args), "top_k");
}

static const single_case cases[] = {
    {{"two-threads", BF16 | F32, SMALL}, two_threads},
    {{"output-on-its-input", F32, SMALL}, output_on_its_input},
    {{"k-68", F32, SMALL}, more_choices_than_experts},
};

const case_table hard_call_cases = CASE_TABLE("hard-call", single_run, cases);
