set(MOE_TEST_SIZE normal CACHE STRING
  "small, normal, or large for full model shapes, which take minutes and about 16 GiB")

# Which devices and tiers exist is asked when ctest starts, as it may run on another machine.
configure_file(devices.cmake.in devices.cmake.in @ONLY)
file(GENERATE OUTPUT devices.cmake INPUT ${CMAKE_CURRENT_BINARY_DIR}/devices.cmake.in)
set_property(DIRECTORY APPEND PROPERTY TEST_INCLUDE_FILES ${CMAKE_CURRENT_BINARY_DIR}/devices.cmake)

add_subdirectory(core)
add_subdirectory(emulator)
add_subdirectory(ggml)
add_subdirectory(opencl)
add_subdirectory(parallel)
add_subdirectory(install)

find_program(MOE_PYTHON3 python3)
if(MOE_PYTHON3 AND CMAKE_SIZEOF_VOID_P EQUAL 8 AND NOT CMAKE_CROSSCOMPILING)
  add_test(NAME abi COMMAND ${MOE_PYTHON3} ${CMAKE_CURRENT_SOURCE_DIR}/abi/check.py
    $<TARGET_FILE:moe> $<TARGET_FILE:moe_static>)
  set_tests_properties(abi PROPERTIES ENVIRONMENT CC=${CMAKE_C_COMPILER})
else()
  moe_add_skipped_test(abi "it needs Python and a native 64-bit build")
endif()

# The figures are those of the same layer in PyTorch, in fp64.
add_executable(layer_example ${PROJECT_SOURCE_DIR}/docs/examples/layer.c)
moe_target_defaults(layer_example)
target_link_libraries(layer_example PRIVATE moe)
add_test(NAME example.layer COMMAND layer_example)
set_tests_properties(example.layer PROPERTIES PASS_REGULAR_EXPRESSION "= 2.261, d_x.* = 0.465"
  ENVIRONMENT ASAN_OPTIONS=detect_leaks=0) # its memory lasts as long as it does

# transformers writes its checkpoint and gives the figures, so that test needs the Python package.
add_executable(checkpoint_example ${PROJECT_SOURCE_DIR}/docs/examples/checkpoint.c)
moe_target_defaults(checkpoint_example)
target_link_libraries(checkpoint_example PRIVATE moe m)
if(MOE_PYTHON)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  add_test(NAME example.ctypes
    COMMAND Python::Interpreter ${PROJECT_SOURCE_DIR}/docs/examples/ctypes_route.py $<TARGET_FILE:moe>)
else()
  moe_add_skipped_test(example.ctypes "it needs MOE_PYTHON")
  moe_add_skipped_test(example.checkpoint "it needs MOE_PYTHON")
endif()

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/README.md)
file(READ ${PROJECT_SOURCE_DIR}/README.md readme)
string(REGEX REPLACE ".*```c\n([^`]*)```.*" "\\1" example "${readme}")
file(GENERATE OUTPUT readme.c CONTENT "${example}")
add_executable(readme_example ${CMAKE_CURRENT_BINARY_DIR}/readme.c)
target_link_libraries(readme_example PRIVATE moe)
add_test(NAME example.readme COMMAND readme_example)
set_tests_properties(example.readme PROPERTIES PASS_REGULAR_EXPRESSION "^expert 1 weighs 0.73")

function(add_program_test name expected)
  add_test(NAME program.${name} COMMAND moe_program ${ARGN})
  set_tests_properties(program.${name} PROPERTIES
    PASS_REGULAR_EXPRESSION "${expected}" FAIL_REGULAR_EXPRESSION "FAIL")
endfunction()

set(tiny --backend cpu --tokens 40 --hidden 64 --intermediate 32)
add_program_test(info "cpu:0.*tiers [a-z0-9_,-]*portable" info)
add_program_test(bench "backward .* ms.*gradient of shared.down.weight.*###"
  bench ${tiny} --model deepseek-v3)
add_program_test(bench-json "^{.*\"forward_ms\": [0-9].*\"backward_ms\": null.*}\n$"
  bench ${tiny} --op combine --forward --json)
add_program_test(bench-quantised "experts in bf16, with mxfp4 weights"
  bench ${tiny} --op experts --weights mxfp4 --forward --warm)
add_program_test(bench-decoding "1 threads.* T 1,.*came from memory.* T 3,.*came from memory"
  bench ${tiny} --tokens 1,3 --threads 1 --forward)
add_program_test(help "moe info.*--targets +prints.*--seed FIRST +the seed.*--threads N +threads" --help)
add_program_test(unknown-model "there is no model gpt-9" bench --backend cpu --model gpt-9)
add_program_test(unknown-option "unknown option --fast" check --fast)
add_program_test(unknown-backend "backend \"abacus\": unknown" check --backend abacus)
add_program_test(empty-filter "no case ran" check --backend cpu --filter abacus)
add_program_test(required "^moe: backend \"cpu\"" check --backend cpu:9 --if-present)
set_tests_properties(program.required PROPERTIES ENVIRONMENT "MOE_REQUIRE=opencl, CPU")
add_program_test(misspelt-requirement "MOE_REQUIRE names cpus" check --backend cpu:9 --if-present)
set_tests_properties(program.misspelt-requirement PROPERTIES ENVIRONMENT MOE_REQUIRE=cpus)
if(CMAKE_SYSTEM_NAME STREQUAL Linux AND NOT CMAKE_CROSSCOMPILING)
  add_test(NAME program.hard-conditions
    COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/program.sh $<TARGET_FILE:moe_program>)
endif()
