if(NOT MOE_HIP)
  return()
endif()
set(roots ${ROCM_PATH} $ENV{ROCM_PATH} /opt/rocm)
find_program(MOE_HIP_COMPILER hipcc HINTS ${roots} PATH_SUFFIXES bin)
find_library(MOE_HIP_RUNTIME amdhip64 HINTS ${roots} PATH_SUFFIXES lib lib64)
if(NOT MOE_HIP_COMPILER OR NOT MOE_HIP_RUNTIME)
  moe_driver_missing(MOE_HIP "hipcc and libamdhip64 were not found (set ROCM_PATH)")
  return()
endif()

set(MOE_HIP_ARCHITECTURES "" CACHE STRING "AMD targets to build for. Default: this machine's")
set(MOE_HIP_OPTIONS "" CACHE STRING "Further options for MOE_HIP_COMPILER")

# AMD code runs only on the target that it was built for, so there is no default that serves all.
set(targets ${MOE_HIP_ARCHITECTURES})
find_program(MOE_HIP_LISTER NAMES amdgpu-arch rocm_agent_enumerator
  HINTS ${roots} PATH_SUFFIXES bin llvm/bin)
if(NOT targets AND MOE_HIP_LISTER)
  execute_process(COMMAND ${MOE_HIP_LISTER} OUTPUT_VARIABLE listed ERROR_QUIET)
  string(REGEX MATCHALL "gfx[1-9][0-9a-f]+" targets "${listed}")
  list(REMOVE_DUPLICATES targets)
endif()
if(NOT targets)
  moe_driver_missing(MOE_HIP "there is no AMD GPU here and MOE_HIP_ARCHITECTURES names none")
  return()
endif()
moe_note_toolchain(hip ${MOE_HIP_COMPILER} ${targets})
list(TRANSFORM targets PREPEND --offload-arch=)

moe_add_port(hip TABLES tables.cu RUNTIME ${MOE_HIP_RUNTIME}
  COMPILE ${CMAKE_COMMAND} -E env HIP_PLATFORM=amd ${MOE_HIP_COMPILER} -x hip ${targets}
    ${MOE_HIP_OPTIONS})
