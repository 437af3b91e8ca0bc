/* On the CPU, a layer gives the same bits on any number of threads, on the caller's own, beside
 * other callers, inside a parallel region and after a fork. It is built with OpenMP and without. */
#include "calls.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { T = 600, H = 136, I = 72, E = 5, K = 2, CALLERS = 3 };

static float x[T][H], router[E][H], gate_up[E][2 * I][H], down[E][H][I];

typedef struct results {
    float y[T][H], d_x[T][H], d_router[E][H], d_gate_up[E][2 * I][H], d_down[E][H][I];
} results;

static results alone, others[CALLERS];
static int64_t tokens = T;
static moe_run_threads *run_threads;
static int lent;
static uint32_t flags;

static moe_status train(int32_t threads, results *out)
{
    const moe_projection weights[] = {
        {sizeof weights[0], moe_tensor_2d(router, MOE_F32, E, H)},
        {sizeof weights[0], moe_tensor_3d(gate_up, MOE_F32, E, I + I, H)},
        {sizeof weights[0], moe_tensor_3d(down, MOE_F32, E, H, I)}};
    const moe_projection_grads d[] = {
        {sizeof d[0], .d_weight = moe_tensor_2d(out->d_router, MOE_F32, E, H)},
        {sizeof d[0], .d_weight = moe_tensor_3d(out->d_gate_up, MOE_F32, E, I + I, H)},
        {sizeof d[0], .d_weight = moe_tensor_3d(out->d_down, MOE_F32, E, H, I)}};
    const moe_routing routing = {sizeof routing, K};
    const moe_mlp mlp = {sizeof mlp, &weights[1], NULL, &weights[2]};
    const moe_mlp_grads d_mlp = {sizeof d_mlp, &d[1], NULL, &d[2]};
    moe_layer_args args = {sizeof args,
                           &weights[0],
                           &routing,
                           &mlp,
                           .x = moe_tensor_2d(x, MOE_F32, tokens, H),
                           .y = moe_tensor_2d(out->y, MOE_F32, tokens, H)};
    const moe_layer_grads grads = {sizeof grads, &d[0], &d_mlp, .d_y = args.x,
                                   .d_x = moe_tensor_2d(out->d_x, MOE_F32, tokens, H)};
    enum { BYTES = 1 << 24 };
    char *memory = aligned_alloc(MOE_BUFFER_ALIGNMENT, (size_t)2 * BYTES);
    const moe_context context = {sizeof context,
                                 the.context.device,
                                 NULL,
                                 {memory, 0, BYTES},
                                 .threads = threads,
                                 .run_threads = run_threads,
                                 .run_threads_user = &lent,
                                 .flags = flags};
    args.saved = (moe_buffer){memory, BYTES, BYTES};
    memset(out, 0xFF, sizeof *out);
    moe_status status = moe_layer_forward(&context, &args);
    if (status == MOE_OK)
        status = moe_layer_backward(&context, &args, &grads);
    free(memory);
    return status;
}

static bool agrees(int32_t threads, results *out)
{
    return train(threads, out) == MOE_OK &&
           memcmp((const char *)out, (const char *)&alone, sizeof alone) == 0;
}

static void draw(void *array, size_t bytes)
{
    static uint32_t seed;
    for (size_t i = 0; i < bytes / sizeof(float); i++) {
        seed = seed * 1664525 + 1013904223;
        ((float *)array)[i] = (float)(seed >> 8) / (1 << 24) - 0.5F;
    }
}

static int set_up(void **state)
{
    if (calls_open(state))
        return 1;
    calls_reset();
    draw(x, sizeof x);
    draw(router, sizeof router);
    draw(gate_up, sizeof gate_up);
    draw(down, sizeof down);
    return train(1, &alone) != MOE_OK || !(alone.d_x[T - 1][H - 1] * alone.y[0][0] != 0);
}

static void any_number_of_threads(void **state)
{
    (void)state;
    static const int32_t counts[] = {0, 2, 3, 7};
    for (size_t i = 0; i < COUNT(counts); i++)
        assert_true(agrees(counts[i], &others[0]));
}

typedef struct loan {
    void (*work)(void *job);
    void *job;
} loan;

static void *work_on_loan(void *argument)
{
    const loan *own = argument;
    own->work(own->job);
    return NULL;
}

static void lend_new_threads(void *user, int32_t threads, void (*work)(void *job), void *job)
{
    loan own = {work, job};
    pthread_t started[CALLERS];
    assert_int_equal(threads, CALLERS);
    for (int i = 0; i < CALLERS; i++)
        assert_int_equal(pthread_create(&started[i], NULL, work_on_loan, &own), 0);
    for (int i = 0; i < CALLERS; i++)
        assert_int_equal(pthread_join(started[i], NULL), 0);
    ++*(int *)user;
}

static void lend_only_this_thread(void *user, int32_t threads, void (*work)(void *job), void *job)
{
    (void)threads;
    work(job);
    ++*(int *)user;
}

static void on_the_callers_threads(void **state)
{
    (void)state;
    moe_run_threads *const lenders[] = {lend_new_threads, lend_only_this_thread};
    for (size_t i = 0; i < COUNT(lenders); i++) {
        lent = 0;
        run_threads = lenders[i];
        const bool agreed = agrees(CALLERS, &others[0]);
        run_threads = NULL;
        assert_true(agreed);
        assert_true(lent >= 6); /* the experts' GEMMs, at least */
    }
}

