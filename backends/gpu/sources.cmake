# The sources that every port compiles, with the directory of its port.h on the include path.
set(MOE_GPU_SOURCES
  portable_row_gemm.cu portable_reduce_gemm.cu route.cu activation.cu add_parts.cu combine.cu
  combine_grad.cu compat_tables.cu driver.cu gather.cu gemm_table.cu homes.cu losses.cu plan.cu
  route_grad.cu
  self_check.cu sort.cu sums.cu top_k.cu portable_coded.cu widen.cu)
list(TRANSFORM MOE_GPU_SOURCES PREPEND ${CMAKE_CURRENT_LIST_DIR}/)
