cmake_minimum_required(VERSION 4.4)
project(shoal VERSION 0.1.0 LANGUAGES C
  DESCRIPTION "Launch, reduce and serve for distributed training")

option(SHOAL_BUILD_TESTS "Build the tests, which need cmocka" OFF)
option(SHOAL_BUILD_EXAMPLES "Build the examples" ${PROJECT_IS_TOP_LEVEL})
option(SHOAL_BUILD_BENCH "Build the benchmarks, which need their peers" OFF)
option(SHOAL_BUILD_PYTHON "Build the Python package, which needs Python's headers" OFF)
option(SHOAL_WERROR "Treat warnings as errors" OFF)
set(SHOAL_SANITIZE "" CACHE STRING "What to pass to -fsanitize=")

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

include(GNUInstallDirs)
include(cmake/Compiler.cmake)
include(cmake/Dependencies.cmake)
include(cmake/OpenSSL.cmake)

# What Shoal's own code compiles and links against.
add_library(shoal_internal INTERFACE)
target_include_directories(shoal_internal INTERFACE include src)
target_include_directories(shoal_internal SYSTEM INTERFACE ${PROJECT_BINARY_DIR}/generated)
target_compile_definitions(shoal_internal INTERFACE SHOAL_VERSION="${PROJECT_VERSION}")
target_link_libraries(shoal_internal INTERFACE ${SHOAL_LIBRARIES})

# Each directory adds its sources to one of these two.
add_library(shoal_objects OBJECT)
add_library(shoal_command_objects OBJECT)
target_link_libraries(shoal_objects PUBLIC shoal_internal)
target_link_libraries(shoal_command_objects PUBLIC shoal_internal)

add_library(shoal SHARED $<TARGET_OBJECTS:shoal_objects>)
add_library(shoal_static STATIC $<TARGET_OBJECTS:shoal_objects>)
shoal_embed_openssl(shoal)
foreach(library shoal shoal_static)
  add_library(shoal::${library} ALIAS ${library})
  target_link_libraries(${library} PRIVATE ${SHOAL_LIBRARIES})
  target_include_directories(${library} INTERFACE
    $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
    $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
endforeach()
set_target_properties(shoal_static PROPERTIES OUTPUT_NAME shoal)
set_target_properties(shoal PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
target_link_options(shoal PRIVATE
  LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map LINKER:--as-needed)

add_executable(shoal_command)
shoal_embed_openssl(shoal_command $<TARGET_FILE:shoal_static>)
target_link_libraries(shoal_command PRIVATE shoal_command_objects shoal_static)
set_target_properties(shoal_command PROPERTIES OUTPUT_NAME shoal)

add_subdirectory(proto)
foreach(directory base simd rpc control driver group server client launch cli)
  add_subdirectory(src/${directory})
endforeach()
include(cmake/Bundle.cmake)
include(cmake/Install.cmake)
if(PROJECT_IS_TOP_LEVEL)
  include(cmake/Debian.cmake)
endif()

if(SHOAL_BUILD_PYTHON)
  add_subdirectory(python)
endif()
if(SHOAL_BUILD_EXAMPLES)
  add_subdirectory(examples)
endif()
if(SHOAL_BUILD_BENCH)
  add_subdirectory(bench)
endif()
if(SHOAL_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
