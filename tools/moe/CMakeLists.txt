add_executable(moe_program main.c check.c info.c)
moe_target_defaults(moe_program)
target_link_libraries(moe_program PRIVATE moe_conformance)
set_target_properties(moe_program PROPERTIES OUTPUT_NAME moe)
