# backends/gpu compiled as host C++, once for each kind of device that it must run on.
include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(STATUS "The GPU emulator is not built, as there is no C++ compiler")
  return()
endif()
enable_language(CXX)
find_package(Threads REQUIRED)

include(${PROJECT_SOURCE_DIR}/backends/gpu/sources.cmake)
set_source_files_properties(${MOE_GPU_SOURCES} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS -xc++)

function(moe_add_emulator name warp shared_kib f64)
  moe_add_driver(${name} ${MOE_GPU_SOURCES} fibre.cpp machine.cpp tables.cpp)
  target_include_directories(moe_${name} PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
  target_compile_definitions(moe_${name} PRIVATE
    MOE_PORT_NAME="${name}" MOE_PORT_DRIVER=moe_driver_${name}_v1
    MOE_EMULATOR_WARP=${warp} MOE_EMULATOR_SHARED_KIB=${shared_kib} MOE_EMULATOR_F64=${f64})
  # Kernels read one type's memory as another's. A misaligned access traps, as it does on a GPU.
  target_compile_options(moe_${name} PRIVATE
    -O2 -fno-exceptions -fno-rtti -fno-strict-aliasing -Wno-unknown-pragmas
    -fsanitize=alignment -fsanitize-undefined-trap-on-error)
  target_link_libraries(moe_${name} PRIVATE Threads::Threads)
endfunction()

moe_add_emulator(emu32 32 99 true)
moe_add_emulator(emu64 64 64 true)
