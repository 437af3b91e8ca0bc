/* Choosing a backend, a device and a tier. */
#include "calls.h"

#include <moe/driver.h>
#include <stdlib.h>
#include <string.h>

static moe_device_info opened(const char *name, const char *tier)
{
    const moe_device_options options = {sizeof options, tier};
    moe_device_info info = {.size = sizeof info};
    moe_device *device;
    assert_int_equal(moe_device_open(name, &options, &device), MOE_OK);
    assert_int_equal(moe_device_describe(device, &info), MOE_OK);
    moe_device_close(device);
    return info;
}

static void expect_closed(const char *name, const char *tier, moe_status status, const char *text)
{
    const moe_device_options options = {sizeof options, tier};
    moe_device *device = (moe_device *)&options;
    assert_int_equal(moe_device_open(name, &options, &device), status);
    assert_null(device);
    if (!strstr(moe_error_get(), text))
        fail_msg("\"%s\" does not mention %s", moe_error_get(), text);
}

static int clear_environment(void **state)
{
    (void)state;
    return unsetenv("MOE_BACKEND") || unsetenv("MOE_KERNELS");
}

static void a_name_beats_the_environment(void **state)
{
    (void)state;
    assert_true(opened(NULL, NULL).compute_units > 0);
    setenv("MOE_BACKEND", "cpu:0", 1);
    assert_string_equal(opened(NULL, NULL).backend, "cpu");
    setenv("MOE_BACKEND", " CPU:0 ", 1);
    assert_string_equal(opened(NULL, NULL).backend, "cpu");
    setenv("MOE_BACKEND", "abacus", 1);
    assert_string_equal(opened("cpu", NULL).backend, "cpu");
    expect_closed(NULL, NULL, MOE_ERROR_UNAVAILABLE, "abacus");
}

static void a_named_backend_never_falls_back(void **state)
{
    (void)state;
    expect_closed("abacus", NULL, MOE_ERROR_UNAVAILABLE, "abacus");
    expect_closed("cpu:1", NULL, MOE_ERROR_UNAVAILABLE, "cpu");
    expect_closed("cuda:999", NULL, MOE_ERROR_UNAVAILABLE, "cuda");
    static const char *const malformed[] = {
        "", ":0", "cpu:", "cpu:-1", "cpu:x", "cpu:0:0", "cpu:99999999999999999999"};
    for (size_t i = 0; i < COUNT(malformed); i++)
        expect_closed(malformed[i], NULL, MOE_ERROR_INVALID, "backend");
}

static void tiers_can_be_capped(void **state)
{
    (void)state;
    const moe_device_info all = opened("cpu", NULL);
    assert_string_equal(opened("cpu", "portable").tiers, "portable");
    expect_closed("cpu", "sm90", MOE_ERROR_UNAVAILABLE, "sm90");
    setenv("MOE_KERNELS", "portable", 1);
    assert_string_equal(opened("cpu", NULL).tiers, "portable");
    setenv("MOE_KERNELS", "sm80", 1); /* meant for another backend */
    assert_string_equal(opened("cpu", NULL).tiers, all.tiers);
    setenv("MOE_KERNELS", " SM80, Portable\r", 1);
    assert_string_equal(opened("cpu", NULL).tiers, "portable");
    setenv("MOE_KERNELS", "sm80,portabel", 1);
    expect_closed("cpu", NULL, MOE_ERROR_INVALID, "MOE_KERNELS: there is no tier \"portabel\"");
    expect_closed(NULL, NULL, MOE_ERROR_INVALID, "portabel");
    unsetenv("MOE_KERNELS");
}

static void a_cap_must_be_a_count(void **state)
{
    (void)state;
    static const char *const malformed[] = {"-4", "all", "90%", "1.5"};
    for (size_t i = 0; i < COUNT(malformed); i++) {
        setenv("MOE_MULTIPROCESSORS", malformed[i], 1);
        expect_closed("cpu", NULL, MOE_ERROR_INVALID, "MOE_MULTIPROCESSORS");
    }
    setenv("MOE_MULTIPROCESSORS", "120\r", 1);
    assert_string_equal(opened("cpu", NULL).backend, "cpu");
    unsetenv("MOE_MULTIPROCESSORS");
}

