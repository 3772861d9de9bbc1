# shellcheck shell=bash
# Starting jobs compared with Open MPI's and MPICH's mpirun, and the launcher under heavy output.
. scripts/lib/mpi.sh
ensure_python_packages pip
ensure_mpi
build_preset bench launch_bench
OPEN_MPI_ROOT=${cache_directory:?}/openmpi PYTHONPATH=bench/collectives python bench/launch/compare.py
