option(MOE_LARGE_TESTS "Also test full model shapes, which take minutes and about 16 GiB" OFF)

# Which devices and tiers exist is asked when ctest starts, as it may run on another machine.
configure_file(devices.cmake.in devices.cmake.in @ONLY)
file(GENERATE OUTPUT devices.cmake INPUT ${CMAKE_CURRENT_BINARY_DIR}/devices.cmake.in)
set_property(DIRECTORY APPEND PROPERTY TEST_INCLUDE_FILES ${CMAKE_CURRENT_BINARY_DIR}/devices.cmake)
