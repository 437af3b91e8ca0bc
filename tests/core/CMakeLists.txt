# Formats that came after a driver was built must reach it dequantised.
moe_add_driver(first first_driver.c $<TARGET_OBJECTS:moe_cpu>)
set_target_properties(moe_first PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(moe_first PRIVATE ${MOE_LINK_FLAGS})
moe_add_conformance(first-driver BACKEND first DRIVER moe_first FILTER formats/,format-values/)

find_path(CMOCKA_INCLUDE_DIR cmocka.h)
find_library(CMOCKA_LIBRARY cmocka)
if(NOT CMOCKA_INCLUDE_DIR OR NOT CMOCKA_LIBRARY)
  moe_add_skipped_test(core "cmocka is not installed (libcmocka-dev)")
  return()
endif()
find_package(Threads REQUIRED)

add_library(core_calls STATIC calls.c)
moe_target_defaults(core_calls)
target_include_directories(core_calls SYSTEM PUBLIC ${CMOCKA_INCLUDE_DIR})
target_compile_definitions(core_calls PUBLIC _POSIX_C_SOURCE=200809L)
target_compile_options(core_calls PUBLIC -Wno-missing-field-initializers)
target_link_libraries(core_calls PUBLIC moe_headers ${CMOCKA_LIBRARY})

foreach(name devices operands options sizes threads)
  add_executable(${name}_test ${name}_test.c)
  moe_target_defaults(${name}_test)
  target_link_libraries(${name}_test PRIVATE core_calls moe)
  add_test(NAME core.${name} COMMAND ${name}_test)
endforeach()
target_link_libraries(threads_test PRIVATE Threads::Threads moe_test_openmp)
set_tests_properties(core.devices PROPERTIES ENVIRONMENT ASAN_OPTIONS=allocator_may_return_null=1)
# LLVM's OpenMP runtime keeps a block for each thread that has called it.
file(CONFIGURE OUTPUT leaks.txt CONTENT "leak:libomp.so\n")
set_tests_properties(core.threads PROPERTIES
  ENVIRONMENT LSAN_OPTIONS=suppressions=${CMAKE_CURRENT_BINARY_DIR}/leaks.txt)

# These two take the place of the static library's own, which were compiled with OpenMP.
add_executable(pool_test threads_test.c
  ${PROJECT_SOURCE_DIR}/backends/cpu/pool.c ${PROJECT_SOURCE_DIR}/backends/cpu/threads.c)
moe_target_defaults(pool_test)
target_compile_definitions(pool_test PRIVATE _GNU_SOURCE)
target_link_libraries(pool_test PRIVATE core_calls moe_static Threads::Threads)
add_test(NAME core.pool COMMAND pool_test)

add_library(core_faults STATIC faults.c runtime_failures.c)
moe_target_defaults(core_faults)
target_link_libraries(core_faults PUBLIC core_calls moe_static)
target_link_options(core_faults INTERFACE
  LINKER:--wrap=malloc,--wrap=calloc,--wrap=posix_memalign,--wrap=free)

add_executable(failures_test failures_test.c)
moe_target_defaults(failures_test)
target_link_libraries(failures_test PRIVATE core_faults)
add_test(NAME core.failures COMMAND failures_test)

# Core is compiled again for the fuzzer, which is guided by its branches and not by the kernels'.
if(CMAKE_C_COMPILER_ID STREQUAL "Clang" AND CMAKE_C_FLAGS MATCHES "sanitize=address")
  get_target_property(core_sources moe_core SOURCES)
  list(TRANSFORM core_sources PREPEND ${PROJECT_SOURCE_DIR}/core/)
  add_executable(fuzz fuzz.c ${core_sources} $<TARGET_OBJECTS:moe_cpu>)
  moe_target_defaults(fuzz)
  target_compile_definitions(fuzz PRIVATE MOE_VERSION_TEXT="${PROJECT_VERSION}" _DEFAULT_SOURCE)
  target_compile_options(fuzz PRIVATE -fsanitize=fuzzer)
  target_link_libraries(fuzz PRIVATE core_calls -fsanitize=fuzzer ${MOE_LINK_FLAGS})
  add_test(NAME core.fuzz COMMAND fuzz -seed=1 -runs=100000 -max_len=32 -len_control=0 -timeout=60)
endif()
