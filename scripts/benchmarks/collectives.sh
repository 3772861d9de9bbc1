# shellcheck shell=bash
# Collectives compared with Open MPI, MPICH, Gloo and torchrun. Afterwards, for one table or one size, see
# `bench/collectives/compare --help`.
. scripts/lib/mpi.sh
ensure_debian_packages iproute2 util-linux hostname
ensure_python_packages torch numpy
ensure_mpi
build_preset bench collectives_bench
bench/collectives/compare
