# The CPU driver, linked into the library. Each file in tiers/ compiles the kernels for one
# instruction set.
add_library(moe_cpu OBJECT
  device.c driver.c pages.c pool.c system.c team.c threads.c bookkeeping.c
  tiers/portable.c tiers/portable_f64.c
  ${PROJECT_SOURCE_DIR}/core/host/plan.c ${PROJECT_SOURCE_DIR}/core/host/tables.c)
moe_target_defaults(moe_cpu)
target_compile_definitions(moe_cpu PRIVATE _DEFAULT_SOURCE)
set_property(SOURCE threads.c APPEND PROPERTY COMPILE_DEFINITIONS _GNU_SOURCE)
# None of these changes a value. The kernels fuse multiplies and adds only where they say so, which
# gives a loop's vector body and its scalar tail the same bits; the rest lets branches vectorise.
target_compile_options(moe_cpu PRIVATE -ffp-contract=off -fno-trapping-math -fno-math-errno)

# A tier is built if the compiler knows its flags, and used if the processor has its instructions.
include(CheckCCompilerFlag)
function(moe_cpu_tier name)
  string(TOUPPER MOE_CPU_${name} built)
  string(REPLACE / _ built ${built})
  list(JOIN ARGN " " flags)
  check_c_compiler_flag("${flags}" ${built})
  if(${built})
    target_sources(moe_cpu PRIVATE tiers/${name}.c)
    set_source_files_properties(tiers/${name}.c PROPERTIES COMPILE_OPTIONS "${ARGN}")
    set_property(SOURCE device.c APPEND PROPERTY COMPILE_DEFINITIONS ${built})
  endif()
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
  moe_cpu_tier(avx2 ${avx2})
  moe_cpu_tier(avx512 ${avx512})
  moe_cpu_tier(avx512_bf16 ${avx512} -mavx512bf16)
  moe_cpu_tier(int8/avx2 ${avx2})
  moe_cpu_tier(int8/avx_vnni ${avx2} -mavxvnni)
  moe_cpu_tier(int8/avx512_vnni ${avx512} -mavx512vnni)
  if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
    moe_cpu_tier(amx ${avx512} -mavx512bf16 -mamx-tile -mamx-bf16)
    if(MOE_CPU_AMX AND MOE_CPU_INT8_AVX512_VNNI)
      moe_cpu_tier(int8/amx ${avx512} -mamx-tile -mamx-int8)
    endif()
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  moe_cpu_tier(neon)
  moe_cpu_tier(int8/neon_dot -march=armv8.2-a+dotprod)
endif()

find_package(OpenMP COMPONENTS C)
if(OpenMP_C_FOUND)
  target_link_libraries(moe_cpu PRIVATE OpenMP::OpenMP_C)
endif()
