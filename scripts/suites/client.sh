# shellcheck shell=bash
# The client against TensorFlow's server and ours.
run_pytest tests/client
