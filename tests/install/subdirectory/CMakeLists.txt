cmake_minimum_required(VERSION 3.22)
project(consumer C)

add_subdirectory(${LIBMOE} libmoe EXCLUDE_FROM_ALL)
add_executable(consumer layer.c)
target_link_libraries(consumer PRIVATE moe::moe)
