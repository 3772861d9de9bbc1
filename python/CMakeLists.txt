# The extension uses the stable ABI, so one binary runs on its minimum Python version and all later
# ones. The minimum is the wheel's tag, which is `wheel.py-api` in pyproject.toml.
set(SHOAL_PYTHON_MINIMUM "" CACHE STRING
  "Overrides the extension's minimum Python version (3.12 or later). Not for wheels")

if(SKBUILD)
  if(NOT SKBUILD_SABI_VERSION OR SHOAL_PYTHON_MINIMUM)
    message(FATAL_ERROR "A wheel requires a CPython with the GIL that is at least as new as "
      "wheel.py-api in pyproject.toml, and SHOAL_PYTHON_MINIMUM must be unset")
  endif()
  set(python_minimum ${SKBUILD_SABI_VERSION})
elseif(SHOAL_PYTHON_MINIMUM)
  set(python_minimum ${SHOAL_PYTHON_MINIMUM})
else()
  set(pyproject ${PROJECT_SOURCE_DIR}/pyproject.toml)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${pyproject})
  file(STRINGS ${pyproject} py_api REGEX "^wheel\\.py-api = ")
  string(REGEX REPLACE ".*\"cp3([0-9]+)\".*" "3.\\1" python_minimum "${py_api}")
endif()
if(NOT python_minimum MATCHES "^3\\.([0-9]+)$" OR python_minimum VERSION_LESS 3.12)
  message(FATAL_ERROR "The minimum Python version is '${python_minimum}', expected 3.12 or later")
endif()
math(EXPR limited_api "(3 << 24) | (${CMAKE_MATCH_1} << 16)" OUTPUT_FORMAT HEXADECIMAL)

# Requesting both components makes CMake use the headers of the interpreter (Python_EXECUTABLE).
# The headers of 3.13 and later ignore PY_SSIZE_T_CLEAN, and so produce a module that fails on 3.12.
if(python_minimum VERSION_LESS 3.13)
  set(exact EXACT)
endif()
find_package(Python ${python_minimum} ${exact} REQUIRED COMPONENTS Interpreter Development.SABIModule)

add_library(shoal_python MODULE
  native/call.c
  native/client.c
  native/common.c
  native/driver.c
  native/embedding_table.c
  native/group.c
  native/handle.c
  native/memory.c
  native/module.c
  native/operation.c
  native/outcome.c
  native/request.c
  native/server.c
  native/system_exit.c
  native/wait.c)
target_compile_definitions(shoal_python PRIVATE Py_LIMITED_API=${limited_api} PY_SSIZE_T_CLEAN)
shoal_embed_openssl(shoal_python $<TARGET_FILE:shoal_static>)
target_link_libraries(shoal_python PRIVATE Python::SABIModule shoal_static)
target_link_options(shoal_python PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(shoal_python PROPERTIES
  PREFIX "" OUTPUT_NAME _native SUFFIX .abi3.so LIBRARY_OUTPUT_DIRECTORY shoal)

if(SKBUILD)
  include(${PROJECT_SOURCE_DIR}/cmake/Wheel.cmake)
  return()
endif()

# Stages the package in this build directory, for use on PYTHONPATH, with symbolic links to the
# sources and the metadata that declares PyTorch's entry points.
file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.py shoal/*)
file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/shoal)
foreach(source ${sources})
  file(CREATE_LINK
    ${CMAKE_CURRENT_SOURCE_DIR}/${source} ${CMAKE_CURRENT_BINARY_DIR}/${source} SYMBOLIC)
endforeach()
set(metadata ${CMAKE_CURRENT_BINARY_DIR}/shoal-${PROJECT_VERSION}.dist-info)
file(WRITE ${metadata}/METADATA "Name: shoal\nVersion: ${PROJECT_VERSION}\n")
set(entry "shoal = _shoal_torch:register\n")
file(WRITE ${metadata}/entry_points.txt
  "[torch.backends]\n${entry}[torch.distributed.backends]\n${entry}")
