# A kernel may be launched before its predecessor ends only if its code waits for that one. These
# need no card: each builds a kernel for one list of architectures, and reads its PTX.
set(lists 80 75-80 80-90 90-80)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
  list(APPEND lists 100-120)
endif()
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

add_test(NAME cuda.architectures COMMAND ${CMAKE_COMMAND} -DNVCC=${CMAKE_CUDA_COMPILER}
  -P ${CMAKE_CURRENT_SOURCE_DIR}/architectures.cmake)
