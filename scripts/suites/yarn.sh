# shellcheck shell=bash
# The YARN backend, on one minicluster. Tests that modify its nodes run last, and serially.
# lock: maven
. scripts/lib/yarn.sh
ensure_debian_packages iproute2
ensure_test_packages
build_yarn
build_preset dev
start_minicluster
run_pytest tests/yarn --ignore tests/yarn/test_nodes.py --numprocesses 4 --dist worksteal
run_pytest tests/yarn/test_nodes.py
