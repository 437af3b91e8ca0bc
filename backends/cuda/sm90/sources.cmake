set(MOE_SM90_SOURCES
  claims.cu fp32_gemms.cu reduce_gemm.cu row_gemm.cu row_setup.cu tensor_map.cu
  fp8/gemm.cu fp8/mxfp4.cu fp8/runs.cu quant/adapted.cu quant/gemm.cu quant/lines.cu)
list(TRANSFORM MOE_SM90_SOURCES PREPEND ${CMAKE_CURRENT_LIST_DIR}/)
