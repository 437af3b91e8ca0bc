cmake_minimum_required(VERSION 3.22)
project(consumer C)

find_package(moe 0.1 REQUIRED)
add_executable(consumer layer.c)
target_link_libraries(consumer PRIVATE moe::moe)