static void *call_from_a_thread(void *out)
{
    const moe_context broken = {.size = sizeof broken};
    const bool own_error = moe_error_get()[0] == '\0' && moe_layer_forward(&broken, NULL) != MOE_OK;
    return own_error && agrees(2, out) ? out : NULL;
}

static void several_callers_at_once(void **state)
{
    (void)state;
    pthread_t threads[CALLERS];
    assert_int_equal(moe_layer_forward(&the.context, NULL), MOE_ERROR_INVALID);
    for (int i = 0; i < CALLERS; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, call_from_a_thread, &others[i]), 0);
    for (int i = 0; i < CALLERS; i++) {
        void *result;
        assert_int_equal(pthread_join(threads[i], &result), 0);
        assert_non_null(result);
    }
    assert_non_null(strstr(moe_error_get(), "args"));
}

static void inside_a_parallel_region(void **state)
{
    (void)state;
    bool agreed[CALLERS];
#ifdef _OPENMP
#pragma omp parallel for num_threads(CALLERS)
#endif
    for (int i = 0; i < CALLERS; i++)
        agreed[i] = agrees(2, &others[i]);
    for (int i = 0; i < CALLERS; i++)
        assert_true(agreed[i]);
}

static void after_a_fork(void **state)
{
    (void)state;
    int status;
    assert_true(agrees(2, &others[0]));
    const pid_t child = fork();
    if (child == 0) {
        alarm(60);
        _exit(!agrees(2, &others[0]));
    }
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
}

static void a_few_tokens_on_any_number_of_threads(void **state)
{
    tokens = 3;
    assert_int_equal(train(1, &alone), MOE_OK);
    any_number_of_threads(state);
}

static void sparing_the_caller(void **state)
{
    flags = MOE_SPARE_CALLER;
    assert_true(agrees(9, &others[0]));
    any_number_of_threads(state);
    flags = 0;
}

#ifdef _OPENMP
static atomic_int away_for; /* milliseconds */
static atomic_bool is_away;

static void go_away(int number)
{
    (void)number;
    is_away = true;
    while (away_for-- > 0)
        nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
    is_away = false;
}

/* Keeps a member of OpenMP's team in a signal handler, as a busy machine keeps it off its core. */
static void send_away(pthread_t member, int milliseconds)
{
    away_for = milliseconds;
    assert_int_equal(pthread_kill(member, SIGUSR1), 0);
    while (!is_away)
        sched_yield();
}

static void a_member_that_keeps_stalling_is_left_out(void **state)
{
    (void)state;
    const pthread_t caller = pthread_self();
    pthread_t member = caller;
#pragma omp parallel num_threads(2)
    if (!pthread_equal(pthread_self(), caller))
        member = pthread_self();
    assert_int_equal(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = go_away}, NULL), 0);
    bool was_waited_for = true;
    for (int call = 0; call < 6 && was_waited_for; call++) {
        send_away(member, 300);
        assert_true(agrees(2, &others[0]));
        was_waited_for = !is_away;
        for (away_for = 0; is_away;)
            sched_yield();
    }
    assert_false(was_waited_for);
}
#endif

#ifdef __x86_64__
/* ggml sets each thread's tiles up once. */
static void the_threads_amx_tiles_keep_their_shapes(void **state)
{
    (void)state;
    moe_device_info info = {sizeof info};
    assert_int_equal(moe_device_describe(the.context.device, &info), MOE_OK);
    if (!strstr(info.tiers, "amx"))
        skip();
    const _Alignas(64) uint8_t before[64] = {[0] = 1, [16] = 32, [48] = 8};
    _Alignas(64) uint8_t after[64];
    static uint16_t in[T][H], weight[H][H], out[T][H];
    static _Alignas(MOE_BUFFER_ALIGNMENT) char workspace[1 << 22];
    const moe_projection projection = {sizeof projection, moe_tensor_2d(weight, MOE_BF16, H, H)};
    const moe_gemm_args args = {sizeof args, .projection = &projection,
                                .in = moe_tensor_2d(in, MOE_BF16, T, H),
                                .out = moe_tensor_2d(out, MOE_BF16, T, H)};
    const moe_context context = {sizeof context, the.context.device, .threads = 1,
                                 .workspace = {workspace, 0, sizeof workspace}};
    __asm__ volatile("ldtilecfg %0" : : "m"(before));
    assert_int_equal(moe_gemm_forward(&context, &args), MOE_OK);
    __asm__ volatile("sttilecfg %0\n tilerelease" : "=m"(after));
    assert_memory_equal(before, after, sizeof before);
}
#endif

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_number_of_threads),
        cmocka_unit_test(on_the_callers_threads),
        cmocka_unit_test(several_callers_at_once),
        cmocka_unit_test(inside_a_parallel_region),
        cmocka_unit_test(after_a_fork),
        cmocka_unit_test(sparing_the_caller),
        cmocka_unit_test(a_few_tokens_on_any_number_of_threads),
#ifdef _OPENMP
        cmocka_unit_test(a_member_that_keeps_stalling_is_left_out),
#endif
#ifdef __x86_64__
        cmocka_unit_test(the_threads_amx_tiles_keep_their_shapes),
#endif
    };
    return cmocka_run_group_tests(tests, set_up, calls_close);
}
