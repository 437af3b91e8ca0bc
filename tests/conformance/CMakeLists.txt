find_package(Threads REQUIRED)
add_library(moe_conformance STATIC
  check.c draw.c expect.c operand.c parameters.c quantised_draw.c routing.c run.c suite.c
  activation.c combine.c experts.c formats.c gemm.c layer.c losses.c plan.c quantised.c route.c
  adapters.c fast_formats.c fp8_weights.c int8.c tables.c
  exchange.c fp16_range.c hard.c hard_calls.c hard_routing.c hard_toy.c huge.c long_sums.c
  random.c sizes.c stages.c)
moe_target_defaults(moe_conformance)
target_compile_definitions(moe_conformance PRIVATE _POSIX_C_SOURCE=200809L)
# A row of a table names only what it does not leave at zero.
target_compile_options(moe_conformance PUBLIC -Wno-missing-field-initializers)
target_link_libraries(moe_conformance PUBLIC moe moe_reference PRIVATE Threads::Threads)
