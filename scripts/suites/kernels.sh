# shellcheck shell=bash
# Every native kernel against TensorFlow's own, on each instruction set and under sanitizers.
build_preset asan run_kernels
run_pytest -n 2 tests/native_kernels
