add_library(moe_core OBJECT
  activation.c call.c check.c combine.c device.c dispatch.c error.c exchange.c experts.c fusion.c
  gemm.c input_weight.c kernels.c layer.c losses.c memory.c mlp.c ops.c overlap.c peers.c plan.c
  projection.c projection_check.c registry.c route.c router.c staging.c structs.c tables.c
  transport.c trip.c widen.c)
moe_target_defaults(moe_core)
set_source_files_properties(error.c PROPERTIES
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
