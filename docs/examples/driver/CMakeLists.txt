cmake_minimum_required(VERSION 3.22)
project(tiny C)
find_package(moe REQUIRED)

add_library(moe_tiny MODULE tiny.c)
target_link_libraries(moe_tiny PRIVATE moe::headers)
