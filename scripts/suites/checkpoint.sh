# shellcheck shell=bash
# Checkpoints, ops through libtensorflow and the tensorflow engine, against TensorFlow itself.
ensure_debian_packages iproute2 util-linux hostname
run_pytest tests/checkpoint
