# The child program that hosts TensorFlow's server. It is not installed: spawn.c embeds it.
add_executable(shoal_child
  c_api/c_api.c child/main.c child/sockets.c ../../base/error.c ../../base/log.c)
target_include_directories(shoal_child PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(shoal_child PRIVATE SHOAL_VERSION="${PROJECT_VERSION}")
target_compile_options(shoal_child PRIVATE -fno-sanitize=all)
target_link_options(shoal_child PRIVATE -fno-sanitize=all -s)
target_link_libraries(shoal_child PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(shoal_child PROPERTIES
  ENABLE_EXPORTS ON RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

target_sources(shoal_objects PRIVATE
  c_api/c_api.c
  convert.c
  engine.c
  fallback.c
  find_library.c
  lookup_table.c
  named_table.c
  op_allowlist.c
  run_op.c
  runtime.c
  spawn.c
  tls_proxy.c)

set(child_path ${CMAKE_CURRENT_BINARY_DIR}/shoal_child)
set_source_files_properties(spawn.c TARGET_DIRECTORY shoal_objects PROPERTIES
  COMPILE_DEFINITIONS "SHOAL_CHILD_PATH=\"${child_path}\""
  OBJECT_DEPENDS ${child_path})
add_dependencies(shoal_objects shoal_child)
