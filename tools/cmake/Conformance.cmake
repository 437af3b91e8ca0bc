# moe_add_conformance(NAME BACKEND backend [TIER tier] [FUSION level] [SIZE size] [FILTER text]
#                     [DRIVER target] [ENVIRONMENT var=value...])
#
# Registers a run of `moe check` as the test conformance.NAME. DRIVER is a module to load through
# MOE_DRIVER_PATH.
function(moe_add_conformance name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "BACKEND;TIER;FUSION;SIZE;FILTER;DRIVER" "ENVIRONMENT")
  set(command moe_program check)
  foreach(key BACKEND TIER FUSION SIZE FILTER)
    if(DEFINED arg_${key})
      string(TOLOWER ${key} option)
      list(APPEND command --${option} ${arg_${key}})
    endif()
  endforeach()
  if(arg_DRIVER)
    list(APPEND arg_ENVIRONMENT "MOE_DRIVER_PATH=$<TARGET_FILE_DIR:${arg_DRIVER}>")
  endif()
  add_test(NAME conformance.${name} COMMAND ${command})
  set_tests_properties(conformance.${name} PROPERTIES
    LABELS conformance ENVIRONMENT "${arg_ENVIRONMENT}")
endfunction()

# A test that cannot be built here, so that ctest still lists it and says why.
function(moe_add_skipped_test name reason)
  add_test(NAME ${name} COMMAND ${CMAKE_COMMAND} -E echo "skipped: ${reason}")
  set_tests_properties(${name} PROPERTIES SKIP_REGULAR_EXPRESSION "skipped")
endfunction()
