find_package(Threads REQUIRED)

add_library(moe SHARED
  activation.c call.c check.c combine.c device.c dispatch.c error.c experts.c fusion.c gemm.c
  kernels.c layer.c losses.c memory.c mlp.c ops.c overlap.c plan.c projection.c registry.c route.c
  router.c staging.c structs.c tables.c)
add_library(moe::moe ALIAS moe)
moe_target_defaults(moe)
target_include_directories(moe PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(moe PRIVATE m Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(moe PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
set_source_files_properties(error.c PROPERTIES
  COMPILE_DEFINITIONS MOE_VERSION_TEXT="${PROJECT_VERSION}")
