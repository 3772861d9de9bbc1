# shellcheck shell=bash
# Unmodified TensorFlow programs on Shoal's servers, and on TensorFlow's own for the expected results.
run_pytest -n 2 --dist loadfile tests/training
