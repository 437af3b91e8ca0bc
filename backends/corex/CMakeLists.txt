if(NOT MOE_COREX)
  return()
endif()
set(MOE_COREX_ROOT /usr/local/corex CACHE PATH "The CoreX SDK")
set(MOE_COREX_ARCHITECTURE ivcore10 CACHE STRING "ivcore10 for BI-V100, or ivcore11")
set(MOE_COREX_LANGUAGE cuda CACHE STRING "What follows -x: cuda for SDK 3, ivcore for later ones")
set(MOE_COREX_OPTIONS "" CACHE STRING "Further options for the SDK's compiler")

# The SDK's nvcc compiles nothing, and its runtime exists only as a shared library.
set(compiler ${MOE_COREX_ROOT}/bin/clang++)
set(runtime ${MOE_COREX_ROOT}/lib64/libcudart.so)
if(NOT EXISTS ${compiler} OR NOT EXISTS ${runtime})
  moe_driver_missing(MOE_COREX "${MOE_COREX_ROOT} holds no SDK (set MOE_COREX_ROOT)")
  return()
endif()

moe_note_toolchain(corex ${compiler} ${MOE_COREX_ARCHITECTURE})
moe_add_port(corex RUNTIME ${runtime} OPTIONS ${MOE_COREX_OPTIONS}
  COMPILE ${compiler} -x ${MOE_COREX_LANGUAGE} --cuda-gpu-arch=${MOE_COREX_ARCHITECTURE}
    --cuda-path=${MOE_COREX_ROOT} --no-cuda-version-check)
