# `cmake --install`. Every path in the installed tree is relative, so the tree may be moved.
include(CMakePackageConfigHelpers)

set_target_properties(moe_headers PROPERTIES EXPORT_NAME headers)
install(TARGETS moe moe_static moe_headers EXPORT moe)
install(DIRECTORY include/moe TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)

if(WIN32) # beside libmoe.dll
  set(driver_folder ${CMAKE_INSTALL_BINDIR})
else()
  set(driver_folder ${CMAKE_INSTALL_LIBDIR})
endif()
foreach(driver IN ITEMS moe_cuda moe_hip moe_corex moe_opencl)
  if(TARGET ${driver})
    install(TARGETS ${driver} LIBRARY DESTINATION ${driver_folder})
  endif()
endforeach()

if(TARGET ggml-moe)
  set_target_properties(ggml-moe PROPERTIES INSTALL_RPATH $<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>)
  install(TARGETS ggml-moe LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()

file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
if(APPLE)
  set_target_properties(moe_program PROPERTIES INSTALL_RPATH @loader_path/${bin_to_lib})
else()
  set_target_properties(moe_program PROPERTIES INSTALL_RPATH $ORIGIN/${bin_to_lib})
endif()
install(TARGETS moe_program)

# What a port of backends/gpu compiles, and CoreX's as one to start from.
set(sources ${CMAKE_INSTALL_DATADIR}/moe/backends)
install(DIRECTORY backends/common backends/gpu DESTINATION ${sources})
install(FILES backends/cuda/runtime.h DESTINATION ${sources}/cuda)
install(FILES backends/corex/port.h DESTINATION ${sources}/corex)

file(RELATIVE_PATH package_to_data
  ${CMAKE_INSTALL_FULL_LIBDIR}/cmake/moe ${CMAKE_INSTALL_FULL_DATADIR})
set(package ${CMAKE_INSTALL_LIBDIR}/cmake/moe)
install(EXPORT moe NAMESPACE moe:: FILE moeTargets.cmake DESTINATION ${package})
file(CONFIGURE OUTPUT package/moeConfig.cmake @ONLY CONTENT [[
include("${CMAKE_CURRENT_LIST_DIR}/moeTargets.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/@package_to_data@/moe/backends/gpu/port.cmake" OPTIONAL)
]])
write_basic_package_version_file(package/moeConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/package/moeConfig.cmake
  ${PROJECT_BINARY_DIR}/package/moeConfigVersion.cmake DESTINATION ${package})

file(RELATIVE_PATH pc_to_include
  ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
list(JOIN MOE_LINK_FLAGS " " pc_private)
configure_file(${CMAKE_CURRENT_LIST_DIR}/moe.pc.in package/moe.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/package/moe.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
