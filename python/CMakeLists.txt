# The package: Python sources, the extension, and beside them the library and its drivers.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

set(package ${PROJECT_BINARY_DIR}/python/libmoe)
# At configure time, so that clang-tidy finds the result before anything is built.
file(GLOB headers ${PROJECT_SOURCE_DIR}/include/moe/*.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS extension/from_headers.py ${headers})
execute_process(COMMAND ${Python_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/extension/from_headers.py
  ${CMAKE_CURRENT_BINARY_DIR}/from_headers.h ${headers} COMMAND_ERROR_IS_FATAL ANY)

add_library(moe_python MODULE
  extension/layouts.c extension/marshal.c extension/module.c extension/parallel.c
  extension/pool.c extension/route.c extension/tensor.c)
moe_target_defaults(moe_python)
target_include_directories(moe_python PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(moe_python PRIVATE moe Python::Module)
target_compile_definitions(moe_python PRIVATE Py_LIMITED_API=0x030A0000)
set_target_properties(moe_python PROPERTIES
  PREFIX "" OUTPUT_NAME _C SUFFIX .abi3.so LIBRARY_OUTPUT_DIRECTORY ${package}
  BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH $ORIGIN)

# In the build tree the package is made of links, so an edit needs no rebuild and `cp -rL` moves it.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/libmoe
  libmoe/*.py libmoe/*.pyi libmoe/py.typed)
file(GLOB_RECURSE stale ${package}/*.py)
file(REMOVE ${stale} ${package}/py.typed)
foreach(source IN LISTS sources)
  get_filename_component(folder ${package}/${source} DIRECTORY)
  file(MAKE_DIRECTORY ${folder})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/libmoe/${source} ${package}/${source} SYMBOLIC)
endforeach()

function(add_to_package target name)
  add_dependencies(moe_python ${target})
  add_custom_command(TARGET moe_python POST_BUILD VERBATIM
    COMMAND ${CMAKE_COMMAND} -E create_symlink $<TARGET_FILE:${target}> ${package}/${name})
  if(SKBUILD)
    install(PROGRAMS $<TARGET_FILE:${target}> DESTINATION libmoe RENAME ${name} COMPONENT python)
  endif()
endfunction()

add_to_package(moe $<TARGET_SONAME_FILE_NAME:moe>)
foreach(driver IN ITEMS moe_cuda moe_hip moe_corex moe_opencl)
  if(TARGET ${driver})
    add_to_package(${driver} $<TARGET_FILE_NAME:${driver}>)
  endif()
endforeach()

if(SKBUILD)
  set_target_properties(moe_program PROPERTIES INSTALL_RPATH $ORIGIN)
  install(TARGETS moe_python moe_program DESTINATION libmoe COMPONENT python)
endif()

if(MOE_TESTS)
  add_test(NAME python COMMAND Python::Interpreter -m pytest -q tests/python
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  # Only the AVX2 tier has the integer sums, and a better one would run in its place.
  add_test(NAME python.avx2 COMMAND Python::Interpreter -m pytest -q tests/python/test_cpu_decoding.py
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  add_test(NAME example.checkpoint
    COMMAND Python::Interpreter checkpoint_example.py $<TARGET_FILE:checkpoint_example>
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}/tests/python)
  set_tests_properties(python python.avx2 example.checkpoint PROPERTIES
    LABELS python TIMEOUT 1800 ENVIRONMENT PYTHONPATH=${PROJECT_BINARY_DIR}/python)
  set_property(TEST python.avx2 APPEND PROPERTY ENVIRONMENT MOE_KERNELS=avx2)
endif()
