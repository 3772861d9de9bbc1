add_executable(bench_java_baseline baseline.c)
target_link_libraries(bench_java_baseline PRIVATE shoal::shoal)
