/* Whichever allocation, copy or launch fails, the call gives a status, the next call works, and
 * nothing is leaked. This is core's share: the CPU driver is copied into one, "flaky", that has
 * only the required slots. */
#include "calls.h"
#include "faults.h"

#include "core/runtime/registry.h"

#include <stdio.h>
#include <string.h>

static moe_status fault(moe_message *why)
{
    snprintf(why->text, sizeof why->text, "a planted fault");
    return MOE_ERROR_DEVICE;
}

static moe_status open_device(const moe_open_args *args, void **device, moe_message *why)
{
    return fails() ? fault(why) : moe_driver_cpu_v1.open(args, device, why);
}

static moe_status upload(moe_launch *launch, void *memory, int64_t offset, const void *host,
                         int64_t bytes)
{
    return fails() ? fault(launch->why)
                   : moe_driver_cpu_v1.upload(launch, memory, offset, host, bytes);
}

static moe_status download(moe_launch *launch, void *host, void *memory, int64_t offset,
                           int64_t bytes)
{
    return fails() ? fault(launch->why)
                   : moe_driver_cpu_v1.download(launch, host, memory, offset, bytes);
}

static moe_status row_gemm(moe_launch *launch, const moe_row_gemm_desc *desc)
{
    return fails() ? fault(launch->why) : moe_driver_cpu_v1.row_gemm(launch, desc);
}

static moe_status reduce_gemm(moe_launch *launch, const moe_reduce_gemm_desc *desc)
{
    return fails() ? fault(launch->why) : moe_driver_cpu_v1.reduce_gemm(launch, desc);
}

static int set_up(void **state)
{
    static moe_driver flaky;
    memcpy(&flaky, &moe_driver_cpu_v1, offsetof(moe_driver, can_address));
    flaky.name = "flaky";
    flaky.open = open_device;
    flaky.upload = upload;
    flaky.download = download;
    flaky.row_gemm = row_gemm;
    flaky.reduce_gemm = reduce_gemm;
    return moe_driver_register(&flaky) != MOE_OK || calls_open(state);
}

typedef moe_status action(call_kind kind);

/* Fails each event of `act` in turn, the opening of its device included. Returns how many it has.
 */
static long fail_each_event(const char *backend, action *act, call_kind kind)
{
    for (long event = 1;; event++) {
        calls_reset(); /* on a device of its own */
        const long before = live_objects;
        the.context.threads = 1; /* one of several threads may do without its buffer */
        countdown = event;
        moe_status status = moe_device_open(backend, NULL, &the.context.device);
        if (status == MOE_OK)
            status = act(kind);
        const bool has_failed = countdown <= 0;
        countdown = 0;
        if (has_failed ? status != MOE_ERROR_MEMORY && status != MOE_ERROR_DEVICE
                       : status != MOE_OK)
            fail_msg("call %d on %s, event %ld: status %d", kind, backend, event, status);
        if (has_failed)
            assert_non_null(
                strstr(moe_error_get(), status == MOE_ERROR_MEMORY ? "memory" : "fault"));
        if (the.context.device)
            assert_int_equal(act(kind), MOE_OK);
        moe_device_close(the.context.device);
        if (live_objects != before)
            fail_msg("call %d on %s, event %ld: a leak", kind, backend, event);
        if (!has_failed)
            return event - 1;
    }
}

static void in_every_call(void **state)
{
    (void)state;
    enum { OPENING_FLAKY = 5 };
    for (call_kind kind = ROUTE; kind < CALL_KINDS; kind++) {
        fail_each_event("cpu", calls_make, kind);
        assert_true(fail_each_event("flaky", calls_make, kind) > OPENING_FLAKY);
    }
}

static const char *copy_to_self(void *user, void *stream, const moe_transfer *transfers,
                                int32_t count)
{
    return fails() ? "a planted fault" : calls_copy_to_self(user, stream, transfers, count);
}

static moe_status exchange_step(int32_t rows_per_peer)
{
    static int32_t dropped, refused;
    const moe_tensor x = the.experts.x;
    const moe_transport transport = {sizeof transport, 0, 1, .all_to_all = copy_to_self};
    const moe_peers_args shapes = {sizeof shapes, NULL, 4, 2, 8, MOE_F32, rows_per_peer};
    const moe_exchange_plan_args plan = {
        sizeof plan, the.experts.ids, {0}, moe_tensor_1d(&dropped, MOE_I32, 1), the.experts.saved};
    moe_exchange_args trip = {sizeof trip, x, .rows = the.experts.y, .saved = plan.saved};
    if (rows_per_peer)
        trip.refused = moe_tensor_1d(&refused, MOE_I32, 1);
    moe_peers *peers = NULL;
    moe_exchange *exchange = NULL;
    moe_status status = moe_peers_open(&the.context, &transport, &shapes, &peers);
    if (status == MOE_OK)
        status = moe_exchange_open(peers, &exchange);
    if (status == MOE_OK)
        status = moe_exchange_plan(exchange, &the.context, &plan);
    if (status == MOE_OK)
        status = moe_exchange_send(exchange, &the.context, &trip);
    if (status == MOE_OK)
        status = moe_exchange_return(exchange, &the.context, &trip);
    if (status == MOE_OK) /* withdrawing allocates too */
        status = moe_exchange_send(exchange, &the.context, NULL);
    moe_exchange_close(exchange);
    moe_peers_close(peers);
    return status == MOE_ERROR_INVALID && strstr(moe_error_get(), "args") ? MOE_OK : status;
}

static moe_status both_exchanges(call_kind kind)
{
    (void)kind;
    const moe_status status = exchange_step(0);
    return status == MOE_OK ? exchange_step((int32_t)the.experts.x.shape[0]) : status;
}

static void in_an_exchange(void **state)
{
    (void)state;
    assert_true(fail_each_event("cpu", both_exchanges, 0) > 20);
    assert_true(fail_each_event("flaky", both_exchanges, 0) > 100);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(in_every_call),
                                       cmocka_unit_test(in_an_exchange)};
    return cmocka_run_group_tests(tests, set_up, calls_close);
}
