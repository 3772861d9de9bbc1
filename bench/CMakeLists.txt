
add_executable(bench_reduce reduce.c)
target_link_libraries(bench_reduce PRIVATE shoal_internal shoal_static)
add_subdirectory(collectives)
add_subdirectory(python)

add_executable(bench_kernels ${PROJECT_SOURCE_DIR}/tests/native_kernels/run_kernels.c)
target_link_libraries(bench_kernels PRIVATE shoal_internal shoal_static)
add_subdirectory(server)

add_executable(bench_view_change view_change.c)
target_link_libraries(bench_view_change PRIVATE shoal_internal shoal_static)
add_subdirectory(launch)
add_subdirectory(java)
add_subdirectory(failover)
