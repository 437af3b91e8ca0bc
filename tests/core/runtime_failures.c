/* Whichever call into a device's runtime fails, the library's call gives a status that says why,
 * the next call gives the right bits, and nothing is leaked. */
#include "calls.h"
#include "faults.h"

#include <string.h>

enum { SKIPPED = 77 };

static const char *planted_text;
static moe_device *device;
static void *memory;

typedef enum step { OPEN, ALLOCATE, UPLOAD, CALL, WAIT, DOWNLOAD, STEPS } step;

static moe_status take_step(step which, call_kind kind)
{
    const moe_buffer host = calls_arena();
    switch (which) {
    case OPEN:
        return moe_device_open("flaky", NULL, &device);
    case ALLOCATE:
        return moe_memory_allocate(device, host.bytes, &memory);
    case UPLOAD:
        return moe_memory_upload(device, NULL, memory, 0, host.memory, host.bytes);
    case CALL:
        return calls_make(kind);
    case WAIT:
        return moe_device_synchronize(device, NULL);
    default:
        return moe_memory_download(device, NULL, host.memory, memory, 0, host.bytes);
    }
}

/* Takes a step with its `event`-th event failing. Returns false if it has fewer. */
static bool take_spoilt_step(step which, call_kind kind, long event)
{
    countdown = event;
    const moe_status status = take_step(which, kind);
    const bool has_failed = countdown <= 0;
    countdown = 0;
    const bool says_why =
        strstr(moe_error_get(), planted_text) || strstr(moe_error_get(), "memory");
    if (has_failed ? status == MOE_OK || !says_why : status != MOE_OK)
        fail_msg("step %d of call %d, event %ld: status %d after \"%s\"", which, kind, event,
                 status, moe_error_get());
    return has_failed;
}

/* Takes the steps from `first` on. The `spoilt` one is taken again if its event made it fail. */
static bool take_steps(step first, call_kind kind, step spoilt, long event)
{
    bool has_failed = false;
    for (step which = first; which < STEPS; which++) {
        if (which == UPLOAD)
            calls_reset_on(device, memory);
        if (which == spoilt)
            has_failed = take_spoilt_step(which, kind, event);
        if (which != spoilt || has_failed)
            assert_int_equal(take_step(which, kind), MOE_OK);
    }
    return has_failed;
}

static void close_device(void)
{
    moe_memory_free(device, memory);
    moe_device_close(device);
}

/* On a new device each time, so that the call also has to build its program. */
static void in_each_step_of_a_devices_life(void **state)
{
    (void)state;
    const long before = live_objects;
    take_steps(OPEN, BIAS, STEPS, 0);
    close_device();
    const uint64_t right = calls_checksum();
    for (step spoilt = OPEN; spoilt < STEPS; spoilt++) {
        long event = 0;
        for (bool has_failed = true; has_failed;) {
            has_failed = take_steps(OPEN, BIAS, spoilt, ++event);
            close_device();
            if (calls_checksum() != right || live_objects != before)
                fail_msg("step %d, event %ld: a wrong result, or a leak of %ld", spoilt, event,
                         live_objects - before);
        }
        assert_true(event > 1);
    }
}

static void in_every_call(void **state)
{
    (void)state;
    take_steps(OPEN, BIAS, STEPS, 0);
    for (call_kind kind = ROUTE; kind < CALL_KINDS; kind++) {
        take_steps(UPLOAD, kind, STEPS, 0);
        const long before = live_objects;
        const uint64_t right = calls_checksum();
        long event = 1;
        for (; take_steps(UPLOAD, kind, CALL, event); event++)
            if (calls_checksum() != right || live_objects != before)
                fail_msg("call %d, event %ld: a wrong result, or a leak of %ld", kind, event,
                         live_objects - before);
        assert_true(event > 1);
    }
    close_device();
}

int test_runtime_failures(const moe_driver *driver, const char *planted)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(in_each_step_of_a_devices_life),
                                       cmocka_unit_test(in_every_call)};
    static moe_driver flaky;
    flaky = *driver;
    flaky.name = "flaky";
    planted_text = planted;
    int32_t devices = 0;
    if (driver->count(NULL, &devices, &(moe_message){{0}}) != MOE_OK)
        return SKIPPED;
    return moe_driver_register(&flaky) != MOE_OK ||
           cmocka_run_group_tests(tests, calls_open, calls_close) != 0;
}
