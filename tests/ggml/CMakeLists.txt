# Programs on ggml's public API: two tests, and compare_ggml.
set(MOE_GGML_LIBRARIES "" CACHE PATH
  "The folder of libggml-base.so and libggml-cpu.so: builds the tests and timings beside ggml")
if(NOT MOE_GGML_LIBRARIES)
  moe_add_skipped_test(ggml.kernels "it needs MOE_GGML_LIBRARIES")
  moe_add_skipped_test(ggml.backend "it needs MOE_GGML and MOE_GGML_LIBRARIES")
  return()
endif()

find_path(ggml_headers ggml.h HINTS ${MOE_GGML}/include ${MOE_GGML_LIBRARIES}/../include
  NO_CACHE REQUIRED)
add_library(ggml_block STATIC block.c)
moe_target_defaults(ggml_block)
target_include_directories(ggml_block SYSTEM PUBLIC ${ggml_headers})
target_compile_options(ggml_block PUBLIC -Wno-missing-field-initializers)
target_link_directories(ggml_block PUBLIC ${MOE_GGML_LIBRARIES})
target_link_libraries(ggml_block PUBLIC moe ggml-cpu ggml-base m)

function(add_ggml_program name source)
  add_executable(${name} ${source})
  moe_target_defaults(${name})
  target_link_libraries(${name} PRIVATE ggml_block ${ARGN})
endfunction()

add_ggml_program(compare_ggml ${PROJECT_SOURCE_DIR}/tools/comparison/ggml.c)
add_ggml_program(ggml_kernels_test kernels_test.c)
add_test(NAME ggml.kernels COMMAND ggml_kernels_test)

if(TARGET ggml-moe)
  add_ggml_program(ggml_backend_test backend_test.c ggml)
  add_test(NAME ggml.backend COMMAND ggml_backend_test $<TARGET_FILE:ggml-moe>)
else()
  moe_add_skipped_test(ggml.backend "it needs ggml's sources, in MOE_GGML")
endif()
