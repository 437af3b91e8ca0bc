# moe_add_conformance(NAME BACKEND backend [TIER tier] [FUSION level] [SIZE size] [FILTER text]
#                     [DRIVER target] [OPTIONAL] [ENVIRONMENT var=value...])
#
# Registers a run of `moe check` as the test conformance.NAME. DRIVER is a module to load through
# MOE_DRIVER_PATH. With OPTIONAL, an absent device skips the test unless MOE_REQUIRE names it.
function(moe_add_conformance name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "OPTIONAL" "BACKEND;TIER;FUSION;SIZE;FILTER;DRIVER"
                        "ENVIRONMENT")
  set(command moe_program check)
  foreach(key BACKEND TIER FUSION SIZE FILTER)
    if(DEFINED arg_${key})
      string(TOLOWER ${key} option)
      list(APPEND command --${option} ${arg_${key}})
    endif()
  endforeach()
  if(arg_OPTIONAL)
    list(APPEND command --if-present)
  endif()
  if(arg_DRIVER)
    list(APPEND arg_ENVIRONMENT "MOE_DRIVER_PATH=$<TARGET_FILE_DIR:${arg_DRIVER}>")
  endif()
  add_test(NAME conformance.${name} COMMAND ${command})
  set_tests_properties(conformance.${name} PROPERTIES
    SKIP_RETURN_CODE 77 LABELS conformance ENVIRONMENT "${arg_ENVIRONMENT}")
endfunction()

# A test that cannot be built here, so that ctest still lists it and says why.
function(moe_add_skipped_test name reason)
  add_test(NAME ${name} COMMAND ${CMAKE_COMMAND} -E echo "skipped: ${reason}")
  set_tests_properties(${name} PROPERTIES SKIP_REGULAR_EXPRESSION "skipped")
endfunction()
