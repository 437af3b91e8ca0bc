if(NOT MOE_OPENCL)
  return()
endif()
find_package(OpenCL 1.2 QUIET)
if(NOT OpenCL_FOUND)
  moe_driver_missing(MOE_OPENCL "OpenCL's headers and ICD loader were not found")
  return()
endif()
find_package(Threads REQUIRED)

file(GLOB kernels CONFIGURE_DEPENDS kernels/* ../common/formats/*)
add_custom_command(OUTPUT sources.c
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} -DOUTPUT=sources.c
    -P ${CMAKE_CURRENT_SOURCE_DIR}/embed.cmake
  DEPENDS embed.cmake ${kernels} shared.h ../common/factor.h ../common/maths.h VERBATIM)

moe_add_driver(opencl
  device.c driver.c gemm.c job.c plan.c programs.c routing.c rows.c state.c
  ${CMAKE_CURRENT_BINARY_DIR}/sources.c)
target_link_libraries(moe_opencl PRIVATE OpenCL::OpenCL Threads::Threads)
