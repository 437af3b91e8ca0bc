# backends/gpu compiled as host C++, once for each kind of device that it must run on.
include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(STATUS "The GPU emulator is not built, as there is no C++ compiler")
  return()
endif()
enable_language(CXX)
find_package(Threads REQUIRED)

include(${PROJECT_SOURCE_DIR}/backends/gpu/sources.cmake)
set_source_files_properties(${MOE_GPU_SOURCES} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS -xc++)

function(moe_add_emulator name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "F64;MATRIX" "WARP;SHARED_KIB" "")
  moe_add_driver(${name} ${MOE_GPU_SOURCES} fibre.cpp machine.cpp tables.cpp)
  # Away from the library, where it would be found as a backend.
  set_target_properties(moe_${name} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  target_include_directories(moe_${name} PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
  target_compile_definitions(moe_${name} PRIVATE
    MOE_PORT_NAME="${name}" MOE_PORT_DRIVER=moe_driver_${name}_v1
    MOE_EMULATOR_WARP=${arg_WARP} MOE_EMULATOR_SHARED_KIB=${arg_SHARED_KIB}
    MOE_EMULATOR_F64=$<BOOL:${arg_F64}> MOE_EMULATOR_MATRIX=$<BOOL:${arg_MATRIX}>)
  # Kernels read one type's memory as another's. A misaligned access traps, as it does on a GPU.
  target_compile_options(moe_${name} PRIVATE
    -O2 -fno-exceptions -fno-rtti -fno-strict-aliasing -Wno-unknown-pragmas
    -fsanitize=alignment -fsanitize-undefined-trap-on-error)
  target_link_libraries(moe_${name} PRIVATE Threads::Threads)
endfunction()

moe_add_emulator(emu32 WARP 32 SHARED_KIB 99 F64 MATRIX)
moe_add_emulator(emu64 WARP 64 SHARED_KIB 64 F64 MATRIX)
moe_add_emulator(emucorex WARP 64 SHARED_KIB 48)

option(MOE_EMULATE_HOPPER "Add the sm90 tier to the GPU emulator" OFF)
if(MOE_EMULATE_HOPPER)
  add_subdirectory(hopper)
endif()

# Every tier takes the small cases, and the products that span several tiles.
set(tiled gemm/tiles/bf16 gemm/tiles-slots/fp16 gemm/tiles-fp32-grads/bf16 gemm/long-dense/bf16
  experts/tiles-gpt-oss/bf16 experts/tiles-two-tensors/fp16 experts/tiles-two-transposed/bf16
  experts/tiles-invariant/bf16 gemm/decode experts/decode-1/ experts/decode-3 experts/decode-128/bf16
  quantised/mxfp4-decode-1/bf16 quantised/fp8-decode-1/fp16 quant-codes/
  formats/q4_k-few)
list(JOIN tiled , tiled)
foreach(pair emu32:sm80 emu32:wmma emu32:portable emu64:mfma emucorex:portable)
  string(REPLACE : ";" pair ${pair})
  list(POP_FRONT pair name tier)
  set(device BACKEND ${name} DRIVER moe_${name} TIER ${tier})
  moe_add_conformance(${name}.${tier} ${device} SIZE small)
  moe_add_conformance(${name}.${tier}.tiles ${device} FILTER ${tiled})
endforeach()

moe_add_conformance(emu32.sm80.formats BACKEND emu32 DRIVER moe_emu32 TIER sm80
  FILTER fast-formats/stream,fast-formats/alone,fast-values,adapters/rank-16/bf16,adapters/rank-40,adapters/shifted)

# RDNA 4 differs from RDNA 3 only in how a fragment lies, so the small GEMMs are enough.
moe_add_conformance(emu32.wmma12 BACKEND emu32 DRIVER moe_emu32 TIER wmma12 SIZE small
  FILTER gemm/,experts/ ENVIRONMENT MOE_LOG=1)
set_tests_properties(conformance.emu32.wmma12 PROPERTIES
  PASS_REGULAR_EXPRESSION "wmma12/reduce_gemm" FAIL_REGULAR_EXPRESSION "FAIL;differs from")

# AMD's kernel for few rows must take each of its formats, in every layout.
set(streamed experts/decode-128/fp16 quantised/mxfp4-decode-rows quantised/fp8-decode-rows
  stream-nvfp4-rows/bf16 stream-uint4-one stream-uint4-zeros-rows/fp16 fast-values/nvfp4
  fast-values/uint4-zeros/bf16 fast-values/fp8-blocks)
list(JOIN streamed , streamed)
foreach(pair emu64:mfma emu32:wmma emu32:wmma12)
  string(REPLACE : ";" pair ${pair})
  list(POP_FRONT pair name tier)
  moe_add_conformance(${name}.${tier}.stream BACKEND ${name} DRIVER moe_${name} TIER ${tier}
    FILTER ${streamed} ENVIRONMENT MOE_LOG=1)
  set_tests_properties(conformance.${name}.${tier}.stream PROPERTIES
    PASS_REGULAR_EXPRESSION "${tier}/stream.* 0 failed" FAIL_REGULAR_EXPRESSION "gemv;row_gemm;dequantise")
endforeach()

moe_add_conformance(emu64.gfx90a BACKEND emu64 DRIVER moe_emu64 TIER mfma SIZE small FILTER /fp16
  ENVIRONMENT MOE_EMULATOR_GFX90A=1 MOE_LOG=1)
set_tests_properties(conformance.emu64.gfx90a PROPERTIES FAIL_REGULAR_EXPRESSION "differs from")

# The CUTLASS tier, around a stand-in for its GEMM. It takes few of the small cases.
set(grouped gemm/tiles/bf16 gemm/tiles-gather-transposed/fp16 gemm/tiles-accumulate/bf16
  gemm/tiles-fp32-grads/fp16 gemm/tiles-other-grad-layout/bf16 gemm/tiles-dense/bf16
  gemm/tiles-misaligned/bf16 experts/tiles/bf16 experts/tiles-two-t experts/tiles-accumulate/fp16
  experts/tiles-live/bf16 experts/tiles-expert-map/bf16 experts/tiles-invariant/bf16
  layer/accumulate/bf16 quantised/mxfp4-many-rows/bf16 quantised/adapters-mxfp4-tiles/bf16)
list(JOIN grouped , grouped)
moe_add_conformance(emu32.cutlass BACKEND emu32 DRIVER moe_emu32 FILTER ${grouped}
  ENVIRONMENT MOE_EMULATOR_CUTLASS=1 MOE_LOG=1)
set_tests_properties(conformance.emu32.cutlass PROPERTIES
  PASS_REGULAR_EXPRESSION "d_z: cutlass/row_gemm.*cutlass/reduce_gemm.* 0 failed")

foreach(name emu32 emu64)
  set(device BACKEND ${name} DRIVER moe_${name})
  moe_add_conformance(${name}.fuse-no-epilogue ${device} SIZE small FUSION no-epilogue)
  moe_add_conformance(${name}.fuse-nothing ${device} SIZE small FUSION nothing)
  moe_add_conformance(${name}.routing ${device} FILTER route/,plan/,tiles/4,blocks/,combine/)
endforeach()

# The sizes of the stacks and models in docs/migrating.md, and more tokens than a grid has lines.
set(stacks miles tiles/1 tiles/2 tiles/3 tiles/9 layer/deepseek-v3/bf16 layer/deepseek-v4/bf16
  layer/nemotron-h/bf16 layer/gemma-4/bf16 layer/switch/bf16 hard-toy/grid-65537)
list(JOIN stacks , stacks)
moe_add_conformance(emucorex.stacks BACKEND emucorex DRIVER moe_emucorex FILTER ${stacks})

if(TARGET core_faults)
  add_executable(emulator_failures_test failures_test.c $<TARGET_OBJECTS:moe_emu64>)
  moe_target_defaults(emulator_failures_test)
  set_target_properties(emulator_failures_test PROPERTIES LINKER_LANGUAGE CXX)
  target_link_libraries(emulator_failures_test PRIVATE core_faults)
  add_test(NAME emu64.failures COMMAND emulator_failures_test)

  add_executable(emulator_cap_test cap_test.c $<TARGET_OBJECTS:moe_emu32>)
  moe_target_defaults(emulator_cap_test)
  set_target_properties(emulator_cap_test PROPERTIES LINKER_LANGUAGE CXX)
  target_link_libraries(emulator_cap_test PRIVATE core_calls moe_static Threads::Threads)
  add_test(NAME emu32.cap COMMAND emulator_cap_test)
endif()

# The checks made on opening a device must find each defect that the emulator can put on.
function(add_fault_test name fault expected)
  add_test(NAME ${name}.finds-${fault}
    COMMAND moe_program check --backend ${name} --size small --filter experts/swiglu)
  set_tests_properties(${name}.finds-${fault} PROPERTIES
    PASS_REGULAR_EXPRESSION "${expected}" FAIL_REGULAR_EXPRESSION FAIL
    ENVIRONMENT "MOE_LOG=1;MOE_EMULATOR_FAULT=${fault};MOE_DRIVER_PATH=$<TARGET_FILE_DIR:moe_${name}>")
endfunction()

add_fault_test(emucorex warp-width "reports warps of 32 and the kernels were built for 64")
add_fault_test(emucorex shuffle "routing to 8 of 256 experts, or its plan, came out wrong")
add_fault_test(emu64 matrix "mfma/[a-z_]* differs.*tiers portable,.* 0 failed")
add_fault_test(emu64 subnormals "mfma/[a-z_]* differs.*tiers portable,.* 0 failed")
add_fault_test(emu64 conversion "mfma/stream differs from portable/quant_gemv.*tiers portable,.* 0 failed")
add_fault_test(emu32 matrix "sm80/[a-z_]* differs.*wmma/[a-z_]* differs.*wmma12/[a-z_]* differs.*tiers portable,.* 0 failed")
add_fault_test(emu32 grouped "cutlass/reduce_gemm differs.*tiers sm80,.* 0 failed")
set_property(TEST emu32.finds-grouped APPEND PROPERTY ENVIRONMENT MOE_EMULATOR_CUTLASS=1)
