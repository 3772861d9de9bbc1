pkg_check_modules(cmocka REQUIRED IMPORTED_TARGET cmocka)

# shoal_test_program(NAME SOURCE...): a program in bin/ that may use Shoal's private headers.
function(shoal_test_program name)
  add_executable(${name} ${ARGN})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${name} PRIVATE shoal_internal shoal_static)
endfunction()

# shoal_test(NAME [THREADED] SOURCE...): a cmocka test. THREADED ones also run under ThreadSanitizer.
function(shoal_test name)
  cmake_parse_arguments(PARSE_ARGV 1 test THREADED "" "")
  shoal_test_program(${name} ${test_UNPARSED_ARGUMENTS})
  target_link_libraries(${name} PRIVATE PkgConfig::cmocka)
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES TIMEOUT 300)
  if(test_THREADED)
    set_tests_properties(${name} PROPERTIES LABELS threaded)
    add_dependencies(threaded_tests ${name})
  endif()
endfunction()

add_custom_target(threaded_tests)
file(GLOB list_files CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(list_file ${list_files})
  cmake_path(GET list_file PARENT_PATH directory)
  add_subdirectory(${directory})
endforeach()
