add_library(moe_ranks STATIC ranks.c refusals.c step.c)
moe_target_defaults(moe_ranks)
target_link_libraries(moe_ranks PUBLIC moe_conformance)

if(NOT CMAKE_CROSSCOMPILING)
  find_package(MPI QUIET COMPONENTS C)
endif()
if(MPI_C_FOUND AND MPIEXEC_EXECUTABLE)
  add_executable(mpi_test mpi_test.c)
  add_executable(parallel_example ${PROJECT_SOURCE_DIR}/docs/examples/parallel.c)
  foreach(program mpi_test parallel_example)
    moe_target_defaults(${program})
    target_link_libraries(${program} PRIVATE moe_ranks MPI::MPI_C)
  endforeach()

  # The ranks talk through shared memory and loopback alone. MPI's own allocations outlive it.
  set(local
    OMP_NUM_THREADS=1 ASAN_OPTIONS=detect_leaks=0 OMPI_MCA_rmaps_base_oversubscribe=1
    PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe OMPI_MCA_mpi_yield_when_idle=1
    OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_hwloc_base_binding_policy=none
    OMPI_MCA_btl_tcp_if_include=lo OMPI_MCA_oob_tcp_if_include=lo OMPI_MCA_plm_rsh_agent=false)
  function(add_mpi_test name ranks)
    add_test(NAME ${name} COMMAND ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} ${ranks} ${ARGN})
    set_tests_properties(${name} PROPERTIES LABELS parallel TIMEOUT 300 ENVIRONMENT "${local}")
  endfunction()

  foreach(ranks 2 3 4)
    add_mpi_test(parallel.mpi-${ranks} ${ranks} $<TARGET_FILE:mpi_test> cpu)
  endforeach()
  add_mpi_test(parallel.mpi-device-reach 2 $<TARGET_FILE:mpi_test> cpu device)
  if(TARGET moe_emu32) # a GPU's rows, through the host
    add_mpi_test(parallel.mpi-staged 2 $<TARGET_FILE:mpi_test> emu32)
    set_property(TEST parallel.mpi-staged APPEND PROPERTY
      ENVIRONMENT MOE_DRIVER_PATH=$<TARGET_FILE_DIR:moe_emu32>)
  endif()
  add_mpi_test(example.parallel 2 $<TARGET_FILE:parallel_example>)
  set_tests_properties(example.parallel PROPERTIES
    PASS_REGULAR_EXPRESSION "rank 1 received 6 rows; y = 3 5 7 5")
else()
  moe_add_skipped_test(parallel.mpi "MPI is not installed (libopenmpi-dev, openmpi-bin)")
endif()

if(TARGET moe_cuda)
  find_package(CUDAToolkit QUIET)
  find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
  find_library(NCCL_LIBRARY NAMES nccl libnccl.so.2 HINTS ${CUDAToolkit_LIBRARY_DIR})
endif()
if(TARGET moe_cuda AND CUDAToolkit_FOUND AND NCCL_INCLUDE_DIR AND NCCL_LIBRARY)
  add_executable(nccl_test nccl_test.c)
  moe_target_defaults(nccl_test)
  target_compile_definitions(nccl_test PRIVATE _POSIX_C_SOURCE=200809L)
  target_include_directories(nccl_test SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
  target_link_libraries(nccl_test PRIVATE moe_ranks CUDA::cudart_static ${NCCL_LIBRARY})
  add_test(NAME parallel.nccl COMMAND nccl_test)
  set_tests_properties(parallel.nccl PROPERTIES LABELS parallel SKIP_RETURN_CODE 77)
else()
  moe_add_skipped_test(parallel.nccl "the CUDA driver or NCCL is missing")
endif()