static void every_backend_has_devices_or_a_reason(void **state)
{
    (void)state;
    moe_backend_info info = {.size = sizeof info};
    assert_true(moe_backend_count() >= 5);
    for (int32_t i = 0; i < moe_backend_count(); i++) {
        assert_int_equal(moe_backend_describe(i, &info), MOE_OK);
        assert_true((info.devices > 0) != (info.reason[0] != '\0'));
    }
    assert_int_equal(moe_backend_describe(moe_backend_count(), &info), MOE_ERROR_INVALID);
    assert_int_equal(moe_backend_describe(0, NULL), MOE_ERROR_INVALID);
}

static void an_older_description_is_not_overrun(void **state)
{
    (void)state;
    moe_backend_info info = {.size = offsetof(moe_backend_info, reason), .reason = "mine"};
    assert_int_equal(moe_backend_describe(0, &info), MOE_OK);
    assert_string_not_equal(info.name, "");
    assert_string_equal(info.reason, "mine");
}

static void an_incomplete_driver_is_refused(void **state)
{
    (void)state;
    static const moe_driver empty = {sizeof empty, "empty"};
    assert_int_equal(moe_driver_register(&empty), MOE_ERROR_INVALID);
    assert_int_equal(moe_driver_register(NULL), MOE_ERROR_INVALID);
    expect_closed("empty", NULL, MOE_ERROR_UNAVAILABLE, "empty");
}

static void an_impossible_allocation_is_a_status(void **state)
{
    (void)state;
    moe_device *device;
    void *memory;
    assert_int_equal(moe_device_open("cpu", NULL, &device), MOE_OK);
    assert_int_equal(moe_memory_allocate(device, -1, &memory), MOE_ERROR_INVALID);
    assert_int_equal(moe_memory_allocate(device, (int64_t)1 << 50, &memory), MOE_ERROR_MEMORY);
    moe_device_close(device);
}

static void a_tensor_has_bytes_and_can_be_uploaded(void **state)
{
    (void)state;
    const float given[] = {1, 2, 3, 0, 4, 5, 6};
    float back[7] = {0};
    moe_tensor t = moe_tensor_3d(NULL, MOE_E2M1, 2, 3, 32);
    assert_int_equal(moe_dtype_bits(MOE_E2M1), 4);
    assert_int_equal(moe_dtype_bits(MOE_BF16), 16);
    assert_int_equal(moe_dtype_bits(99), 0);
    assert_int_equal(moe_tensor_bytes(&t), 96);
    t.shape[1] = 0;
    assert_int_equal(moe_tensor_bytes(&t), 0);

    moe_device *device;
    assert_int_equal(moe_device_open("cpu", NULL, &device), MOE_OK);
    t = moe_tensor_2d(NULL, MOE_F32, 2, 3);
    t.stride[0] = -4;
    assert_int_equal(moe_tensor_allocate(device, NULL, &t, given), MOE_ERROR_INVALID);
    t.stride[0] = INT64_MAX;
    assert_int_equal(moe_tensor_bytes(&t), -1);
    t.stride[0] = 4;
    assert_int_equal(moe_tensor_bytes(&t), sizeof given);
    assert_int_equal(moe_tensor_allocate(device, NULL, &t, given), MOE_OK);
    assert_int_equal(moe_memory_download(device, NULL, back, t.memory, 0, sizeof back), MOE_OK);
    assert_memory_equal(back, given, sizeof given);
    moe_memory_free(device, t.memory);
    moe_device_close(device);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(a_name_beats_the_environment, clear_environment),
        cmocka_unit_test_setup(a_named_backend_never_falls_back, clear_environment),
        cmocka_unit_test_setup(tiers_can_be_capped, clear_environment),
        cmocka_unit_test_setup(a_cap_must_be_a_count, clear_environment),
        cmocka_unit_test(every_backend_has_devices_or_a_reason),
        cmocka_unit_test(an_older_description_is_not_overrun),
        cmocka_unit_test(an_incomplete_driver_is_refused),
        cmocka_unit_test(a_tensor_has_bytes_and_can_be_uploaded),
        cmocka_unit_test(an_impossible_allocation_is_a_status)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
