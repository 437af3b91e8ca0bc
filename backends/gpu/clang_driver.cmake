include(${CMAKE_CURRENT_LIST_DIR}/sources.cmake)

# The driver NAME, from backends/gpu and the calling directory's port.h and tables.cu. COMPILE is a
# vendor's clang with its options: CMake's own CUDA and HIP languages do not know every such compiler.
function(moe_add_clang_driver name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "RUNTIME" "COMPILE")
  set(objects)
  foreach(source ${MOE_GPU_SOURCES} ${CMAKE_CURRENT_SOURCE_DIR}/tables.cu)
    cmake_path(GET source STEM stem)
    set(object ${CMAKE_CURRENT_BINARY_DIR}/${stem}.o)
    add_custom_command(OUTPUT ${object}
      COMMAND ${arg_COMPILE} -std=c++17 -O3 -fPIC -fvisibility=hidden
        -fno-exceptions -fno-threadsafe-statics -Wall -Wextra $<$<BOOL:${MOE_WERROR}>:-Werror>
        -I${PROJECT_SOURCE_DIR} -I${PROJECT_SOURCE_DIR}/include -I${CMAKE_CURRENT_SOURCE_DIR}
        -MD -MF ${object}.d -c ${source} -o ${object}
      DEPENDS ${source} DEPFILE ${object}.d
      COMMENT "Building ${name} object ${stem}.o" COMMAND_EXPAND_LISTS VERBATIM)
    list(APPEND objects ${object})
  endforeach()
  moe_add_driver(${name} ${objects})
  set_target_properties(moe_${name} PROPERTIES LINKER_LANGUAGE C INSTALL_RPATH_USE_LINK_PATH ON)
  target_link_libraries(moe_${name} PRIVATE ${arg_RUNTIME})
  target_link_options(moe_${name} PRIVATE LINKER:--no-undefined)
endfunction()
