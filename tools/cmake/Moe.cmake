# What the project's targets share.

# Declares an AUTO, ON or OFF option for a driver. ON makes a missing toolchain an error.
function(moe_driver_option name what)
  set(${name} AUTO CACHE STRING "Build ${what}: AUTO, ON or OFF")
  set_property(CACHE ${name} PROPERTY STRINGS AUTO ON OFF)
endfunction()

# Reports that a driver's toolchain is missing.
function(moe_driver_missing name reason)
  if(${name} STREQUAL "AUTO")
    message(STATUS "${name}: not built, as ${reason}")
  else()
    message(FATAL_ERROR "${name} is ${${name}}, but ${reason}")
  endif()
endfunction()

# Notes a driver's compiler and targets for `moe check --report`.
function(moe_note_toolchain name compiler)
  execute_process(COMMAND ${compiler} --version OUTPUT_VARIABLE banner ERROR_QUIET)
  string(REGEX MATCH "[A-Za-z ]*(version:?|release) [0-9][-0-9a-z.]*" version "${banner}")
  string(STRIP "${version}" version)
  list(JOIN ARGN " " targets)
  set_property(GLOBAL APPEND PROPERTY MOE_TOOLCHAINS "${name} (${version}, for ${targets})")
endfunction()

# Language levels, warnings, hidden symbols, and includes from the project's root.
function(moe_target_defaults target)
  set_target_properties(${target} PROPERTIES
    C_STANDARD 11 C_EXTENSIONS OFF CXX_STANDARD 17 CXX_EXTENSIONS OFF
    POSITION_INDEPENDENT_CODE ON
    C_VISIBILITY_PRESET hidden CXX_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET hidden)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
  set(warnings -Wall -Wextra -Wshadow $<$<BOOL:${MOE_WERROR}>:-Werror>)
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:C,CXX>:${warnings}>")
  # GCC spills AVX registers with aligned moves to a stack that Windows aligns only to 16 bytes.
  if(MINGW AND CMAKE_C_COMPILER_ID STREQUAL "GNU")
    target_compile_options(${target} PRIVATE -Wa,-muse-unaligned-vector-move)
  endif()
endfunction()

# A loadable driver: the target moe_NAME, built as libmoe_NAME.so from the other arguments.
function(moe_add_driver name)
  add_library(moe_${name} MODULE ${ARGN})
  moe_target_defaults(moe_${name})
endfunction()
