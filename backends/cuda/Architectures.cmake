# Which compute capabilities are built, and how a list of them, in any order, becomes nvcc's options.

# This machine's cards, if the driver and nvcc can serve them all. Otherwise one architecture of each
# generation that nvcc knows.
function(moe_cuda_default_architectures result nvcc)
  execute_process(COMMAND ${nvcc} --list-gpu-code OUTPUT_VARIABLE known)
  string(REGEX MATCHALL "[0-9]+" known "${known}")
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE cards RESULT_VARIABLE failed ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" cards "${cards}")
  string(REPLACE . "" cards "${cards}")
  list(REMOVE_DUPLICATES cards)
  foreach(card IN LISTS cards)
    if(card LESS 75 OR NOT card IN_LIST known)
      set(failed TRUE)
    endif()
  endforeach()
  if(failed OR NOT cards OR CMAKE_CROSSCOMPILING)
    set(cards 75 80 90)
    if(100 IN_LIST known AND 120 IN_LIST known)
      list(APPEND cards 100 120)
    endif()
  endif()
  set(${result} ${cards} PARENT_SCOPE)
endfunction()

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
  if(100 IN_LIST ARGN AND newest GREATER_EQUAL 120) # for sm_110, which neither's machine code serves
    target_compile_options(${target} PRIVATE -gencode=arch=compute_100,code=compute_100)
  endif()
endfunction()

# Tells port.h the newest of the other arguments, without a suffix such as that of 90a.
function(moe_cuda_define_newest target)
  moe_cuda_newest(newest ${ARGN})
  string(REGEX MATCH "^[0-9]+" newest ${newest})
  target_compile_definitions(${target} PRIVATE MOE_CUDA_NEWEST=${newest})
endfunction()
