if(NOT MOE_CUDA)
  return()
endif()
include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  moe_driver_missing(MOE_CUDA "nvcc was not found")
  return()
endif()
enable_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER_ID STREQUAL "NVIDIA" OR CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.0)
  moe_driver_missing(MOE_CUDA "it needs NVIDIA's nvcc, 12.0 or later")
  return()
endif()

include(Architectures.cmake)
if(NOT DEFINED MOE_CUDA_ARCHITECTURES)
  moe_cuda_default_architectures(architectures ${CMAKE_CUDA_COMPILER})
  set(MOE_CUDA_ARCHITECTURES "${architectures}" CACHE STRING
    "Compute capabilities to build machine code for. The newest also gets PTX")
endif()
message(STATUS "MOE_CUDA_ARCHITECTURES: ${MOE_CUDA_ARCHITECTURES}")
moe_note_toolchain(cuda ${CMAKE_CUDA_COMPILER} ${MOE_CUDA_ARCHITECTURES})

function(moe_cuda_defaults target)
  moe_target_defaults(${target})
  set_target_properties(${target} PROPERTIES
    CUDA_STANDARD 17 CUDA_ARCHITECTURES OFF CUDA_RUNTIME_LIBRARY Static)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/backends/cuda)
  moe_cuda_define_newest(${target} ${MOE_CUDA_ARCHITECTURES})
  target_compile_options(${target} PRIVATE
    -Xcompiler=-Wall,-Wextra,-Wshadow,-fno-exceptions,-fno-threadsafe-statics
    $<$<BOOL:${MOE_WERROR}>:-Werror=all-warnings>)
endfunction()

# Adds sources to the driver, as the object library moe_cuda_NAME. They are built for those of
# MOE_CUDA_ARCHITECTURES that are at least FROM, or else for the one architecture ONLY.
function(moe_cuda_kernels name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "FROM;ONLY" "SOURCES")
  set(target moe_cuda_${name})
  add_library(${target} OBJECT ${arg_SOURCES})
  moe_cuda_defaults(${target})
  target_compile_options(${target} PRIVATE -Xfatbin=-compress-all)
  target_link_libraries(moe_cuda PRIVATE ${target})
  if(arg_ONLY)
    target_compile_options(${target} PRIVATE -gencode=arch=compute_${arg_ONLY},code=sm_${arg_ONLY})
    return()
  endif()
  moe_cuda_architectures(${target} ${arg_FROM} ${MOE_CUDA_ARCHITECTURES})
endfunction()

add_library(moe_cuda MODULE tables.cu)
moe_cuda_defaults(moe_cuda)
# The static runtime stays private to the module, whichever one the application has loaded.
target_link_options(moe_cuda PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)

include(../gpu/sources.cmake)
moe_cuda_kernels(portable FROM 75 SOURCES ${MOE_GPU_SOURCES})
include(sm90/sources.cmake)
moe_cuda_kernels(sm90 ONLY 90a SOURCES ${MOE_SM90_SOURCES})
moe_cuda_kernels(sm80 FROM 80 SOURCES
  sm80/gemv.cu sm80/narrow_gemms.cu sm80/quant_gemv.cu sm80/reduce_gemm.cu sm80/row_gemm.cu
  sm80/stream/packs/gemm.cu sm80/stream/groups/blocks.cu sm80/stream/groups/planes.cu)

include(Cutlass.cmake)

if(MOE_TESTS)
  add_subdirectory(${PROJECT_SOURCE_DIR}/tests/cuda ${PROJECT_BINARY_DIR}/tests/cuda)
endif()
