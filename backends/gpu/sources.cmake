# The sources that every port compiles, with the directory of its port.h on the include path.
set(MOE_GPU_SOURCES
  add_parts.cu)
list(TRANSFORM MOE_GPU_SOURCES PREPEND ${CMAKE_CURRENT_LIST_DIR}/)
