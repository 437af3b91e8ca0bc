cmake_minimum_required(VERSION 3.22)
project(consumer CXX)

find_package(moe 0.1 REQUIRED)
add_executable(consumer route.cpp)
target_compile_options(consumer PRIVATE -Wall -Wextra -Wpedantic -Werror)
target_link_libraries(consumer PRIVATE moe::moe_static)
