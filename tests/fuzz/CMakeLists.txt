# shoal_fuzzer(NAME SOURCE...): the libFuzzer program fuzz_NAME, which starts from the files in
# seeds/NAME if there are any. Other presets only compile it, so that it is still checked and linted.
function(shoal_fuzzer name)
  if(SHOAL_SANITIZE MATCHES fuzzer)
    shoal_test_program(fuzz_${name} ${ARGN})
    target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
  else()
    add_library(fuzz_${name} OBJECT ${ARGN})
    target_include_directories(fuzz_${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
    target_link_libraries(fuzz_${name} PRIVATE shoal_internal)
  endif()
  add_dependencies(fuzzers fuzz_${name})
endfunction()

add_custom_target(fuzzers)

shoal_fuzzer(cgroup cgroup.c)
shoal_fuzzer(checkpoint checkpoint.c)
shoal_fuzzer(driver_record driver_record.c)
shoal_fuzzer(function function.c graph_mutator.c)
shoal_fuzzer(cluster_spec cluster_spec.c)
shoal_fuzzer(gpu_lists gpu_lists.c ${PROJECT_SOURCE_DIR}/src/launch/backends/slurm/gres.c
  ${PROJECT_SOURCE_DIR}/src/launch/util/gpu_pool.c)
shoal_fuzzer(grpc grpc.c)
shoal_fuzzer(link link.c)
shoal_fuzzer(record record.c)
shoal_fuzzer(manifest manifest.c)
shoal_fuzzer(tensor tensor.c)
shoal_fuzzer(tls tls.c)
