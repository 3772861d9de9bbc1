# shellcheck shell=bash
# Group.allreduce on NumPy arrays, compared with the C call and mpi4py.
. scripts/lib/mpi.sh
ensure_python_packages numpy mpi4py
ensure_open_mpi
build_preset bench shoal_python python_c_loop
PYTHONPATH=build/bench/python python bench/python/compare_numpy.py \
    "${cache_directory:?}/openmpi" build/bench/bench/python/python_c_loop.so
