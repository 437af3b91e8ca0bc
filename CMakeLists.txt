cmake_minimum_required(VERSION 3.22)

file(STRINGS include/moe/moe.h version REGEX "^#define MOE_VERSION_")
string(REGEX MATCHALL "[0-9]+" version "${version}")
list(JOIN version "." version)
project(moe VERSION ${version} LANGUAGES C)

include(GNUInstallDirs)
include(tools/cmake/Moe.cmake)
include(tools/cmake/Conformance.cmake)
include(backends/gpu/port.cmake)

option(MOE_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(MOE_INSTALL "Add the install rules" ${PROJECT_IS_TOP_LEVEL})
option(MOE_PYTHON "Build the Python package" OFF)
option(MOE_WERROR "Treat warnings as errors" OFF)
moe_driver_option(MOE_CUDA "the CUDA driver")
moe_driver_option(MOE_HIP "the HIP driver")
moe_driver_option(MOE_COREX "the CoreX driver")
moe_driver_option(MOE_OPENCL "the OpenCL driver")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

# Drivers are found beside the library, in the build tree as after installation.
if(WIN32)
  set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
else()
  set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
endif()
set(CMAKE_ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)

if(MOE_TESTS)
  enable_testing()
endif()

add_subdirectory(core)
add_subdirectory(backends/cpu)
add_subdirectory(backends/cuda)
add_subdirectory(backends/hip)
add_subdirectory(backends/corex)
add_subdirectory(backends/opencl)

# The program carries the conformance suite, so these three are built with or without MOE_TESTS.
add_subdirectory(tests/reference)
add_subdirectory(tests/conformance)
add_subdirectory(tools/moe)
if(MOE_PYTHON)
  add_subdirectory(python) # after every driver, as it carries them
endif()
if(MOE_INSTALL AND NOT SKBUILD)
  include(tools/cmake/Install.cmake)
endif()
if(MOE_TESTS)
  add_subdirectory(tests)
endif()
