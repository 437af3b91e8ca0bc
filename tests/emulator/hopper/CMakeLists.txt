# The sm90 tier's own sources, over stand-ins for the files that hold its instructions.
include(${PROJECT_SOURCE_DIR}/backends/cuda/sm90/sources.cmake)
set_source_files_properties(${MOE_SM90_SOURCES} TARGET_DIRECTORY moe_emu32
  PROPERTIES LANGUAGE CXX COMPILE_OPTIONS "-xc++;-O1;-include;cuda.h;-Wno-sign-compare")
target_sources(moe_emu32 PRIVATE ${MOE_SM90_SOURCES} copy_engine.cpp products.cpp)
target_include_directories(moe_emu32 BEFORE PRIVATE stand_ins)
target_compile_definitions(moe_emu32 PRIVATE MOE_EMULATOR_SM90)
