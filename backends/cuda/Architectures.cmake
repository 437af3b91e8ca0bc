# How a list of compute capabilities, in any order, becomes nvcc's options.

function(moe_cuda_newest result)
  list(SORT ARGN COMPARE NATURAL)
  list(GET ARGN -1 newest)
  set(${result} ${newest} PARENT_SCOPE)
endfunction()

# Machine code for each of the other arguments that is at least `oldest`, and PTX for the newest.
function(moe_cuda_architectures target oldest)
  foreach(arch IN LISTS ARGN)
    if(arch GREATER_EQUAL oldest)
      target_compile_options(${target} PRIVATE -gencode=arch=compute_${arch},code=sm_${arch})
    endif()
  endforeach()
  moe_cuda_newest(newest ${oldest} ${ARGN})
  target_compile_options(${target} PRIVATE -gencode=arch=compute_${newest},code=compute_${newest})
endfunction()

# Tells port.h the newest of the other arguments, without a suffix such as that of 90a.
function(moe_cuda_define_newest target)
  moe_cuda_newest(newest ${ARGN})
  string(REGEX MATCH "^[0-9]+" newest ${newest})
  target_compile_definitions(${target} PRIVATE MOE_CUDA_NEWEST=${newest})
endfunction()
