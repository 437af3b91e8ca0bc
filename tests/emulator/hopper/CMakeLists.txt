# The sm90 tier's own sources, over stand-ins for the files that hold its instructions.
include(${PROJECT_SOURCE_DIR}/backends/cuda/sm90/sources.cmake)
set_source_files_properties(${MOE_SM90_SOURCES} TARGET_DIRECTORY moe_emu32
  PROPERTIES LANGUAGE CXX COMPILE_OPTIONS "-xc++;-O1;-include;cuda.h;-Wno-sign-compare")
target_sources(moe_emu32 PRIVATE ${MOE_SM90_SOURCES} copy_engine.cpp products.cpp)
target_include_directories(moe_emu32 BEFORE PRIVATE stand_ins)
target_compile_definitions(moe_emu32 PRIVATE MOE_EMULATOR_SM90 MOE_MOST_CONVERTED_BYTES=130000)

# Each kernel of the tier, over several tiles and with the edges of each.
set(cases gemm/tiles/bf16 gemm/tiles/fp32 gemm/tiles-slots/fp16 gemm/tiles-fp32-grads/bf16
  gemm/long-dense/bf16 experts/tiles-gpt-oss/bf16 experts/tiles-two-tensors/fp16
  experts/tiles-two-transposed/bf16 quantised/mxfp4-tiles/bf16 quantised/fp8-boxes-back/fp16
  quantised/fp8-arithmetic/ quantised/fp8-arithmetic-gpt-oss/bf16 fast-formats/tiles sizes/)
list(JOIN cases , cases)
set(device BACKEND emu32 DRIVER moe_emu32 TIER sm90 ENVIRONMENT MOE_EMULATOR_HOPPER=1)
moe_add_conformance(emu32.sm90.tiles FILTER ${cases} ${device})
moe_add_conformance(emu32.sm90.adapters FILTER adapters/ ${device})
