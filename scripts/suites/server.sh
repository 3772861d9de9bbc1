# shellcheck shell=bash
# Task servers compared with TensorFlow's own. The admission tests need root.
ensure_debian_packages iproute2 util-linux hostname mount
run_pytest tests/server --numprocesses 2 --dist loadfile
