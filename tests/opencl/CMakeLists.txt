if(NOT TARGET moe_opencl)
  return()
endif()

# With no platform, the reason is given and all else works.
file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/no-vendors)
add_test(NAME opencl.no-platform COMMAND moe_program info)
set_tests_properties(opencl.no-platform PROPERTIES
  PASS_REGULAR_EXPRESSION "no OpenCL platform is installed.*cpu:0"
  ENVIRONMENT "OCL_ICD_VENDORS=${CMAKE_CURRENT_BINARY_DIR}/no-vendors;OCL_ICD_FILENAMES=")

# The driver on a device with lower limits, which .ci/opencl runs.
find_package(OpenCL 1.2 REQUIRED QUIET)
add_library(opencl_limited MODULE limits.c $<TARGET_OBJECTS:moe_opencl>)
moe_target_defaults(opencl_limited)
set_target_properties(opencl_limited PROPERTIES
  OUTPUT_NAME moe_opencl LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/limited)
target_link_libraries(opencl_limited PRIVATE OpenCL::OpenCL)
target_link_options(opencl_limited PRIVATE
  LINKER:--wrap=clGetKernelWorkGroupInfo,--wrap=clEnqueueNDRangeKernel)

if(TARGET core_calls)
  find_package(Threads REQUIRED)
  add_executable(adoption_test adoption_test.c)
  moe_target_defaults(adoption_test)
  target_link_libraries(adoption_test PRIVATE core_calls moe OpenCL::OpenCL Threads::Threads)
  add_test(NAME opencl.adoption COMMAND adoption_test)

  add_executable(opencl_failures_test failures_test.c $<TARGET_OBJECTS:moe_opencl>)
  moe_target_defaults(opencl_failures_test)
  target_link_libraries(opencl_failures_test PRIVATE core_faults OpenCL::OpenCL)
  foreach(name CreateContext ReleaseContext CreateCommandQueue ReleaseCommandQueue CreateBuffer
      ReleaseMemObject CreateProgramWithSource ReleaseProgram CreateKernel ReleaseKernel BuildProgram
      GetKernelWorkGroupInfo SetKernelArg EnqueueNDRangeKernel EnqueueWriteBuffer EnqueueReadBuffer
      Finish)
    target_link_options(opencl_failures_test PRIVATE LINKER:--wrap=cl${name})
  endforeach()
  add_test(NAME opencl.failures COMMAND opencl_failures_test)
  set_tests_properties(opencl.adoption opencl.failures PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 300)
endif()

# Oclgrind finds races and stray accesses. Its launcher cannot follow dlopen, so it is named as a
# platform, and it exits with 0 whatever it finds, so its output is read. It is slow: these cases
# reach every kernel between them.
find_library(OCLGRIND_ICD oclgrind-rt-icd PATH_SUFFIXES oclgrind)
if(NOT OCLGRIND_ICD)
  moe_add_skipped_test(conformance.oclgrind "Oclgrind is not installed (oclgrind)")
  return()
endif()
file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/vendors/oclgrind.icd "${OCLGRIND_ICD}\n")
set(cases route/groups-top2 route/given-many losses/sigmoid bias/ plan/padded-largest
  tiles/few-slots blocks/odd-block combine/odd gemm/odd/ experts/accumulate
  formats/uint8-zeros-few)
list(JOIN cases , cases)
moe_add_conformance(oclgrind BACKEND opencl SIZE small FILTER ${cases} ENVIRONMENT
  OCL_ICD_VENDORS=${CMAKE_CURRENT_BINARY_DIR}/vendors OCL_ICD_FILENAMES= OCLGRIND_DATA_RACES=1)
set_tests_properties(conformance.oclgrind PROPERTIES
  PASS_REGULAR_EXPRESSION "Oclgrind.* 0 failed"
  FAIL_REGULAR_EXPRESSION "Kernel: ;Invalid ;data race;divergence")
