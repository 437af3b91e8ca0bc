/* A cap on multiprocessors reaches the persistent kernel, and changes no size and no bit. */
#include "tests/core/calls.h"

#include <moe/driver.h>
#include <stdlib.h>

extern const moe_driver moe_driver_emu32_v1;
extern int moe_emulator_persistent_blocks;

enum { HIDDEN = 512, WIDTH = 72, GROUPS = 3, MANY = 100, ELEMENTS = GROUPS * 2 * WIDTH * HIDDEN };

typedef struct outcome {
    int blocks;
    moe_sizes sizes;
    uint16_t y[MANY * HIDDEN];
} outcome;

static uint16_t values[ELEMENTS];
static float ones[MANY];
static int32_t ids[MANY];

static int fill_inputs(void **state)
{
    (void)state;
    uint32_t random = 1;
    for (int i = 0; i < ELEMENTS; i++) { /* bf16 of many sizes, so that a sum's order shows */
        random = random * 69069 + 1;
        values[i] = (uint16_t)(0x3800 + (random >> 16 & 0x87ff));
    }
    for (int i = 0; i < MANY; i++) {
        ones[i] = 1;
        ids[i] = i % GROUPS;
    }
    return setenv("MOE_EMULATOR_CUTLASS", "1", 1) || moe_driver_register(&moe_driver_emu32_v1);
}

static moe_tensor placed(moe_device *device, moe_tensor tensor, const void *host)
{
    assert_int_equal(moe_tensor_allocate(device, NULL, &tensor, host), MOE_OK);
    return tensor;
}

static outcome run(moe_device *device, int tokens, int64_t cap)
{
    const moe_projection gate_up = {
        sizeof gate_up,
        placed(device, moe_tensor_3d(NULL, MOE_BF16, GROUPS, 2 * WIDTH, HIDDEN), values)};
    const moe_projection down = {
        sizeof down, placed(device, moe_tensor_3d(NULL, MOE_BF16, GROUPS, HIDDEN, WIDTH), values)};
    const moe_mlp mlp = {sizeof mlp, &gate_up, NULL, &down};
    const moe_experts_args args = {
        sizeof args,
        &mlp,
        .x = placed(device, moe_tensor_2d(NULL, MOE_BF16, tokens, HIDDEN), values + 1),
        .ids = placed(device, moe_tensor_2d(NULL, MOE_I32, tokens, 1), ids),
        .weights = placed(device, moe_tensor_2d(NULL, MOE_F32, tokens, 1), ones),
        .y = placed(device, moe_tensor_2d(NULL, MOE_BF16, tokens, HIDDEN), NULL)};
    outcome got = {0};
    moe_context context = {sizeof context, device, .measure = &got.sizes, .multiprocessors = cap};
    assert_int_equal(moe_experts_forward(&context, &args), MOE_OK);
    context.measure = NULL;
    context.workspace.bytes = got.sizes.workspace;
    assert_int_equal(moe_memory_allocate(device, got.sizes.workspace, &context.workspace.memory),
                     MOE_OK);
    moe_emulator_persistent_blocks = 0;
    assert_int_equal(moe_experts_forward(&context, &args), MOE_OK);
    got.blocks = moe_emulator_persistent_blocks;
    assert_int_equal(
        moe_memory_download(device, NULL, got.y, args.y.memory, 0, moe_tensor_bytes(&args.y)),
        MOE_OK);
    assert_int_not_equal(got.y[0], 0);
    void *const all[] = {gate_up.weight.memory,   down.weight.memory,  args.x.memory,
                         args.ids.memory,         args.weights.memory, args.y.memory,
                         context.workspace.memory};
    for (size_t i = 0; i < COUNT(all); i++)
        moe_memory_free(device, all[i]);
    return got;
}

static void expect_same(const outcome *whole, outcome capped, int blocks)
{
    assert_int_equal(capped.blocks, blocks);
    assert_int_equal(capped.sizes.workspace, whole->sizes.workspace);
    assert_memory_equal(capped.y, whole->y, sizeof capped.y);
}

/* The device has four, and the GEMM's blocks come in pairs. */
static void a_calls_cap_beats_the_environments(void **state)
{
    (void)state;
    moe_device *plain, *capped;
    unsetenv("MOE_MULTIPROCESSORS");
    assert_int_equal(moe_device_open("emu32", NULL, &plain), MOE_OK);
    setenv("MOE_MULTIPROCESSORS", " 2 ", 1);
    assert_int_equal(moe_device_open("emu32", NULL, &capped), MOE_OK);
    const outcome whole = run(plain, MANY, 0);
    assert_int_equal(whole.blocks, 4);
    expect_same(&whole, run(plain, MANY, 1), 2);
    expect_same(&whole, run(plain, MANY, 3), 2);
    expect_same(&whole, run(plain, MANY, INT64_MAX), 4);
    expect_same(&whole, run(capped, MANY, 0), 2);
    expect_same(&whole, run(capped, MANY, 4), 4);
    const outcome few = run(plain, 2, 0); /* no persistent kernel */
    expect_same(&few, run(plain, 2, 1), 0);
    moe_device_close(plain);
    moe_device_close(capped);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_calls_cap_beats_the_environments)};
    return cmocka_run_group_tests(tests, fill_inputs, NULL);
}
