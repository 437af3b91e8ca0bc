# The sources that every port compiles, with the directory of its port.h on the include path.
set(MOE_GPU_SOURCES
  driver.cu self_check.cu
  gemm/add_parts.cu gemm/gemm_table.cu gemm/portable_reduce_gemm.cu gemm/portable_row_gemm.cu
  quant/dequantise.cu quant/portable_gemv.cu
  routing/compat_tables.cu routing/homes.cu routing/losses.cu routing/plan.cu routing/route.cu
  routing/route_grad.cu routing/sort.cu routing/top_k.cu
  rows/activation.cu rows/combine.cu rows/combine_grad.cu rows/dispatch.cu rows/fill.cu
  rows/gather.cu rows/normalize.cu
  rows/sums.cu)
list(TRANSFORM MOE_GPU_SOURCES PREPEND ${CMAKE_CURRENT_LIST_DIR}/)
