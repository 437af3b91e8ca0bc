find_program(PKG_CONFIG pkg-config)
if(NOT MOE_INSTALL OR NOT PKG_CONFIG OR NOT CMAKE_CXX_COMPILER OR CMAKE_CROSSCOMPILING)
  moe_add_skipped_test(install "it needs MOE_INSTALL, pkg-config and a native C++ compiler")
  return()
endif()

set(check ${CMAKE_CURRENT_SOURCE_DIR}/check.sh)
add_test(NAME install.package COMMAND ${check} package ${PROJECT_BINARY_DIR} ${CMAKE_INSTALL_LIBDIR})
add_test(NAME install.subdirectory COMMAND ${check} subdirectory)
set_tests_properties(install.package install.subdirectory PROPERTIES
  LABELS install ENVIRONMENT "CC=${CMAKE_C_COMPILER};CXX=${CMAKE_CXX_COMPILER}")
