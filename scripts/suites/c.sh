# shellcheck shell=bash
# The C tests under AddressSanitizer and UBSan, and the threaded ones under ThreadSanitizer.
build_preset asan
ctest --test-dir build/asan --output-on-failure --parallel "$(nproc)"

build_preset tsan threaded_tests
# ThreadSanitizer cannot place its shadow memory under some kernels' address randomization.
setarch -R ctest --test-dir build/tsan --output-on-failure --parallel "$(nproc)" --label-regex threaded
