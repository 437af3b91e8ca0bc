find_package(OpenMP COMPONENTS C)
add_library(moe_test_openmp INTERFACE)
if(OpenMP_C_FOUND)
  target_link_libraries(moe_test_openmp INTERFACE OpenMP::OpenMP_C)
else()
  target_compile_options(moe_test_openmp INTERFACE -Wno-unknown-pragmas)
endif()

add_library(moe_reference STATIC
  activation.c choice.c combine.c experts.c formats.c gemm.c gguf.c layer.c losses.c matrix.c plan.c
  storage.c weights.c)
moe_target_defaults(moe_reference)
target_link_libraries(moe_reference PUBLIC m moe_test_openmp)

if(MOE_TESTS)
  add_executable(oracle_test oracle_test.c)
  moe_target_defaults(oracle_test)
  target_compile_options(oracle_test PRIVATE -Wno-missing-field-initializers)
  target_link_libraries(oracle_test PRIVATE moe_reference)
  add_test(NAME oracle COMMAND oracle_test)
endif()
