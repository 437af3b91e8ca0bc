# The tier whose GEMMs are CUTLASS's. AUTO builds it for the Blackwell cards among the architectures.
# ON also builds it for a B200 and for Hopper, where it runs only on request.
if(NOT MOE_CUTLASS)
  return()
endif()
set(cards ${MOE_CUDA_ARCHITECTURES})
list(TRANSFORM cards REPLACE "[a-z]$" "")
list(FILTER cards INCLUDE REGEX "^10[03]$")
if(NOT MOE_CUTLASS STREQUAL "AUTO")
  list(PREPEND cards 90 100)
endif()
list(REMOVE_DUPLICATES cards)
if(NOT cards)
  return()
endif()

# PyPI's package keeps the headers among its modules.
find_package(Python QUIET COMPONENTS Interpreter)
find_path(MOE_CUTLASS_INCLUDE_DIR cutlass/gemm/group_array_problem_shape.hpp
  HINTS ${Python_SITELIB}/cutlass_library/source/include $ENV{CONDA_PREFIX}/include
  DOC "The folder of CUTLASS's headers, which holds cutlass and cute")
set(version 0)
if(EXISTS ${MOE_CUTLASS_INCLUDE_DIR}/cutlass/version.h)
  file(STRINGS ${MOE_CUTLASS_INCLUDE_DIR}/cutlass/version.h version
    REGEX "^#define CUTLASS_(MAJOR|MINOR|PATCH)")
  string(REGEX MATCHALL "[0-9]+" version "${version}")
  list(JOIN version . version)
endif()
if(version VERSION_LESS 4.2 OR CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.8)
  moe_driver_missing(MOE_CUTLASS "it needs nvcc 12.8 and CUTLASS 4.2, or later ones: install PyPI's \
nvidia-cutlass or conda-forge's cutlass, or set MOE_CUTLASS_INCLUDE_DIR. Without it, a B200 runs \
large batches on mma.sync")
  return()
endif()
list(JOIN cards " " names)
set_property(GLOBAL APPEND PROPERTY MOE_TOOLCHAINS "cutlass (${version}, for ${names})")

set(built 0)
foreach(card IN LISTS cards)
  math(EXPR built "${built} | 1 << (${card} - 90)")
  math(EXPR generation "${card} / 10 * 10")
  set(target moe_cuda_cutlass${generation})
  if(TARGET ${target})
    target_compile_options(${target} PRIVATE -gencode=arch=compute_${card}a,code=sm_${card}a)
    continue()
  endif()
  moe_cuda_kernels(cutlass${generation} ONLY ${card}a SOURCES grouped/gemm.cu)
  target_include_directories(${target} SYSTEM PRIVATE ${MOE_CUTLASS_INCLUDE_DIR})
  # Its kernels are meant to be built without assertions, and its host code throws. Warning 20012
  # is about an annotation in its headers.
  target_compile_definitions(${target} PRIVATE MOE_CUTLASS_GENERATION=${generation} NDEBUG)
  target_compile_options(${target} PRIVATE
    --expt-relaxed-constexpr --diag-suppress=20012 -Xcompiler=-fexceptions -Xptxas=--warn-on-spills)
endforeach()

moe_cuda_kernels(grouped FROM 90 SOURCES grouped/tier.cu)
foreach(target moe_cuda moe_cuda_grouped)
  target_compile_definitions(${target} PRIVATE MOE_CUTLASS_BUILT=${built})
endforeach()
