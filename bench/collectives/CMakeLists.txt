# collectives_harness(NAME SOURCE...): the harness, linked with one implementation of library.h.
function(collectives_harness name)
  add_executable(collectives_${name} harness.c ${ARGN}
    ${PROJECT_SOURCE_DIR}/src/cli/measure.c ${PROJECT_SOURCE_DIR}/src/cli/workload.c)
  target_link_libraries(collectives_${name} PRIVATE shoal_internal shoal_static)
  add_dependencies(collectives_bench collectives_${name})
endfunction()

add_executable(collectives_recovery recovery.c)
target_link_libraries(collectives_recovery PRIVATE shoal_internal shoal_static)
add_custom_target(collectives_bench DEPENDS shoal_command collectives_recovery)

collectives_harness(shoal library_shoal.c)

# scripts/benchmarks/collectives.sh installs the peers and then sets this.
set(OPEN_MPI_ROOT "" CACHE PATH "Where Open MPI is installed, to benchmark against it and MPICH")
if(OPEN_MPI_ROOT)
  collectives_harness(open_mpi library_mpi.c)
  target_include_directories(collectives_open_mpi SYSTEM PRIVATE ${OPEN_MPI_ROOT}/include)
  target_link_libraries(collectives_open_mpi PRIVATE ${OPEN_MPI_ROOT}/lib/libmpi.so)

  pkg_check_modules(mpich REQUIRED IMPORTED_TARGET mpich)
  collectives_harness(mpich library_mpi.c)
  collectives_harness(mpich_yielding library_mpi.c mpich_yield.c)
  target_link_libraries(collectives_mpich PRIVATE PkgConfig::mpich)
  target_link_libraries(collectives_mpich_yielding PRIVATE PkgConfig::mpich)
  set_target_properties(collectives_mpich_yielding PROPERTIES ENABLE_EXPORTS ON)
endif()
