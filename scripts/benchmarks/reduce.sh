# shellcheck shell=bash
# The reduction kernels compared with memcpy, in and out of cache.
build_preset bench bench_reduce
build/bench/bin/bench_reduce
