# moe_add_port(NAME COMPILE command... [OPTIONS option...] [TABLES file] [RUNTIME library...])
#
# Builds the driver libmoe_NAME.so, as the target moe_NAME, from backends/gpu and the calling
# directory's port.h. COMPILE is a compiler that takes Clang's options: CMake's own CUDA and HIP
# languages do not know every vendor's. This file is installed, so it uses nothing of the project's.
function(moe_add_port name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "TABLES" "COMPILE;OPTIONS;RUNTIME")
  if(NOT arg_COMPILE OR arg_UNPARSED_ARGUMENTS OR NOT EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/port.h)
    message(FATAL_ERROR "moe_add_port needs a name, COMPILE and a port.h beside its caller")
  endif()
  set(gpu ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
  include(${gpu}/sources.cmake)
  if(NOT arg_TABLES)
    set(arg_TABLES ${gpu}/gemm/no_port_gemms.cu)
  endif()
  cmake_path(ABSOLUTE_PATH arg_TABLES)
  cmake_path(SET root NORMALIZE ${gpu}/../..)

  set(objects)
  foreach(source ${MOE_GPU_SOURCES} ${arg_TABLES})
    cmake_path(GET source STEM stem)
    set(object ${CMAKE_CURRENT_BINARY_DIR}/${stem}.o)
    add_custom_command(OUTPUT ${object}
      COMMAND ${arg_COMPILE} -std=c++17 -O3 -fPIC -fvisibility=hidden
        -fno-exceptions -fno-threadsafe-statics -Wall -Wextra $<$<BOOL:${MOE_WERROR}>:-Werror>
        -I${CMAKE_CURRENT_SOURCE_DIR} -I${root}
        -I$<TARGET_PROPERTY:moe::headers,INTERFACE_INCLUDE_DIRECTORIES>
        ${arg_OPTIONS} -MD -MF ${object}.d -c ${source} -o ${object}
      DEPENDS ${source} DEPFILE ${object}.d
      COMMENT "Building ${name} object ${stem}.o" COMMAND_EXPAND_LISTS VERBATIM)
    list(APPEND objects ${object})
  endforeach()
  add_library(moe_${name} MODULE ${objects})
  set_target_properties(moe_${name} PROPERTIES LINKER_LANGUAGE C INSTALL_RPATH_USE_LINK_PATH ON)
  target_link_libraries(moe_${name} PRIVATE ${arg_RUNTIME})
  target_link_options(moe_${name} PRIVATE LINKER:--no-undefined)
endfunction()
