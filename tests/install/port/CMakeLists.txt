# A vendor's port of the GPU kernels. Its "SDK" is the host's C++ compiler and the emulator, whose
# port.h and runtime check.sh copies here.
cmake_minimum_required(VERSION 3.22)
project(acme C CXX)
find_package(moe REQUIRED)

set(device -DMOE_EMULATOR_WARP=64 -DMOE_EMULATOR_SHARED_KIB=48 -DMOE_EMULATOR_F64=0)
moe_add_port(acme
  COMPILE ${CMAKE_CXX_COMPILER} -x c++
  OPTIONS -O0 -Wno-unknown-pragmas ${device}
    "-DMOE_PORT_NAME=\"acme\"" -DMOE_PORT_DRIVER=moe_driver_acme_v1
  RUNTIME acme_runtime m)

find_package(Threads REQUIRED)
add_library(acme_runtime STATIC tests/emulator/fibre.cpp tests/emulator/machine.cpp)
set_target_properties(acme_runtime PROPERTIES CXX_STANDARD 17 POSITION_INDEPENDENT_CODE ON)
target_compile_options(acme_runtime PRIVATE -O2 ${device})
target_include_directories(acme_runtime PRIVATE . ${CMAKE_PREFIX_PATH}/share/moe)
target_link_libraries(acme_runtime PRIVATE moe::headers Threads::Threads stdc++)
