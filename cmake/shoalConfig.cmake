# shoal::shoal needs nothing else. To link shoal::shoal_static, ask for the component "static".
if("static" IN_LIST shoal_FIND_COMPONENTS)
  include(${CMAKE_CURRENT_LIST_DIR}/Dependencies.cmake)
endif()
include(${CMAKE_CURRENT_LIST_DIR}/shoalTargets.cmake)
