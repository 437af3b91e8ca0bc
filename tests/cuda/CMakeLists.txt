# A kernel may be launched before its predecessor ends only if its code waits for that one. These
# need no card: each builds a kernel for one list of architectures, and reads its PTX.
set(lists 80 75-80 80-90 90-80)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
  list(APPEND lists 100-120)
endif()
set(architectures ${MOE_CUDA_ARCHITECTURES})
foreach(list IN LISTS lists)
  set(target cuda_launch_${list})
  string(REPLACE - ";" MOE_CUDA_ARCHITECTURES ${list})
  add_executable(${target} launch.cu)
  moe_cuda_defaults(${target})
  moe_cuda_architectures(${target} 75 ${MOE_CUDA_ARCHITECTURES})
  target_compile_options(${target} PRIVATE --no-compress)
  target_link_options(${target} PRIVATE LINKER:--wrap=cudaLaunchKernelExC)
  add_test(NAME cuda.launch.${list} COMMAND sh -c [[
    if grep -q griddepcontrol.wait "$0"; then waits=overlaps; else waits=serial; fi
    test "$("$0")" = $waits]] $<TARGET_FILE:${target}>)
endforeach()
set(MOE_CUDA_ARCHITECTURES ${architectures})

add_test(NAME cuda.architectures COMMAND ${CMAKE_COMMAND} -DNVCC=${CMAKE_CUDA_COMPILER}
  -P ${CMAKE_CURRENT_SOURCE_DIR}/architectures.cmake)

# The test cuda.NAME: NAME.cu and all of the driver, on a pretend card.
function(add_pretend_test name)
  set(target cuda_${name})
  add_executable(${target} ${name}.cu pretend_card.cu $<TARGET_OBJECTS:moe_cuda>)
  moe_cuda_defaults(${target})
  get_target_property(kernels moe_cuda LINK_LIBRARIES)
  target_link_libraries(${target} PRIVATE ${kernels})
  file(READ pretend_card.cu source)
  string(REGEX MATCHALL "__wrap_[A-Za-z0-9_]+" calls "${source}")
  list(TRANSFORM calls REPLACE __wrap_ LINKER:--wrap=)
  target_link_options(${target} PRIVATE ${calls})
  add_test(NAME cuda.${name} COMMAND ${target})
endfunction()
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS pretend_card.cu)

add_pretend_test(cap)
if(TARGET moe_cuda_cutlass90)
  add_pretend_test(cutlass)
  target_include_directories(cuda_cutlass SYSTEM PRIVATE ${MOE_CUTLASS_INCLUDE_DIR})
endif()

# On a real card. Had the tier failed its check at opening, the suite would pass on the next one.
if(TARGET moe_cuda_grouped)
  add_test(NAME cuda.cutlass.opens
    COMMAND moe_program check --backend cuda --tier cutlass --if-present --filter gemm/tiles/bf16)
  set_tests_properties(cuda.cutlass.opens PROPERTIES SKIP_RETURN_CODE 77 ENVIRONMENT MOE_LOG=1
    PASS_REGULAR_EXPRESSION "cutlass/row_gemm.*cutlass/reduce_gemm.* 0 failed")
endif()
