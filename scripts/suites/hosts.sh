# shellcheck shell=bash
# Groups across test hosts in network namespaces. It needs root, or user namespaces.
ensure_debian_packages iproute2 util-linux hostname
run_pytest tests/hosts --numprocesses 4 --dist worksteal
