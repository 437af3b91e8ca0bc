/* What is promised of the workspace and of `saved`, and the limits on sizes. */
#include "calls.h"

static const call_shape models[] = {
    {4096, 2880, 2880, 8, 2, MOE_BF16},  {8192, 2880, 2880, 32, 4, MOE_BF16},
    {8192, 2048, 768, 128, 8, MOE_BF16}, {8192, 2048, 512, 256, 8, MOE_BF16},
    {16384, 2048, 1024, 64, 8, MOE_F16}, {8192, 4096, 14336, 8, 2, MOE_BF16},
    {24576, 1536, 256, 128, 8, MOE_F32}, {8192, 7168, 2048, 32, 8, MOE_BF16}};

static moe_sizes sizes_at(call_shape shape, int64_t tokens, call_kind kind)
{
    shape.tokens = tokens;
    calls_reset_shapes(shape);
    return calls_measure(kind);
}

static void workspace_never_shrinks_as_tokens_grow(void **state)
{
    (void)state;
    for (size_t m = 0; m < COUNT(models); m++)
        for (call_kind kind = ROUTE; kind < CALL_KINDS; kind++) {
            int64_t previous = 0;
            for (int64_t tokens = 0; tokens < 60000; tokens += tokens < 300 ? 1 : tokens / 7) {
                const int64_t bytes = sizes_at(models[m], tokens, kind).workspace;
                if (bytes < previous)
                    fail_msg("call %d of model %zu needs less at %lld tokens", kind, m,
                             (long long)tokens);
                previous = bytes;
            }
        }
}

static void saved_is_a_line_in_the_tokens(void **state)
{
    (void)state;
    const call_shape odd = {0, 33, 7, 5, 3, MOE_BF16};
    for (call_kind kind = EXPERTS; kind <= LAYER_BACKWARD; kind++) {
        const call_kind forward = kind < LAYER ? EXPERTS : LAYER;
        const int64_t base = sizes_at(odd, 0, forward).saved;
        const int64_t slope = sizes_at(odd, 1, forward).saved - base;
        assert_true(slope > 0);
        for (int64_t tokens = 0; tokens < 100000; tokens += 1 + tokens / 3)
            assert_int_equal(sizes_at(odd, tokens, kind).saved, base + slope * tokens);
    }
}

static void memory_stays_within_its_limits(void **state)
{
    (void)state;
    for (size_t m = 0; m < COUNT(models); m++)
        for (call_kind kind = EXPERTS; kind <= EXPERTS_BACKWARD; kind++) {
            const call_shape s = models[m];
            const int64_t slots = s.tokens * s.top_k;
            const int64_t element = s.dtype == MOE_F32 ? 4 : 2;
            const moe_sizes sizes = sizes_at(s, s.tokens, kind);
            const int64_t z = slots * 2 * s.width * element;
            const int64_t rows = slots * (s.hidden + 3 * s.width) * element;
            assert_in_range(sizes.saved, z, z + 32 * slots + 16 * s.experts + 4096);
            assert_in_range(sizes.workspace, 1, rows + rows / 20 + (16 << 20));
        }
}

static void so_does_the_gradient_of_a_weight_on_the_input(void **state)
{
    (void)state;
    for (size_t m = 0; m < COUNT(models); m++) {
        const call_shape s = models[m];
        calls_reset_shapes(s);
        the.experts.weight_on_input = true;
        const int64_t rows =
            s.tokens * s.top_k * (s.hidden + 3 * s.width) * (s.dtype == MOE_F32 ? 4 : 2);
        assert_in_range(calls_measure(EXPERTS_BACKWARD).workspace, 1,
                        rows + rows / 20 + (16 << 20));
    }
}

static void measuring_only_raises(void **state)
{
    (void)state;
    moe_sizes sizes = {INT64_MAX, 0};
    calls_reset();
    const uint64_t before = calls_checksum();
    the.context.measure = &sizes;
    assert_int_equal(calls_make(LAYER), MOE_OK);
    assert_int_equal(sizes.workspace, INT64_MAX);
    assert_true(sizes.saved > 0);
    assert_true(calls_checksum() == before);
}

static void expect_too_large(call_shape shape, call_kind kind, const char *name)
{
    moe_sizes sizes = {0};
    calls_reset_shapes(shape);
    the.context.measure = &sizes;
    expect_refusal(kind, name);
}

static void sizes_past_the_limits_are_refused(void **state)
{
    (void)state;
    expect_too_large((call_shape){1 << 28, 8, 8, 8, 8, MOE_F32}, EXPERTS, "ids");
    expect_too_large((call_shape){1 << 28, 8, 8, 8, 8, MOE_F32}, LAYER, "2^31");
    expect_too_large((call_shape){1, 8, 8, 65536, 2, MOE_F32}, EXPERTS, "65535");
    expect_too_large((call_shape){1, 8, 8, 65536, 2, MOE_F32}, PLAN, "65535");
    expect_too_large((call_shape){1, 8, 8, 2000, 1025, MOE_F32}, ROUTE, "top_k");
    expect_too_large((call_shape){1, 8, 8, 67, 68, MOE_F32}, ROUTE, "top_k");
    expect_too_large((call_shape){32768 * 16 + 1, 8, 8, 4, 1, MOE_F32}, TILES, "32768");
    /* Each length is allowed, but not their product: of a weight, and of what a call takes. */
    expect_too_large((call_shape){1, 1 << 24, 1 << 24, 1 << 10, 1, MOE_F32}, EXPERTS, "2^52");
    expect_too_large((call_shape){1 << 30, 1, 1 << 26, 1, 1, MOE_F32}, EXPERTS,
                     "more than can exist");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(workspace_never_shrinks_as_tokens_grow),
        cmocka_unit_test(saved_is_a_line_in_the_tokens),
        cmocka_unit_test(memory_stays_within_its_limits),
        cmocka_unit_test(so_does_the_gradient_of_a_weight_on_the_input),
        cmocka_unit_test(measuring_only_raises),
        cmocka_unit_test(sizes_past_the_limits_are_refused)};
    return cmocka_run_group_tests(tests, calls_open, calls_close);
}
