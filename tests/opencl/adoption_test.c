/* The OpenCL driver on a caller's own context, queues and buffers. */
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#include <moe/moe.h>

#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

#include <cmocka.h>

enum { T = 70, H = 8, SKIPPED = 77 };

static cl_device_id id;
static cl_context context;
static moe_device *device;

/* out = 2 * in, as a dense GEMM on its own queue. */
typedef struct doubling {
    moe_context call;
    moe_projection twice;
    moe_gemm_args args;
} doubling;

static cl_mem buffer_new(cl_context owner, size_t floats)
{
    static float zeros[T * H];
    return clCreateBuffer(owner, CL_MEM_COPY_HOST_PTR, floats * sizeof(float), zeros, NULL);
}

static void doubling_start(doubling *d)
{
    float weight[H][H] = {0};
    for (int i = 0; i < H; i++)
        weight[i][i] = 2;
    cl_mem memory = clCreateBuffer(context, CL_MEM_COPY_HOST_PTR, sizeof weight, weight, NULL);
    d->call = (moe_context){sizeof d->call, device, clCreateCommandQueue(context, id, 0, NULL)};
    d->twice = (moe_projection){sizeof d->twice, moe_tensor_2d(memory, MOE_F32, H, H)};
    d->args = (moe_gemm_args){.size = sizeof d->args,
                              .projection = &d->twice,
                              .in = moe_tensor_2d(buffer_new(context, T * H), MOE_F32, T, H),
                              .out = moe_tensor_2d(buffer_new(context, T * H), MOE_F32, T, H)};
}

static void doubling_end(doubling *d)
{
    clReleaseMemObject(d->twice.weight.memory);
    clReleaseMemObject(d->args.in.memory);
    clReleaseMemObject(d->args.out.memory);
    clReleaseCommandQueue(d->call.stream);
}

/* The input arrives only after the call has returned, so a call that waited would never return, and
 * one on another queue would see the old input. */
static bool doubles_late_input(const doubling *d, float first)
{
    float in[T * H], out[T * H];
    for (int i = 0; i < T * H; i++)
        in[i] = first + (float)i;
    cl_command_queue queue = d->call.stream;
    cl_event gate = clCreateUserEvent(context, NULL);
    clEnqueueWriteBuffer(queue, d->args.in.memory, CL_FALSE, 0, sizeof in, in, 1, &gate, NULL);
    bool right = moe_gemm_forward(&d->call, &d->args) == MOE_OK;
    clSetUserEventStatus(gate, CL_COMPLETE);
    clReleaseEvent(gate);
    right &= clEnqueueReadBuffer(queue, d->args.out.memory, CL_TRUE, 0, sizeof out, out, 0, NULL,
                                 NULL) == CL_SUCCESS;
    for (int i = 0; right && i < T * H; i++)
        right = out[i] == 2 * in[i];
    return right;
}

static void a_call_follows_its_queue_and_does_not_wait(void **state)
{
    (void)state;
    doubling d;
    doubling_start(&d);
    assert_true(doubles_late_input(&d, 1));
    doubling_end(&d);
}

static void *double_repeatedly(void *first)
{
    doubling d;
    bool right = true;
    doubling_start(&d);
    for (int round = 0; right && round < 50; round++)
        right = doubles_late_input(&d, *(float *)first + (float)round);
    doubling_end(&d);
    return right ? first : NULL;
}

static void two_queues_on_two_threads(void **state)
{
    (void)state;
    float firsts[] = {1000, -5000};
    pthread_t other;
    void *result;
    assert_int_equal(pthread_create(&other, NULL, double_repeatedly, &firsts[0]), 0);
    const void *own = double_repeatedly(&firsts[1]);
    assert_int_equal(pthread_join(other, &result), 0);
    assert_true(own && result);
}

static void expect_refusal(const doubling *d, const char *name)
{
    assert_int_equal(moe_gemm_forward(&d->call, &d->args), MOE_ERROR_INVALID);
    assert_non_null(strstr(moe_error_get(), name));
}

static void unusable_memory_is_refused(void **state)
{
    (void)state;
    static float host[T * H];
    cl_context foreign = clCreateContext(NULL, 1, &id, NULL, NULL, NULL);
    void *const unusable[] = {buffer_new(foreign, T * H), buffer_new(context, T * H - 1), host};
    doubling d;
    doubling_start(&d);
    for (int i = 0; i < 3; i++) {
        doubling spoilt = d;
        spoilt.args.out.memory = unusable[i];
        expect_refusal(&spoilt, "out: ");
    }
    doubling_end(&d);
    clReleaseMemObject(unusable[0]);
    clReleaseMemObject(unusable[1]);
    clReleaseContext(foreign);
}

static void an_out_of_order_queue_is_refused(void **state)
{
    (void)state;
    cl_command_queue queue =
        clCreateCommandQueue(context, id, CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE, NULL);
    if (!queue)
        skip();
    doubling d;
    doubling_start(&d);
    doubling spoilt = d;
    spoilt.call.stream = queue;
    expect_refusal(&spoilt, "in-order");
    doubling_end(&d);
    clReleaseCommandQueue(queue);
}

static void the_limit_on_one_buffer_is_named(void **state)
{
    (void)state;
    cl_ulong most = 0;
    char number[32];
    void *memory = NULL;
    clGetDeviceInfo(id, CL_DEVICE_MAX_MEM_ALLOC_SIZE, sizeof most, &most, NULL);
    if (moe_memory_allocate(device, (int64_t)most + 4096, &memory) == MOE_OK) {
        moe_memory_free(device, memory);
        skip(); /* this runtime grants more than it says */
    }
    snprintf(number, sizeof number, " %llu ", (unsigned long long)most);
    assert_non_null(strstr(moe_error_get(), "CL_DEVICE_MAX_MEM_ALLOC_SIZE"));
    assert_non_null(strstr(moe_error_get(), number));
}

static int run_on(cl_platform_id platform)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_call_follows_its_queue_and_does_not_wait),
                                       cmocka_unit_test(two_queues_on_two_threads),
                                       cmocka_unit_test(unusable_memory_is_refused),
                                       cmocka_unit_test(an_out_of_order_queue_is_refused),
                                       cmocka_unit_test(the_limit_on_one_buffer_is_named)};
    if (clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &id, NULL) != CL_SUCCESS)
        return SKIPPED;
    context = clCreateContext(NULL, 1, &id, NULL, NULL, NULL);
    const moe_device_options options = {.size = sizeof options, .native_context = context};
    if (!context || moe_device_open("opencl", &options, &device) != MOE_OK) {
        fprintf(stderr, "the context was not adopted: %s\n", moe_error_get());
        return 1;
    }
    const int failures = cmocka_run_group_tests(tests, NULL, NULL);
    moe_device_close(device);
    return failures || clReleaseContext(context) != CL_SUCCESS;
}

int main(void)
{
    cl_platform_id platforms[8];
    cl_uint count = 0;
    int result = SKIPPED;
    clGetPlatformIDs(8, platforms, &count);
    for (cl_uint i = 0; i < count && i < 8 && result != 1; i++) {
        const int own = run_on(platforms[i]);
        result = own == SKIPPED ? result : own;
    }
    return result;
}
