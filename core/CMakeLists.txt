add_library(moe_core OBJECT
  gemm/fusion.c gemm/projection.c gemm/projection_check.c
  ops/activation.c ops/combine.c ops/compat.c ops/dispatch.c ops/experts.c
  ops/fp8_arithmetic.c ops/gemm.c ops/input_weight.c ops/layer.c ops/losses.c ops/mlp.c ops/plan.c ops/route.c ops/router.c
  parallel/exchange.c parallel/peers.c parallel/send_return.c parallel/transport.c
  quant/dequantise.c quant/weight.c
  runtime/aliasing.c runtime/call.c runtime/check.c runtime/device.c runtime/error.c
  runtime/kernels.c runtime/launch.c runtime/memory.c runtime/passes.c runtime/registry.c runtime/settings.c
  runtime/slots.c runtime/staging.c runtime/structs.c runtime/text.c runtime/workspace.c)
if(WIN32)
  target_sources(moe_core PRIVATE runtime/module_windows.c)
else()
  target_sources(moe_core PRIVATE runtime/module_posix.c)
endif()
moe_target_defaults(moe_core)
set_source_files_properties(runtime/error.c PROPERTIES
  COMPILE_DEFINITIONS MOE_VERSION_TEXT="${PROJECT_VERSION}")

# All that a driver needs, as drivers do not link the library.
add_library(moe_headers INTERFACE)
add_library(moe::headers ALIAS moe_headers)
target_include_directories(moe_headers INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)

# Flags, not imported targets, so that a project with no C sources can link the static library and
# pkg-config can say the same.
find_package(OpenMP COMPONENTS C)
set(MOE_LINK_FLAGS ${CMAKE_DL_LIBS} m)
list(TRANSFORM MOE_LINK_FLAGS PREPEND -l)
list(APPEND MOE_LINK_FLAGS -pthread)
if(OpenMP_C_FOUND)
  list(APPEND MOE_LINK_FLAGS ${OpenMP_C_FLAGS})
endif()
set(MOE_LINK_FLAGS ${MOE_LINK_FLAGS} PARENT_SCOPE)

add_library(moe SHARED)
add_library(moe_static STATIC)
foreach(library moe moe_static)
  add_library(moe::${library} ALIAS ${library})
  target_sources(${library} PRIVATE $<TARGET_OBJECTS:moe_core> $<TARGET_OBJECTS:moe_cpu>)
  target_link_libraries(${library} PUBLIC moe_headers PRIVATE ${MOE_LINK_FLAGS})
endforeach()
set_target_properties(moe PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
set_target_properties(moe_static PROPERTIES OUTPUT_NAME moe)
