add_executable(moe_program
  main.c bench.c ceiling.c check.c contention.c eviction.c info.c models.c record.c report.c timer.c)
moe_target_defaults(moe_program)
target_link_libraries(moe_program PRIVATE moe_conformance)
target_compile_definitions(moe_program PRIVATE _POSIX_C_SOURCE=200809L)

get_property(toolchains GLOBAL PROPERTY MOE_TOOLCHAINS)
list(PREPEND toolchains "${CMAKE_C_COMPILER_ID} ${CMAKE_C_COMPILER_VERSION}")
list(JOIN toolchains ", " toolchains)
set_source_files_properties(record.c PROPERTIES COMPILE_DEFINITIONS "MOE_TOOLCHAINS=\"${toolchains}\"")
set_target_properties(moe_program PROPERTIES OUTPUT_NAME moe)
